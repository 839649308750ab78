"""Compares a server's logprobs with those of transformers.

    reference = Reference(folder)
    with Server("--model", folder) as server:
        assert_parity(server, reference, random_prompts(900))

The truth is transformers in fp32. The server may be twice as far from it as transformers is in bf16. Errors
are compared by quantile, since rounding now and then picks another expert, in either.

A CPU rounds what meets an integer weight to 8 bits. `Reference(folder, integers=PATTERN)` has the bf16 model do the
same before the matrices whose names hold the pattern.
"""

import functools
import itertools
import random
import re
from dataclasses import dataclass
from unittest import mock

import torch
import transformers

PROMPT_LENGTHS = (1, 2, 3, 7, 63, 64, 65, 2048)
SHORT_LENGTHS = PROMPT_LENGTHS[:-1]
REPEATS = 3
LENGTHS_WITH_EXPERTS = (*SHORT_LENGTHS * REPEATS, 2048)
QUICK_LENGTHS = (*(2, 65) * REPEATS, 400)
REPLY_TOKENS = 24
ALTERNATIVES = 4
ALLOWED_RATIO = 2
PROJECTIONS_AND_HEAD = "_proj|lm_head"
NOISY_SAMPLING = {"temperature": 100, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "ignore_eos": True}
NOISY_SAMPLING |= {"logprobs": ALTERNATIVES, "prompt_logprobs": ALTERNATIVES}


def random_prompts(tokens, lengths=PROMPT_LENGTHS):
    """Some tokens come in runs, so that GDN keys repeat and recall what they wrote."""
    draw = random.Random(0)
    runs = ([draw.randrange(tokens)] * draw.choice([1, 1, 1, 8]) for _ in itertools.count())
    stream = itertools.chain.from_iterable(runs)
    return [list(itertools.islice(stream, length)) for length in lengths]


@dataclass(eq=False)
class Media:
    """The pixel values and grids that a processor gives. They need a Reference whose loader has the tower."""

    inputs: dict[str, torch.Tensor]


@dataclass
class Trace:
    """What a server said of one sequence. Row i is its prediction from tokens[: i + 1]."""

    prompt_length: int
    tokens: tuple[int, ...]
    ids: torch.Tensor  # [rows, 1 + ALTERNATIVES]: the next token, then the likeliest ones
    logprobs: torch.Tensor
    media: Media | None = None


def trace_of(prompt, reply, media=None):
    rows = [[row, *row.top] for row in (*reply.prompt_logprobs, *reply.logprobs)]
    assert [row[0].token_id for row in rows] == [*prompt[1:], *reply.token_ids]
    ids = torch.tensor([[entry.token_id for entry in row] for row in rows])
    logprobs = torch.tensor([[entry.logprob for entry in row] for row in rows])
    return Trace(len(prompt), (*prompt, *reply.token_ids), ids, logprobs, media)


def record(server, prompts, reply_tokens=REPLY_TOKENS):
    """Runs the prompts together. Replies are all but pure noise, so that rounding does not change them."""
    sampling = NOISY_SAMPLING | {"max_tokens": reply_tokens}
    streams = [server.stream(tokens=prompt, seed=i, timeout=600, **sampling) for i, prompt in enumerate(prompts)]
    traces = []
    for prompt, stream in zip(prompts, streams, strict=True):
        (reply,) = server.join(stream)
        assert len(reply.token_ids) == reply_tokens
        traces.append(trace_of(prompt, reply))
    return traces


def round_to_8_bits(values):
    """With a scale for each 32."""
    groups = values.float().unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / scales).round() * scales).flatten(-2)


