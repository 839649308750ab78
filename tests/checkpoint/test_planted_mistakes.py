"""Proves that the comparison with transformers can see the mistakes that other implementations have shipped.

Each is planted in a copy of the fp32 reference, and the server's own logprobs must then fail against it.
"""

import functools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from tests.support.checkpoints import MOE, YARN, checkpoint, expand_scales, reference_checkpoint
from tests.support.parity import ALLOWED_RATIO, QUICK_LENGTHS, Model, Reference, error_ratios, random_prompts, record
from tests.support.server import Server

SPEC = replace(MOE, yarn=True, fp8=True, shards=1, split_experts=())
KEYS, VALUES = SPEC.key_heads * 128, SPEC.value_heads * 128
# Most mistakes are tried on two sequences alone, which chance could bring to the allowed ratio.
PLAINLY_SEEN = 2 * ALLOWED_RATIO


@pytest.fixture(scope="module")
def worst_ratio():
    with Server("--model", checkpoint(SPEC), "--device", "cpu") as server:
        traces = record(server, random_prompts(SPEC.tokens, QUICK_LENGTHS))
    reference = Reference(reference_checkpoint(SPEC))

    def worst(truth, sequences=2):
        ratio = max(error_ratios(traces[:sequences], reference, truth).values())
        print(f"{ratio:.1f} times bf16's error")
        return ratio

    return worst


@pytest.fixture
def model():
    return Model(reference_checkpoint(SPEC), torch.float32)


def reorder_qkv(order):
    return {"in_proj_qkv.weight": lambda w: w[order], "conv1d.weight": lambda w: w[order]}


Q, K, V = torch.arange(2 * KEYS + VALUES).split([KEYS, KEYS, VALUES])
HALVES = torch.cat([Q, K, V]).chunk(2)

