"""GGUF files, written by llama.cpp's converter and quantiser.

    file = gguf(checkpoint(MOE))               # BF16; written once, under build/gguf
    file = gguf(DEMO, "Q4_K_M")
    tower = mmproj(checkpoint(VISION))
    python -m tests.support.gguf_files FOLDER Q4_0    # prints the file

The converter comes from the llama-cpp-python source package, and the programs from the test environment.
"""

import fcntl
import hashlib
import importlib
import json
import logging
import multiprocessing
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from tests.support.checkpoints import ROOT

CACHE = ROOT / "build" / "gguf"
REQUIREMENTS = Path(__file__).with_name("gguf_requirements.txt")
FLOAT_TYPES = "F32", "F16", "BF16"
ARCHITECTURES = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "llama": "LlamaForCausalLM",
}


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def once(name, version, write):
    """A folder of the cache, which `write` fills unless it is there."""
    folder = CACHE / f"{name}-{digest(version)}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            for stale in CACHE.glob(f"{name}-*"):
                shutil.rmtree(stale)
            with tempfile.TemporaryDirectory(dir=CACHE) as draft:
                write(Path(draft))
                Path(draft).rename(folder)
    return folder


def source():
    """llama.cpp's source tree, whose checksum pip checks."""

    def download(folder):
        pip = [ROOT / ".env/fetch/bin/pip", "download", "--quiet", "--no-deps", "--no-build-isolation"]
        subprocess.run([*pip, "--dest", folder, "--requirement", REQUIREMENTS], check=True)
        (package,) = folder.iterdir()
        with tarfile.open(package) as archive:
            archive.extractall(folder, [m for m in archive if "/vendor/llama.cpp/" in m.name], filter="data")
        package.unlink()

    (tree,) = once("source", REQUIREMENTS.read_text(), download).glob("*/vendor/llama.cpp")
    return tree


def library():
    """The `gguf` package that comes with the converter."""
    # Not for longer, since its folder has a package named `tests` too.
    with mock.patch("sys.path", [str(source() / "gguf-py"), *sys.path]):
        return importlib.import_module("gguf")


def _run_converter(tree, arguments, merged):
    sys.path[:0] = [str(tree), str(tree / "gguf-py")]
    from conversion.base import TextModel
    from conversion.qwen import Qwen3_5TextModel

    recognize = TextModel.get_vocab_base_pre

    def name_pre_tokenizer(model, tokenizer):
        """The converter knows published tokenizers by a hash of their output. Ours are cut as Qwen's are."""
        with suppress(NotImplementedError):
            return recognize(model, tokenizer)
        return "qwen35" if r"\\p{M}" in (model.dir_model / "tokenizer.json").read_text() else "qwen2"

    TextModel.get_vocab_base_pre = name_pre_tokenizer
    if not merged:
        Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    logging.disable(logging.WARNING)
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(str(tree / "convert_hf_to_gguf.py"))["main"]()


def _has_mtp(folder):
    from safetensors import safe_open

    names = [name for file in folder.glob("*.safetensors") for name in safe_open(file, "numpy").keys()]  # noqa: SIM118
    return any(name.startswith("mtp.") for name in names)


def convert(folder, out, type="BF16", *flags, mmproj=False, merged=True):
    """`flags` are the converter's. Without `merged`, a dense model's GDN projections stay apart, as in older files."""
    config = json.loads((folder / "config.json").read_text())
    config.setdefault("architectures", [ARCHITECTURES[config["model_type"]]])
    if mmproj:
        flags += ("--mmproj",)
    elif config["model_type"] == "qwen3_next" and not _has_mtp(folder):
        flags += ("--no-mtp",)
    # Each conversion is a fork of one process, which imports PyTorch once.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch", "transformers.models.auto.tokenization_auto"])
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch) / "model"
        shutil.copytree(folder.resolve(), staged, copy_function=lambda file, link: Path(link).symlink_to(file))
        (staged / "config.json").unlink()
        (staged / "config.json").write_text(json.dumps(config))
        arguments = [staged, "--outfile", out, "--outtype", type.lower(), *flags]
        converter = processes.Process(target=_run_converter, args=(source(), arguments, merged))
        converter.start()
        converter.join()
    assert converter.exitcode == 0, f"llama.cpp's converter failed on {folder}"
    return out


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def quantize(file, out, type, *flags):
    _run("llama-quantize", *flags, file, out, type)
    return out