class Model:
    """A checkpoint in transformers. It remembers the sequences that it has run."""

    def __init__(
        self, folder, dtype, device="cpu", loader=transformers.AutoModelForCausalLM, integers=None, **settings
    ):
        if integers:
            settings["experts_implementation"] = "eager"  # the others pass linear() by
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.module, report = loader.from_pretrained(folder, dtype=dtype, output_loading_info=True, **settings)
        assert not report["missing_keys"]
        self.module.to(device).requires_grad_(False)
        self._run = functools.cache(mock.patch("torch.nn.functional.linear", self._linear)(self._run))
        weights = self.module.named_parameters(remove_duplicate=False) if integers else ()
        self._integers = {one.untyped_storage().data_ptr() for name, one in weights if re.search(integers, name)}

    def _input(self, values, weight):
        return round_to_8_bits(values) if weight.untyped_storage().data_ptr() in self._integers else values

    def _linear(self, values, weight, bias=None, linear=torch.nn.functional.linear):
        return linear(self._input(values, weight).to(values.dtype), weight, bias)

    def _run(self, tokens, media=None):
        """The last hidden states and their logits' log-sum-exp; all the logits could take gigabytes."""
        ids = torch.tensor([tokens], device=self.module.device)
        inputs = {}
        if media:
            config = self.module.config
            inputs = {name: values.to(ids.device) for name, values in media.inputs.items()}
            inputs["mm_token_type_ids"] = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        hidden = self.module.model(ids, use_cache=False, **inputs).last_hidden_state[0]
        return hidden, torch.cat([self.module.lm_head(rows).float().logsumexp(-1) for rows in hidden.split(256)])

    def logprobs(self, trace):
        hidden, total = self._run(trace.tokens[:-1], trace.media)
        head = self.module.lm_head.weight[trace.ids.to(hidden.device)]
        logits = torch.einsum(
            "rd,rkd->rk", self._input(hidden, self.module.lm_head.weight).to(hidden.dtype).float(), head.float()
        ).to(hidden.dtype)
        return (logits.float() - total[:, None]).cpu()


class Reference:
    def __init__(self, folder, device="cpu", integers=None, **settings):
        self.exact = Model(folder, torch.float32, device, **settings)
        self.rounded = Model(folder, torch.bfloat16, device, integers=integers, **settings)


def error_ratios(traces, reference, truth=None):
    """The server's error over bf16's own, for several parts of the traces and several quantiles.

    `truth` stands in for the fp32 logprobs on the server's side alone, to show what a mistake would look like.
    """
    exact = torch.cat([reference.exact.logprobs(trace) for trace in traces])
    rounding = (torch.cat([reference.rounded.logprobs(trace) for trace in traces]) - exact).abs()
    expected = exact if truth is None else torch.cat([truth(trace) for trace in traces])
    error = (torch.cat([trace.logprobs for trace in traces]) - expected).abs().nan_to_num(nan=1e9, posinf=1e9)

    sequence = torch.cat([torch.full([len(trace.ids)], i) for i, trace in enumerate(traces)])
    decode = torch.cat([torch.arange(len(trace.ids)) >= trace.prompt_length for trace in traces])
    every = torch.ones_like(decode)

    def ratio(rows, quantile):
        return float(error[rows].quantile(quantile) / rounding[rows].quantile(quantile))

    # With experts, the largest error only tells which near-tie in a router happened to fall the other way.
    has_experts = hasattr(reference.exact.module.config, "num_experts")
    tail = [0.99] if has_experts else [0.99, 1]
    parts = {"all": (every, tail), "prefill": (~decode, [0.5, 0.9]), "decode": (decode, [0.5, 0.9])}
    ratios = {f"{name}, quantile {q}": ratio(rows, q) for name, (rows, quantiles) in parts.items() for q in quantiles}

    # A mistake at one length spoils every sequence of that length. Another choice of expert spoils one, from
    # there to its end, so a model with experts is judged by length only where there are several.
    for length in {trace.prompt_length for trace in traces}:
        same = [sequence == i for i, trace in enumerate(traces) if trace.prompt_length == length]
        if not has_experts or len(same) >= REPEATS:
            ratios[f"prompt of {length}"] = min(ratio(rows, 0.5) for rows in same)
            ratios[f"decode after {length}"] = min(ratio(rows & decode, 0.5) for rows in same)
    return ratios


def assert_parity(server, reference, prompts, reply_tokens=REPLY_TOKENS):
    return assert_close(record(server, prompts, reply_tokens), reference)


def assert_close(traces, reference):
    """Returns the worst ratio."""
    ratios = error_ratios(traces, reference)
    worst = max(ratios, key=ratios.get)
    print(
        f"error over bf16's: prefill {ratios['prefill, quantile 0.5']:.2f}, "
        f"decode {ratios['decode, quantile 0.5']:.2f}, worst {ratios[worst]:.2f} ({worst})"
    )
    too_far = {name: round(ratio, 2) for name, ratio in ratios.items() if not ratio <= ALLOWED_RATIO}
    assert not too_far, too_far
    return ratios[worst]
