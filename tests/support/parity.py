"""Compares a server's logprobs with those of transformers.

    reference = Reference(folder)
    with Server("--model", folder) as server:
        assert_parity(server, reference, random_prompts(900))

The truth is transformers in fp32. The server may be twice as far from it as transformers is in bf16. Errors
are compared by quantile, since rounding now and then picks another expert, in either.
"""

import functools
import random
from dataclasses import dataclass

import torch
import transformers

PROMPT_LENGTHS = (1, 2, 3, 7, 63, 64, 65, 2048)
SHORT_LENGTHS = PROMPT_LENGTHS[:-1]
REPLY_TOKENS = 24
ALTERNATIVES = 4
ALLOWED_RATIO = 2


def random_prompts(tokens, lengths=PROMPT_LENGTHS):
    return [random.Random(length).choices(range(tokens), k=length) for length in lengths]


@dataclass
class Trace:
    """What a server said of one sequence. Row i is its prediction from tokens[: i + 1]."""

    prompt_length: int
    tokens: tuple[int, ...]
    ids: torch.Tensor  # [rows, 1 + ALTERNATIVES]: the next token, then the likeliest ones
    logprobs: torch.Tensor


def record(server, prompts, reply_tokens=REPLY_TOKENS):
    """Runs the prompts together. Replies are all but pure noise, so that rounding does not change them."""
    sampling = {"temperature": 100, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "ignore_eos": True}
    sampling |= {"max_tokens": reply_tokens, "logprobs": ALTERNATIVES, "prompt_logprobs": ALTERNATIVES}
    streams = [server.stream(tokens=prompt, seed=len(prompt), timeout=600, **sampling) for prompt in prompts]
    traces = []
    for prompt, stream in zip(prompts, streams, strict=True):
        (reply,) = server.join(stream)
        rows = [[row, *row.top] for row in (*reply.prompt_logprobs, *reply.logprobs)]
        assert len(reply.token_ids) == reply_tokens
        assert [row[0].token_id for row in rows] == [*prompt[1:], *reply.token_ids]
        ids = torch.tensor([[entry.token_id for entry in row] for row in rows])
        logprobs = torch.tensor([[entry.logprob for entry in row] for row in rows])
        traces.append(Trace(len(prompt), (*prompt, *reply.token_ids), ids, logprobs))
    return traces


class Model:
    """A checkpoint in transformers. It remembers the sequences that it has run."""

    def __init__(self, folder, dtype, device="cpu", **settings):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.module, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, **settings
        )
        assert not report["missing_keys"]
        self.module.to(device).requires_grad_(False)
        self._run = functools.cache(self._run)

    def _run(self, tokens):
        """The last hidden states and their logits' log-sum-exp; all the logits could take gigabytes."""
        ids = torch.tensor([tokens], device=self.module.device)
        hidden = self.module.model(ids, use_cache=False).last_hidden_state[0]
        return hidden, torch.cat([self.module.lm_head(rows).float().logsumexp(-1) for rows in hidden.split(256)])

    def logprobs(self, trace):
        hidden, total = self._run(trace.tokens[:-1])
        head = self.module.lm_head.weight[trace.ids.to(hidden.device)]
        logits = torch.einsum("rd,rkd->rk", hidden.float(), head.float()).to(hidden.dtype)
        return (logits.float() - total[:, None]).cpu()


class Reference:
    def __init__(self, folder, device="cpu", **settings):
        self.exact = Model(folder, torch.float32, device, **settings)
        self.rounded = Model(folder, torch.bfloat16, device, **settings)


def error_ratios(traces, reference, truth=None):
    """The server's error over bf16's own, for several parts of the traces and several quantiles.

    `truth` stands in for the fp32 logprobs on the server's side alone, to show what a mistake would look like.
    """
    exact = torch.cat([reference.exact.logprobs(trace) for trace in traces])
    rounding = (torch.cat([reference.rounded.logprobs(trace) for trace in traces]) - exact).abs()
    expected = exact if truth is None else torch.cat([truth(trace) for trace in traces])
    error = (torch.cat([trace.logprobs for trace in traces]) - expected).abs().nan_to_num(nan=1e9, posinf=1e9)

    length = torch.cat([torch.full([len(trace.ids)], trace.prompt_length) for trace in traces])
    decode = torch.cat([torch.arange(len(trace.ids)) >= trace.prompt_length for trace in traces])
    parts = {"all": (length > 0, [0.99, 1]), "prefill": (~decode, [0.5, 0.9]), "decode": (decode, [0.5, 0.9])}
    for trace in traces:
        parts[f"prompt of {trace.prompt_length}"] = length == trace.prompt_length, [0.5]
        parts[f"decode after {trace.prompt_length}"] = (length == trace.prompt_length) & decode, [0.5]
    return {
        f"{name}, quantile {quantile}": float(error[rows].quantile(quantile) / rounding[rows].quantile(quantile))
        for name, (rows, quantiles) in parts.items()
        for quantile in quantiles
    }


def assert_parity(server, reference, prompts, reply_tokens=REPLY_TOKENS):
    """Returns the worst ratio."""
    ratios = error_ratios(record(server, prompts, reply_tokens), reference)
    worst = max(ratios, key=ratios.get)
    print(
        f"error over bf16's: prefill {ratios['prefill, quantile 0.5']:.2f}, "
        f"decode {ratios['decode, quantile 0.5']:.2f}, worst {ratios[worst]:.2f} ({worst})"
    )
    assert not {name: round(ratio, 2) for name, ratio in ratios.items() if ratio > ALLOWED_RATIO}
    return ratios[worst]
