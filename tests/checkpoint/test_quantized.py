"""Quantised safetensors and --quantize, through the server."""

import functools
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.benchmarks.divergence import divergence, score, write_replies
from tests.checkpoint.commands import SUM, output, refusal
from tests.checkpoint.test_decoding import CASES, EXPERTS, MIXED_INTEGERS, NARROW, OFFICIAL_GPTQ, SMALL
from tests.checkpoint.test_plan import plan, write_config
from tests.engine.workload import ALONE, assert_same_bits, one_by_one, request, together
from tests.gpu.shapes import QWEN_27B, QWEN_35B
from tests.support.checkpoints import DEMO, checkpoint, config
from tests.support.parity import QUICK_LENGTHS, Model, Reference, assert_parity, random_prompts
from tests.support.quantized import Awq, CompressedTensors, Gptq, loaded, quantized, save, tensors_of
from tests.support.server import BIN, Server

full = functools.partial(pytest.param, marks=pytest.mark.full)


def serve(model, *flags):
    return Server("--model", model, "--device", "cpu", "--threads", 1, "--cache-gib", 0.5, *flags)


def case(name):
    spec, method = CASES[name]
    return quantized(checkpoint(spec), method)


def check_parity(model, decoded, integers, degrees, *flags):
    reference = Reference(decoded, integers=integers)
    for tp in degrees:
        with serve(model, "--tp", tp, *flags) as server:
            assert_parity(server, reference, random_prompts(900, QUICK_LENGTHS))


@pytest.mark.parametrize(
    ("name", "integers", "degrees"),
    [
        ("gptq", r"\.experts\.", [1, 3]),
        ("mixed integers", "_proj", [2]),
        full("mixed integer experts", "_proj", [1, 2, 3]),
        full("gptq asymmetric", "_proj|lm_head", [3]),
        full("awq", "(?<!.v)_proj(?!_[ab])", [2]),
        full("compressed-tensors", "_proj", [1, 3]),
        full("mixed fp8", None, [1, 3]),
    ],
)
def test_stored_formats_agree_with_transformers(name, integers, degrees):
    check_parity(*case(name), integers, degrees)


@pytest.mark.parametrize(
    ("spec", "mode", "integers", "degrees"),
    [
        (EXPERTS, "int4", "_proj(?!_[ab])|lm_head", [2]),
        full(SMALL, "int8", "_proj|lm_head", [1, 3]),
        full(EXPERTS, "fp8", "lm_head", [3]),
        full(NARROW, "int4", "_proj|lm_head", [3]),
    ],
    ids=["int4", "int8", "fp8", "narrow"],
)
def test_quantize_agrees_with_transformers_on_its_weights(spec, mode, integers, degrees, tmp_path):
    folder = checkpoint(spec)
    values, _ = loaded(folder, 1, mode)
    stored = {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}
    check_parity(folder, save(folder, tmp_path, stored | values), integers, degrees, "--quantize", mode)


@pytest.mark.parametrize("name", ["mixed integers", full("mixed integer experts")])
def test_the_same_bits_in_any_batch(name):
    model = case(name)[0], "--tp", 2, "--quantize", "int4"
    requests = [request(prompt, i, max_tokens=12) for i, prompt in enumerate(random_prompts(900, (1, 5, 70, 200) * 3))]
    with serve(*model, *ALONE) as server:
        expected = one_by_one(server, requests)
    with serve(*model, "--speculate", 3, "--max-prefill-tokens", 64) as server:
        assert_same_bits(together(server, requests), expected)


def test_unlike_gates_and_values_of_a_network_wider_than_the_heads():
    folder, decoded = quantized(checkpoint(replace(NARROW, hidden=256, ffn=1024)), MIXED_INTEGERS)
    check_parity(folder, decoded, "_proj", [1])


@pytest.mark.full
def test_mixed_formats_in_cuda_source_on_host_fibers():
    folder, decoded = case("mixed integers")
    fibers = "--device", "cuda", "--worker-program", BIN.parent / "tests/bin/mekong-worker-fibers"
    small = "--cache-gib", 0.1, "--host-cache-gib", 0, "--max-model-len", 128, "--speculate", 0
    with Server("--model", folder, *fibers, *small) as server:
        assert_parity(server, Reference(decoded), random_prompts(900, [20]), reply_tokens=8)


@pytest.mark.parametrize("mode", ["fp8", "int8", "int4"])
def test_the_demo_still_adds(mode):
    assert "85" in output("generate", "--model", "demo", "--quantize", mode, *SUM)


def test_the_estimate_of_divergence_is_the_sum_over_the_vocabulary(tmp_path):
    with serve("demo") as server:
        replies = write_replies(server, 8, 48)
        exact = score(server, replies)
    with serve("demo", "--quantize", "int4") as server:
        estimate, _ = divergence(exact, score(server, replies))
    narrowed = save(DEMO, tmp_path, load_file(DEMO / "model.safetensors") | loaded(DEMO, 1, "int4")[0])

    def logprobs(folder):
        model = Model(folder, torch.float32).module
        rows = [model(torch.tensor([ask + own])).logits[0, len(ask) - 1 : -1] for ask, own in replies]
        return torch.cat(rows).log_softmax(-1)

    p, q = logprobs(DEMO), logprobs(narrowed)
    # The server's own rounding adds a little.
    assert estimate == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.25)