# By the end of the parameter's name.
WEIGHT_MISTAKES = {
    "norms without their 1": {"layernorm.weight": lambda w: w - 1},
    "final norm without its 1": {"model.norm.weight": lambda w: w - 1},
    "gated norm with a 1": {"linear_attn.norm.weight": lambda w: w + 1},
    "key norm ignored": {"k_norm.weight": torch.zeros_like},
    "queries and gates as two halves": {
        "q_proj.weight": lambda w: w.unflatten(0, (2, -1, 256)).transpose(0, 1).flatten(0, 2)
    },
    "convolution's output as k, q, v": reorder_qkv(torch.cat([K, Q, V])),
    "q, k and v cut as one block": reorder_qkv(
        torch.cat([half.split([KEYS // 2, KEYS // 2, VALUES // 2])[part] for part in range(3) for half in HALVES])
    ),
    "convolution's taps reversed": {"conv1d.weight": lambda w: w.flip(-1)},
    "shared expert dropped": {"shared_expert.down_proj.weight": torch.zeros_like},
    "shared expert's gate dropped": {"shared_expert_gate.weight": torch.zeros_like},
    "experts' gate and value rows swapped": {"gate_up_proj": lambda w: w.roll(SPEC.expert_width, 1)},
}


@pytest.mark.parametrize("name", WEIGHT_MISTAKES)
def test_mistake_in_the_weights(name, model, worst_ratio):
    for ending, change in WEIGHT_MISTAKES[name].items():
        for full_name, weight in model.module.named_parameters():
            if full_name.endswith(ending):
                weight.data = change(weight.data)
    assert worst_ratio(model.logprobs) > PLAINLY_SEEN


SCALE_MISTAKES = {
    "dropped": torch.ones_like,
    "rounded to powers of two": lambda scales: 2 ** scales.float().log2().round(),
    "of the next block": lambda scales: scales.roll(1, -1),
}


@pytest.mark.parametrize("name", SCALE_MISTAKES)
def test_mistake_in_the_scales(name, model, worst_ratio):
    stored = load_file(checkpoint(SPEC) / "model.safetensors")
    for full_name, weight in model.module.named_parameters():
        if (scales := stored.get(full_name + "_scale_inv")) is not None:
            weight.data = stored[full_name].float() * expand_scales(SCALE_MISTAKES[name](scales), weight.shape)
    assert worst_ratio(model.logprobs) > PLAINLY_SEEN


def delta_rule(mistake, first_reply_row, q, k, v, g, beta, **_):
    """The plain recurrence, over [1, tokens, value heads, 128]."""
    if mistake == "key heads tiled":
        ratio = SPEC.value_heads // SPEC.key_heads
        q, k = (x[:, :, ::ratio].repeat(1, 1, ratio, 1) for x in (q, k))

    def unit(x):
        squares = (x * x).sum(-1, keepdim=True) / (128 if mistake == "L2 norm with a mean" else 1)
        return x / (squares.sqrt() + 1e-6 if mistake == "epsilon on the norm" else (squares + 1e-6).sqrt())

    q, k = unit(q) / (1 if mistake == "query not scaled" else math.sqrt(128)), unit(k)
    state, out = torch.zeros(SPEC.value_heads, 128, 128), torch.empty_like(v)
    if mistake == "last tenant's state kept":
        state = torch.einsum("thk,thv->hkv", k[0, -4:], v[0, -4:])
    for t in range(v.shape[1]):
        if t == first_reply_row and mistake == "state transposed for decode":
            state = state.mT
        decayed = state * g[0, t].exp()[:, None, None]
        recalled = torch.einsum("hkv,hk->hv", state if mistake == "recall before decay" else decayed, k[0, t])
        update = (v[0, t] - recalled) * (1 if mistake == "beta left out" else beta[0, t, :, None])
        state = decayed + k[0, t, :, :, None] * update[:, None]
        out[0, t] = torch.einsum("hkv,hk->hv", state, q[0, t])
    return out, None


def convolution(mistake, first_reply_row, x, weight, *_, **__):
    """Over [1, channels, tokens]."""
    history = x[..., -3:] if mistake == "padding leaks into the window" else torch.zeros_like(x[..., :3])
    windows = torch.cat([history, x], -1).unfold(-1, 4, 1).clone()
    if mistake == "a short chunk replaces the window":
        for lost in 2, 1:
            windows[:, :, first_reply_row + 2 - lost, :lost] = 0
    out = (windows * weight[:, None]).sum(-1)
    return out if mistake == "no SiLU after the convolution" else F.silu(out)


def with_plain_gdn(mistake, model, monkeypatch):
    def logprobs(trace):
        for name, plain in ("torch_chunk_gated_delta_rule", delta_rule), ("causal_conv1d_fn", convolution):
            monkeypatch.setattr(qwen, name, functools.partial(plain, mistake, trace.prompt_length))
        result = model.logprobs(trace)
        monkeypatch.undo()
        return result

    return logprobs


def test_the_plain_gdn_passes_without_a_mistake(model, worst_ratio, monkeypatch):
    assert worst_ratio(with_plain_gdn(None, model, monkeypatch), len(QUICK_LENGTHS)) <= ALLOWED_RATIO


@pytest.mark.parametrize(
    "mistake",
    [
        "key heads tiled",
        "L2 norm with a mean",
        "epsilon on the norm",
        "query not scaled",
        "last tenant's state kept",
        "state transposed for decode",
        "recall before decay",
        "beta left out",
        "padding leaks into the window",
        "a short chunk replaces the window",
        "no SiLU after the convolution",
    ],
)
def test_mistake_in_gdn(mistake, model, worst_ratio, monkeypatch):
    assert worst_ratio(with_plain_gdn(mistake, model, monkeypatch)) > PLAINLY_SEEN


def norm_over_all_heads(self, x, gate):
    rows = x.view(-1, VALUES)
    return F.rms_norm(rows, [VALUES], eps=1e-6).view_as(x) * self.weight * F.silu(gate)


def route_without_renormalizing(self, x):
    logits = F.linear(x, self.weight)
    return logits, *logits.softmax(-1).topk(self.top_k)


def rotate_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


MODULE_MISTAKES = {
    "gated norm over all heads": (qwen.Qwen3_5MoeRMSNormGated, "forward", norm_over_all_heads),
    "router not renormalised": (qwen.Qwen3_5MoeTopKRouter, "forward", route_without_renormalizing),
    "RoPE pairs neighbours": (qwen, "rotate_half", rotate_neighbours),
}


@pytest.mark.parametrize("name", MODULE_MISTAKES)
def test_mistake_in_a_module(name, model, worst_ratio):
    def logprobs(trace):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*MODULE_MISTAKES[name])
            return model.logprobs(trace)

    assert worst_ratio(logprobs) > PLAINLY_SEEN


@pytest.mark.parametrize(
    "wrong",
    [{"original_max_position_embeddings": 4 * YARN["original_max_position_embeddings"]}, {"attention_factor": 1.0}],
    ids=["ramp from the extended length", "magnitude left out"],
)
def test_mistake_in_yarn(wrong, model, worst_ratio):
    config = model.module.config
    config.rope_parameters |= wrong
    model.module.model.rotary_emb = qwen.Qwen3_5MoeTextRotaryEmbedding(config)
    assert worst_ratio(model.logprobs, len(QUICK_LENGTHS)) > ALLOWED_RATIO
