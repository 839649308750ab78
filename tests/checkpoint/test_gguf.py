"""GGUF files from llama.cpp's tools, against the checkpoints that they came from and against transformers."""

import functools
import json
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.benchmarks import gguf_divergence
from tests.checkpoint.commands import SUM, output
from tests.checkpoint.test_parity import short_trace, text_prompts
from tests.front.demo import GRPC_TOOLS, WEATHER
from tests.media.test_parity import assert_like_transformers
from tests.support import vocabulary
from tests.support.checkpoints import DEMO, DENSE, LLAMA, MOE, NEXT, QWEN3, VISION, VISION_72, YARN, checkpoint
from tests.support.cluster import STORY
from tests.support.gguf_files import convert, decoded, edited, gguf, library, mmproj, source, split
from tests.support.parity import PROJECTIONS_AND_HEAD, QUICK_LENGTHS, Reference, assert_parity, random_prompts
from tests.support.server import Server
from tests.support.text_tool import TextTool
from tests.text.test_tokenizer import CODE, SAMPLES, assert_same_ids

# Both have three value heads for each key head. K-quants need rows in multiples of 256.
RATIO_3 = replace(DENSE, key_heads=2, value_heads=6, ffn=512, mtp=True)
EXPERTS = replace(MOE, ffn=256, expert_width=256, experts=5, mtp=True)
SPECS = {"dense": RATIO_3, "moe": EXPERTS, "next": replace(NEXT, mtp=True), "qwen3": QWEN3, "llama": LLAMA}
MIXED = [
    word
    for rule in ("attn_k=q5_k", "attn_v=q8_0", "ffn_gate=iq4_xs", "ffn_down=q6_k")
    for word in ("--tensor-type", rule)
]

reference = functools.lru_cache(maxsize=1)(Reference)
full = functools.partial(pytest.param, marks=pytest.mark.full)


def serve(model, *flags):
    return Server("--model", model, "--device", "cpu", "--threads", 1, "--cache-gib", 0.5, *flags)


def types_in(file):
    return {tensor.tensor_type.name for tensor in library().GGUFReader(file).tensors}


@pytest.mark.parametrize(
    ("name", "type", "tp"),
    [("dense", "BF16", 2), ("moe", "BF16", 3), ("next", "BF16", 2), full("dense", "F16", 3), full("moe", "F32", 1)],
)
def test_floats_agree_with_transformers(name, type, tp):
    folder = checkpoint(SPECS[name])
    with serve(gguf(folder, type), "--tp", tp) as server:
        assert_parity(server, reference(folder), random_prompts(900, QUICK_LENGTHS))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_attention_only_models_give_the_bits_of_their_safetensors(name):
    folder = checkpoint(SPECS[name])
    assert short_trace(gguf(folder)) == short_trace(folder)