def compressed(top=None, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | (top or {})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "modelopt"}, 'quant_method is "modelopt"'),
        (Gptq(bits=2).config(), "bits is 2"),
        (Gptq(group=16).config(), "group_size is 16"),
        (Gptq(version="marlin").config(), 'checkpoint_format is "marlin"'),
        (Gptq(dynamic={"+:.*mlp": {"bits": 3}}).config(), "dynamic.+:.*mlp.bits is 3"),
        (Gptq().config() | {"rotation": "hadamard"}, "rotation"),
        (Awq().config() | {"version": "gemv"}, 'version is "gemv"'),
        (Awq().config() | {"bits": 8}, "bits is 8"),
        (compressed({"format": "nvfp4-pack-quantized"}), "nvfp4-pack-quantized"),
        (compressed({"transform_config": {"config_groups": {"u": {}}}}), "transform_config"),
        (compressed({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24-bitmask"),
        (compressed(type="float"), "num_bits is 4"),
        (compressed(num_bits=6), "num_bits is 6"),
        (compressed(strategy="tensor_group"), "tensor_group"),
        (compressed(type="float", num_bits=8, strategy="block", block_structure=[64, 64]), "block_structure"),
    ],
)
def test_settings_that_cannot_be_honoured(settings, cause, tmp_path):
    write_config(tmp_path, config(SMALL) | {"quantization_config": settings})
    assert cause in refusal("serve", "--model", tmp_path)


def damaged(name, tmp_path, part, change):
    folder = shutil.copytree(case(name)[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    whole_name = next(name for name in sorted(tensors) if name.endswith(part) and "layers.1." in name)
    if (new := change(tensors.pop(whole_name))) is not None:
        tensors[whole_name] = new.contiguous()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("gptq", "up_proj.g_idx", lambda old: old.flip(0), "out of order (desc_act"),
        ("gptq", "up_proj.g_idx", lambda old: old[:-1], "has shape [255]"),
        ("gptq", "up_proj.scales", lambda old: None, "has no scales"),
        ("gptq", "up_proj.scales", lambda old: old.int(), "must be BF16, F16 or F32"),
        ("gptq", "up_proj.scales", lambda old: old[:, :64], "has shape [2, 64]"),
        ("gptq", "up_proj.qzeros", lambda old: old.repeat(1, 2), "has shape [2, 32]"),
        ("gptq", "up_proj.qweight", lambda old: old[:16], "no group_size"),
        ("gptq", "up_proj.qweight", lambda old: old.flatten(), "must be a matrix"),
        ("awq", "up_proj.qzeros", lambda old: None, "has no zeros"),
        ("mixed integers", "up_proj.weight_zero_point", lambda old: old.T, "has shape [2, 64]"),
        ("mixed integers", "up_proj.weight_shape", lambda old: None, "has no shape"),
        ("mixed integers", "up_proj.weight_scale", lambda old: old[:0], "has shape [0, 2]"),
        ("mixed fp8", "down_proj.weight_scale", lambda old: old[:5], "has shape [5, 1]"),
    ],
)
def test_parts_that_disagree_are_refused_before_workers_start(name, part, change, cause, tmp_path):
    line = refusal("serve", "--model", damaged(name, tmp_path, part, change))
    assert cause in line and part.split(".")[0] in line


def test_scales_that_are_not_finite(tmp_path):
    folder = damaged("gptq", tmp_path, "up_proj.scales", lambda old: old / 0)
    assert 'up_proj.qweight" is damaged' in refusal("generate", "--model", folder, "Hello")


@pytest.mark.parametrize("mode", ["fp8", "int8", "int4"])
def test_weights_that_cannot_be_quantised(mode, tmp_path):
    tensors = tensors_of(checkpoint(SMALL))
    tensors["lm_head.weight"][7, 7] = float("nan")
    folder = save(checkpoint(SMALL), tmp_path, tensors)
    assert '"lm_head.weight" is damaged' in refusal("generate", "--model", folder, "--quantize", mode, "Hello")


def gib(folder, *arguments):
    return float(plan(folder, *arguments)[0][0][8])


@pytest.mark.parametrize("name", ["gptq", "gptq asymmetric", "awq", "mixed fp8"])
def test_plan_needs_only_the_config(name, tmp_path):
    folder, decoded = case(name)
    shutil.copy(folder / "config.json", tmp_path)
    assert gib(tmp_path) == gib(folder) < gib(decoded)


def test_plan_of_the_large_models(tmp_path):
    def weights(settings):
        return gib(write_config(tmp_path, config(QWEN_27B) | {"quantization_config": settings}), "--text-only")

    ffn = 64 * 3 * 5120 * 17408 / 2**30
    assert weights(None) - weights(OFFICIAL_GPTQ.config()) == pytest.approx(ffn * (16 - 4.25) / 8, abs=0.002)
    assert weights(CompressedTensors().config()) == weights(Awq().config())
    assert weights(compressed({"ignore": ["lm_head"]})) == weights(Awq().config())

    _, verdict = plan(write_config(tmp_path, config(QWEN_35B)), "--quantize", "int4", "--gpu-gib", 24)
    assert verdict.startswith("--tp 1 fits")