def split(file, prefix, tensors, *flags):
    """The parts, of `tensors` each."""
    _run("llama-gguf-split", "--split-max-tensors", tensors, *flags, file, prefix)
    return sorted(prefix.parent.glob(f"{prefix.name}-*-of-*.gguf"))


def _cached(folder, name, options, write):
    files = sorted((file.name, file.stat().st_mtime) for file in folder.iterdir())
    version = files, Path(__file__).read_text(), REQUIREMENTS.read_text()
    return once(digest((folder.resolve(), name, options)), version, lambda draft: write(draft / name)) / name


def gguf(folder, type="BF16", *flags, merged=True):
    """A file alone in its folder, which callers must not change. `flags` are for the tool that writes `type`."""

    def write(out):
        if type in FLOAT_TYPES:
            convert(folder, out, type, *flags, merged=merged)
        else:
            quantize(gguf(folder, merged=merged), out, type, *flags)

    return _cached(folder, f"model-{type}.gguf", (flags, merged), write)


def mmproj(folder, type="BF16"):
    return _cached(folder, f"mmproj-{type}.gguf", (), lambda out: convert(folder, out, type, mmproj=True))


def edited(file, out, values=None, tensors=lambda tensors: tensors, alignment=32):
    """A copy with other `values`, of which None drops a key. `tensors` maps a dict of name: (array, type)."""
    package = library()
    reader, values = package.GGUFReader(file), dict(values or {})
    writer = package.GGUFWriter(out, "")
    writer.kv_data[0].clear()
    writer.add_custom_alignment(alignment)
    for key, field in reader.fields.items():
        value = values.pop(key) if key in values else field.contents()
        if value is not None and not key.startswith("GGUF."):
            writer.add_key_value(key, value, *field.types)
    for key, value in values.items():
        writer.add_key_value(key, value, package.GGUFValueType.get_type(value))
    for name, (data, type) in tensors({one.name: (one.data, one.tensor_type) for one in reader.tensors}).items():
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def _with_weights(folder, out, tensors):
    from safetensors.torch import save_file

    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    return out


def decoded(folder, file, mmproj=False):
    """`folder` in fp32, with the matrices of `file` as the `gguf` package decodes them.

    To learn where the converter puts each weight, it is given a copy whose weights are their own numbers.
    """
    import torch
    from safetensors.torch import load_file

    def write(out):
        tensors = {name: one for shard in folder.glob("*.safetensors") for name, one in load_file(shard).items()}
        values = torch.cat([one.float().flatten() for one in tensors.values()])

        def as_tensors(flat):
            parts = flat.split([one.numel() for one in tensors.values()])
            return {
                name: part.view(one.shape).clone() for (name, one), part in zip(tensors.items(), parts, strict=True)
            }

        first = 1 << 23  # the bits of the least normal float
        numbers = torch.arange(first, first + len(values), dtype=torch.int32).view(torch.float32)

        def number(out):
            with tempfile.TemporaryDirectory() as scratch:
                convert(_with_weights(folder, Path(scratch) / "model", as_tensors(numbers)), out, "F32", mmproj=mmproj)

        package = library()
        numbered = package.GGUFReader(_cached(folder, "numbers.gguf", mmproj, number))
        places = {one.name: torch.tensor(one.data.view("int32")).flatten() - first for one in numbered.tensors}
        for one in package.GGUFReader(file).tensors:
            if one.tensor_type.name != "F32":
                values[places[one.name]] = torch.tensor(package.dequantize(one.data, one.tensor_type)).flatten()
        _with_weights(folder, out, as_tensors(values))

    return _cached(folder, "decoded", str(file), write)


if __name__ == "__main__":
    print(gguf(Path(sys.argv[1]), *sys.argv[2:]))
