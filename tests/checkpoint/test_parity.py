"""Whole models through the real server, against transformers."""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
import torch

from tests.support.checkpoints import (
    DEMO,
    DENSE,
    LLAMA,
    MOE,
    NEXT,
    QWEN3,
    QWEN_0_8B,
    ROOT,
    YARN,
    checkpoint,
    reference_checkpoint,
)
from tests.support.parity import (
    LENGTHS_WITH_EXPERTS,
    PROMPT_LENGTHS,
    QUICK_LENGTHS,
    Model,
    Reference,
    assert_parity,
    random_prompts,
    record,
)
from tests.support.server import Server

SPECS = {
    "dense": DENSE,
    "moe": MOE,
    "next": NEXT,
    "qwen3": QWEN3,
    "llama": LLAMA,
    "f16": replace(DENSE, dtype="float16", tied=False),
    "f32": replace(NEXT, dtype="float32", yarn=True, mtp=True),
    "nested-moe": replace(MOE, model_type="qwen3_5_moe", value_heads=8, yarn=True, mtp=True),
    "fp8-dense": replace(DENSE, fp8=True, ffn=384, mtp=True),
    "fp8-moe": replace(MOE, fp8=True, mtp=True),
    "fp8-next": replace(NEXT, fp8=True, scale_dtype="float32"),
    # Its widths are no multiples of 128, so cuts fall inside blocks of scales.
    "fp8-llama": replace(LLAMA, fp8=True, hidden=384, ffn=448),
}

# One at a time, as a full-size pair takes gigabytes.
reference = functools.lru_cache(maxsize=1)(Reference)


def serve(model, tp, *arguments):
    return Server("--model", model, "--tp", tp, *arguments)


def text_prompts(folder, lengths):
    text = "What is 47 + 38? Once upon a time, a little fox learned to fly.\n" + (ROOT / "LICENSE").read_text()
    tokens = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" ".join(text.split()) * 2).ids
    return [tokens[start : start + length] for start, length in enumerate(lengths)]


def check_random(spec, tp, lengths):
    with serve(checkpoint(spec), tp) as server:
        assert_parity(server, reference(reference_checkpoint(spec)), random_prompts(spec.tokens, lengths))


@pytest.mark.parametrize("tp", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("name", ["dense", "moe", "next"])
def test_random(name, tp):
    check_random(SPECS[name], tp, LENGTHS_WITH_EXPERTS if SPECS[name].experts else PROMPT_LENGTHS)


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        *[(name, tp) for name in ("qwen3", "llama", "fp8-llama") for tp in (1, 4)],
        *[(name, 3) for name in ("f16", "f32", "nested-moe", "fp8-dense", "fp8-next")],
        *[("fp8-moe", tp) for tp in (1, 2, 5, 8)],
    ],
)
def test_other_layouts_and_formats(name, tp):
    check_random(SPECS[name], tp, QUICK_LENGTHS)


@pytest.mark.parametrize("tp", [1, 2, 3])
def test_demo(tp):
    with serve("demo", tp) as server:
        assert_parity(server, reference(DEMO), text_prompts(DEMO, LENGTHS_WITH_EXPERTS))


@pytest.mark.full
@pytest.mark.parametrize("tp", [1, 2, 3])
def test_the_layout_of_qwen_0_8b(tp):
    check_random(QWEN_0_8B, tp, PROMPT_LENGTHS)


@pytest.mark.full
@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3.5-0.8B"])
def test_hub_model(model, tp):
    try:
        config = huggingface_hub.hf_hub_download(model, "config.json")
    except (huggingface_hub.errors.HfHubHTTPError, huggingface_hub.errors.LocalEntryNotFoundError) as error:
        pytest.skip(f"the hub does not serve {model} here: {type(error).__name__}")
    folder = Path(config).parent
    # Mekong downloads the weights, and transformers reads them from the cache.
    with serve(model, tp) as server:
        assert_parity(server, reference(folder), text_prompts(folder, PROMPT_LENGTHS))


def short_trace(model, *arguments):
    with serve(model, 1, *arguments) as server:
        (trace,) = record(server, random_prompts(900, [7]), reply_tokens=4)
    return trace.tokens, trace.logprobs.tolist()


@pytest.mark.parametrize("name", ["dense", "moe", "next"])
def test_a_copy_that_transformers_saved_gives_the_same_bits(name, tmp_path):
    original = checkpoint(SPECS[name])
    Model(original, torch.float32).module.save_pretrained(tmp_path, max_shard_size="10MB")
    for file in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(original / file, tmp_path)
    assert short_trace(tmp_path) == short_trace(original)


def test_the_flag_for_yarn_equals_the_config():
    flagged = short_trace(checkpoint(DENSE), "--rope-scaling", json.dumps(YARN))
    assert flagged == short_trace(checkpoint(replace(DENSE, yarn=True)))
    assert flagged != short_trace(checkpoint(DENSE))
