"""The values that devices are given are, bit for bit, those that others' tools decode."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import DENSE, LLAMA, MOE, checkpoint
from tests.support.gguf_files import decoded, edited, gguf, library
from tests.support.quantized import PROJECTIONS, Awq, CompressedTensors, Gptq, loaded, quantized, save, tensors_of

# Three value heads to a key head. The last has widths of 192 and 448, and ranks cut it at odd multiples of 64.
SMALL = replace(DENSE, key_heads=2, value_heads=6, query_heads=4, ffn=512, vocabulary=1024, tied=False, mtp=True)
EXPERTS = replace(MOE, query_heads=4, experts=5, mtp=True)
NARROW = replace(LLAMA, query_heads=8, ffn=448)
OFFICIAL_GPTQ = Gptq(dynamic={f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")})
OFFICIAL_GPTQ.dynamic["model.language_model.embed_tokens"] = {}


def packed(bits, group=None, **arguments):
    strategy = "group" if group else "channel"
    return "pack-quantized", {"num_bits": bits, "group_size": group, "strategy": strategy, **arguments}


def int8(strategy, **arguments):
    return "int-quantized", {"num_bits": 8, "strategy": strategy, **arguments}


def fp8(strategy, **arguments):
    return "float-quantized", {"num_bits": 8, "type": "float", "strategy": strategy, **arguments}


# Gates and values differ, as do the parts of the other stacked weights.
MIXED_INTEGERS = CompressedTensors(
    {
        r".*\.(q_proj|gate_proj|fc)$": packed(4, 32),
        r".*\.(k_proj|in_proj_z|in_proj_a)$": packed(8, 64, symmetric=False),
        r".*\.(v_proj|in_proj_b)$": packed(4, symmetric=False),
        r".*\.(o_proj|up_proj)$": packed(4, 128, symmetric=False, actorder="weight"),
        r".*\.(in_proj_qkv|embed_tokens)$": int8("channel", symmetric=False),
        r".*\.out_proj$": int8("tensor"),
        r".*\.down_proj$": packed(8, 32),
    }
)
MIXED_FP8 = CompressedTensors(
    {
        r".*\.(q_proj|gate_proj|out_proj)$": fp8("tensor"),
        r".*\.(k_proj|in_proj_qkv|down_proj)$|lm_head": fp8("channel"),
        r".*\.(v_proj|in_proj_z|up_proj)$": fp8("block", block_structure=[128, 128]),
        r".*\.o_proj$": fp8("group", group_size=128),
    },
    torch.float32,
)
CASES = {
    "gptq": (EXPERTS, OFFICIAL_GPTQ),
    "gptq asymmetric": (SMALL, Gptq(symmetric=False, head=True, dynamic={"+:.*attn": {"bits": 8, "group_size": 32}})),
    "gptq v2": (NARROW, Gptq(group=64, symmetric=False, version="gptq_v2", dynamic={"+:.*up_": {"group_size": -1}})),
    "gptq with short groups": (NARROW, Gptq(dynamic={"+:.*mlp": {"bits": 8, "group_size": 32}})),
    "awq": (EXPERTS, Awq(spared=("v_proj",))),
    "awq in groups of 64": (NARROW, Awq(group=64)),
    "compressed-tensors": (NARROW, CompressedTensors({PROJECTIONS: packed(4, 32)}, torch.float16)),
    "mixed integers": (SMALL, MIXED_INTEGERS),
    "mixed integer experts": (EXPERTS, MIXED_INTEGERS),
    "mixed fp8": (SMALL, MIXED_FP8),
}


def unlike(ours, theirs):
    assert ours
    return [name for name in ours if not torch.equal(ours[name], theirs[name].float())]


@pytest.mark.parametrize("name", CASES)
def test_safetensors(name):
    spec, method = CASES[name]
    folder, expected = quantized(checkpoint(spec), method)
    theirs = tensors_of(expected)
    for tp in 1, 3:
        ours, bits = loaded(folder, tp)
        assert unlike(ours, theirs) == []
        assert {name for name in ours if bits[name] < 16} == {n for n in ours if theirs[n].dtype == torch.float32}


def test_fp32_scales_of_integers_keep_16_bits():
    folder, expected = quantized(checkpoint(NARROW), CompressedTensors({PROJECTIONS: int8("channel")}, torch.float32))
    ours, _ = loaded(folder, 1)
    theirs = {name: one.float() for name, one in tensors_of(expected).items() if name in ours}
    torch.testing.assert_close(ours, theirs, rtol=2**-16 + 2**-23, atol=0)


# The type's name, and the places of the fp16 values in a block.
GGML_TYPES = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "IQ4_NL": [0]}
GGML_TYPES |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_XS": [0]}


def test_every_ggml_type_from_random_bytes(tmp_path):
    """Each type comes to lie in several matrices, beside others, and in reordered rows and columns."""
    package, folder = library(), checkpoint(SMALL)
    random, names = torch.Generator().manual_seed(0), list(GGML_TYPES)

    def blocks(rows, columns, name):
        type = package.GGMLQuantizationType[name]
        size, length = package.GGML_QUANT_SIZES[type]
        data = torch.randint(256, (rows, columns // size, length), dtype=torch.uint8, generator=random)
        data[..., [place + 1 for place in GGML_TYPES[name]]] &= 0xBF  # finite
        return data.flatten(1).numpy(), type

    def randomized(tensors):
        matrices = [name for name, (data, type) in tensors.items() if type.name == "BF16" and len(data) > 64]
        for index, name in enumerate(matrices):
            rows, row_bytes = tensors[name][0].shape
            tensors[name] = blocks(rows, row_bytes // 2, names[index % len(names)])
        return tensors

    file = edited(gguf(folder), tmp_path / "random.gguf", tensors=randomized)
    theirs = load_file(decoded(folder, file) / "model.safetensors")
    for tp in 1, 3:
        ours, bits = loaded(file, tp)
        ours = {name.replace("model.", "model.language_model."): one for name, one in ours.items()}
        assert unlike(ours, theirs) == []
        assert all(width <= 8 or name.endswith(("_a.weight", "_b.weight")) for name, width in bits.items())


@pytest.mark.full
@pytest.mark.parametrize(
    ("gate", "up", "bits"), [("iq4_xs", "q5_0", 8), ("q4_k", "q5_k", 5), ("q4_0", "iq4_nl", 8), ("q4_k", "q6_k", 16)]
)
def test_experts_whose_gates_and_values_differ(gate, up, bits):
    folder = checkpoint(EXPERTS)
    file = gguf(folder, "Q4_K_M", "--tensor-type", f"ffn_gate_exps={gate}", "--tensor-type", f"ffn_up_exps={up}")
    ours, widths = loaded(file, 2)
    ours = {name: one for name, one in ours.items() if ".experts." in name and "down" not in name}
    theirs = tensors_of(decoded(folder, file))
    assert {widths[name] for name in ours} == {bits}
    assert unlike(ours, {name: one.bfloat16() if bits == 16 else one for name, one in theirs.items()}) == []


def rms(values):
    return float(values.square().mean().sqrt())


@pytest.mark.parametrize("mode", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("spec", [SMALL, NARROW], ids=["hybrid", "narrow"])
def test_quantize_gives_the_same_values_at_any_degree(spec, mode):
    ours, bits = loaded(checkpoint(spec), 1, mode)
    assert unlike(loaded(checkpoint(spec), 3, mode)[0], ours) == []
    assert all(width <= 8 or name.endswith(("_a.weight", "_b.weight")) for name, width in bits.items())


@pytest.mark.full
@pytest.mark.parametrize(("mode", "peers"), [("int8", {8: "Q8_0"}), ("int4", {4: "IQ4_NL", 5: "Q5_0", 6: "Q6_K"})])
def test_quantize_rounds_about_as_well_as_llama_cpp(mode, peers):
    folder = checkpoint(SMALL)
    exact, (ours, bits) = tensors_of(folder), loaded(folder, 1, mode)
    for width, type in peers.items():
        theirs = tensors_of(decoded(folder, gguf(folder, type, "--pure", "--output-tensor-type", type)))
        names = [name for name in ours if bits[name] == width and len(ours[name]) > 64]
        error, their_error = (rms(torch.cat([(one[n] - exact[n]).flatten() for n in names])) for one in (ours, theirs))
        print(f"{width} bits: {error / their_error:.3f} of the error of {type}")
        assert error < 1.02 * their_error


def test_quantize_rounds_to_fp8_as_pytorch_does(tmp_path):
    tensors, name = tensors_of(checkpoint(SMALL)), "mtp.fc.weight"
    tensors[name] = tensors[name] * torch.logspace(-6, 0, 128).repeat(4).bfloat16()  # reaches the subnormals
    blocks = tensors[name].float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    expected = ((blocks * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).flatten(1)
    assert torch.equal(loaded(save(checkpoint(SMALL), tmp_path / "model", tensors), 1, "fp8")[0][name], expected)


@pytest.mark.parametrize("mode", ["fp8", "int8", "int4"])
def test_quantize_keeps_zeros_and_outliers(mode, tmp_path):
    tensors = tensors_of(checkpoint(SMALL))
    names = ["lm_head.weight", "mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"]
    for name in names:
        tensors[name][0], tensors[name][1], tensors[name][2, 5], tensors[name][3, 6] = 0, 1e-38, 1000, -1000
    ours, _ = loaded(save(checkpoint(SMALL), tmp_path / "model", tensors), 1, mode)
    for name in names:
        assert ours[name][:2].abs().max() < 1e-30
        assert [ours[name][2, 5], ours[name][3, 6]] == pytest.approx([1000, -1000], rel=0.005)


def test_quantize_leaves_quantised_tensors_alone():
    folder, expected = quantized(checkpoint(EXPERTS), OFFICIAL_GPTQ)
    (ours, bits), theirs = loaded(folder, 1, "int8"), tensors_of(expected)
    assert set(bits.values()) == {4, 8}
    assert set(unlike(ours, theirs)) == {name for name in ours if bits[name] == 8}