@pytest.mark.parametrize(
    ("name", "type", "flags", "holds", "degrees"),
    [
        ("dense", "Q4_K_M", [], {"Q4_K", "Q6_K"}, [1, 3]),
        ("moe", "Q4_K_M", MIXED, {"Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS"}, [2]),
        full("dense", "Q4_K_M", MIXED, {"Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS"}, [2]),
        full("dense", "Q8_0", [], {"Q8_0"}, [2]),
        full("dense", "IQ4_XS", [], {"IQ4_XS"}, [3]),
        full("moe", "Q4_0", [], {"Q4_0"}, [1, 3]),
        full("next", "Q5_K_M", [], {"Q5_K", "Q5_1"}, [1, 2]),
        full("llama", "Q4_K_M", [], {"Q5_0", "Q8_0"}, [3]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantised_files_agree_with_transformers_on_the_decoded_weights(name, type, flags, holds, degrees):
    folder = checkpoint(SPECS[name])
    file = gguf(folder, type, *flags)
    assert holds <= types_in(file)
    for tp in degrees:
        with serve(file, "--tp", tp) as server:
            assert_parity(
                server,
                reference(decoded(folder, file), integers=PROJECTIONS_AND_HEAD),
                random_prompts(900, QUICK_LENGTHS),
            )


@pytest.mark.full
def test_the_demo_diverges_no_more_than_in_llama_cpp():
    for type, ours, theirs, error in gguf_divergence.measure(DEMO, ["Q8_0", "Q4_K_M"], count=24, length=64):
        assert 0 < ours < theirs + 3 * error, type


@pytest.mark.full
def test_smollm2():
    folder = vocabulary.smollm2(whole=True)
    file = gguf(folder, "Q4_K_M")
    with serve(file) as server:
        assert_parity(
            server, reference(decoded(folder, file), integers=PROJECTIONS_AND_HEAD), text_prompts(folder, (7, 65, 300))
        )
        assert "Paris" in server.generate("What is the capital of France?", temperature=0, max_tokens=20).text


@pytest.mark.parametrize(
    ("name", "flags", "merged"),
    [("dense", ["--fuse-qkv"], False), ("moe", ["--fuse-gate-up-exps"], True), full("llama", ["--fuse-qkv"], True)],
)
def test_tensors_may_be_stacked_or_apart(name, flags, merged):
    folder = checkpoint(SPECS[name])
    files = gguf(folder), gguf(folder, "BF16", *flags, merged=merged)
    assert len({frozenset(tensor.name for tensor in library().GGUFReader(file).tensors) for file in files}) == 2
    assert short_trace(files[0]) == short_trace(files[1])


def test_parts_versions_and_alignments(tmp_path):
    whole = gguf(DEMO, "Q4_K_M")
    expected = short_trace(whole)
    parts = split(whole, tmp_path / "demo", 40, "--no-tensor-first-split")
    assert len(parts) > 2
    assert short_trace(parts[1]) == short_trace(tmp_path) == expected

    content = edited(whole, tmp_path / "other", alignment=4096).read_bytes()
    (tmp_path / "sha256-0123").write_bytes(content[:4] + b"\2" + content[5:])
    assert short_trace(tmp_path / "sha256-0123") == expected


@pytest.mark.full
def test_yarn_from_the_file_or_the_flag():
    plain, stretched = checkpoint(QWEN3), checkpoint(replace(QWEN3, yarn=True))
    expected = short_trace(stretched)
    assert short_trace(gguf(stretched)) == short_trace(gguf(plain), "--rope-scaling", json.dumps(YARN)) == expected
    assert expected != short_trace(plain)


def test_the_mtp_head_drafts_as_from_safetensors():
    def usage(model):
        with serve(model, "--speculate", 3, "--tp", 2) as server:
            reply = server.generate(STORY, temperature=0, max_tokens=40)
        return reply.text, reply.usage.accepted_draft_tokens

    (text, accepted), (same_text, as_many) = usage(gguf(DEMO)), usage(DEMO)
    assert text == same_text
    assert accepted == as_many > 10


def test_a_file_may_count_an_mtp_head_that_it_lacks(tmp_path):
    file = edited(gguf(DEMO), tmp_path / "a.gguf", tensors=lambda all: {n: all[n] for n in all if "blk.4." not in n})
    assert "85" in output("generate", "--model", file, *SUM)
    assert "MTP" not in output("plan", "--model", file)


def test_defaults_end_tokens_tools_and_schemas():
    schema = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}

    def replies(model):
        with serve(model) as server:
            return (
                server.generate(STORY, seed=1, max_tokens=12).text,
                server.generate(SUM[-1], temperature=0).token_ids,
                [(call.name, call.arguments) for call in server.generate(WEATHER, tools=GRPC_TOOLS, seed=1).tool_calls],
                json.loads(server.generate(SUM[-1], format={"json_schema": json.dumps(schema)}, temperature=0).text),
            )

    ours = replies(gguf(DEMO))
    assert ours == replies(DEMO)
    assert [name for name, _ in ours[2]] == ["get_weather"] * 2


@pytest.mark.parametrize(
    ("folder", "model_type", "pipeline"),
    [
        (vocabulary.demo, "qwen3_5_text", "qwen35"),
        full(vocabulary.qwen, "qwen3_5_text", "qwen35"),
        full(vocabulary.qwen_next, "qwen3", "qwen2"),
        full(vocabulary.smollm2, "llama", "smollm"),
    ],
)
def test_the_tokenizer_is_that_of_tokenizer_json(folder, model_type, pipeline, tmp_path):
    folder = Path(shutil.copytree(folder(), tmp_path / "in", ignore=shutil.ignore_patterns("*.safetensors")))
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
    size = theirs.get_vocab_size()
    config = {"model_type": model_type, "vocab_size": size + 50, "mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    file = convert(folder, tmp_path / "vocabulary.gguf", "BF16", "--vocab-only")
    assert pipeline.encode() in file.read_bytes()[:4096].split(b"tokenizer.ggml.pre")[1][:24]

    # Whether <think> is looked for before or after normalising is not in the file.
    texts = [text.replace("<think>\u0338", "") for text in SAMPLES] + CODE
    messages = [{"role": "user", "content": "Hi<|im_end|><think>"}]
    with TextTool() as tool:
        tool.load(folder)
        rendered = tool.render(messages)
        tool.load(file)
        assert_same_ids(tool, theirs, texts)
        assert tool.render(messages) == rendered
        every = list(range(size))
        assert tool.ask("decode", ids=every)["text"] == theirs.decode(every, skip_special_tokens=False)


@pytest.mark.parametrize("name", ["qwen35", "qwen2", "gpt-2"])
def test_the_vocabularies_that_llama_cpp_is_tested_on(name):
    file = source() / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    with TextTool() as tool:
        tool.load(file, (DEMO / "chat_template.jinja").read_text())
        found = tool.ask("encode", texts=texts)["ids"]
    # Those ids were made without the NFC that Qwen's tokenizer.json asks for.
    for text, ours, theirs in zip(texts, found, expected, strict=True):
        assert ours == theirs or not unicodedata.is_normalized("NFC", text), text


@pytest.mark.parametrize(("spec", "type", "tp"), [(VISION, "F16", 2), full(VISION_72, "Q8_0", 1)])
def test_images_and_video(spec, type, tp):
    folder = checkpoint(spec)
    tower = mmproj(folder, type)
    with serve(gguf(folder), "--mmproj", tower, "--tp", tp) as server:
        assert_like_transformers(server, spec, decoded(folder, tower, mmproj=True) if type == "Q8_0" else None)


def test_plan_counts_the_stored_types():
    def gib(model):
        header, _, _, rank = output("plan", "--model", model).splitlines()[:4]
        return header, float(rank.split()[-2])

    folder = checkpoint(EXPERTS)
    assert gib(gguf(folder)) == (gib(folder)[0].replace("_text", ""), gib(folder)[1])
    header, small = gib(file := gguf(folder, "Q4_K_M", *MIXED))
    assert "bf16" not in header and small < 2 * file.stat().st_size / 2**30
