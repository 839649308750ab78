"""The models that are timed, each made once, and the peer's programs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support import gguf_files, vocabulary
from tests.support.checkpoints import DEMO, QWEN_0_8B, Spec, checkpoint

GGUF_TYPES = "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS"
SAFETENSORS = "bf16", "FP8", "GPTQ", "AWQ", "compressed-tensors"
# A tenth of Qwen3.5-35B-A3B: of its layers, and of its vocabulary, so that the output head keeps its share.
MOE = Spec(
    "qwen3_5_moe_text",
    hidden=2048,
    layers=4,
    vocabulary=24832,
    tokens=24800,
    positions=262144,
    query_heads=16,
    key_heads=16,
    value_heads=32,
    ffn=512,
    experts=256,
    experts_per_token=8,
    expert_width=512,
)


def write_dense(spec: Spec, folder: Path) -> None:
    """With Qwen's own vocabulary, on which tokenising, schemas and start-up depend."""
    shutil.copytree(checkpoint(spec), folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"] = json.loads((vocabulary.qwen() / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False))


def build_llama_cpp(folder: Path) -> Path:
    """For this host's processor. Returns the folder of the programs."""
    settings = {"CMAKE_BUILD_TYPE": "Release", "CMAKE_CXX_SCAN_FOR_MODULES": "OFF", "GGML_NATIVE": "ON"}
    settings |= {f"LLAMA_{part}": "OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "OPENSSL", "USE_PREBUILT_UI")}
    if not (folder / "build.ninja").exists():
        flags = [f"-D{name}={value}" for name, value in settings.items()]
        subprocess.run(["cmake", "-S", gguf_files.source(), "-B", folder, "-GNinja", *flags], check=True, stdout=2)
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    subprocess.run(["ninja", "-C", folder, jobs, "llama-server"], check=True, stdout=2)
    return folder / "bin"


@dataclass(frozen=True)
class Models:
    """A folder of models: dense-FORMAT in safetensors, and dense-, moe- and demo-TYPE.gguf."""

    folder: Path

    def path(self, name: str) -> Path:
        path = self.folder / name
        if not path.exists():
            print(f"making {path}", file=sys.stderr)
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as drafts:
                self._write(Path(drafts) / name)
                (Path(drafts) / name).rename(path)
        return path

    def _write(self, out: Path) -> None:
        shape, kind = out.stem.split("-", 1)
        if kind in ("bf16", "fp8"):
            write_dense(replace(QWEN_0_8B, fp8=kind == "fp8"), out)
        elif out.suffix != ".gguf":
            from tests.support import quantized  # which imports PyTorch

            methods = {"gptq": quantized.Gptq, "awq": quantized.Awq, "compressed-tensors": quantized.CompressedTensors}
            quantized.write(self.path("dense-bf16"), out, methods[kind]())
        elif shape == "mmproj":
            gguf_files.convert(self.path("dense-bf16"), out, mmproj=True)
        elif kind != "BF16":
            gguf_files.quantize(self.path(f"{shape}-BF16.gguf"), out, kind)
        elif shape == "dense":
            gguf_files.convert(self.path("dense-bf16"), out, merged=False)  # as published files are
        elif shape == "moe":
            gguf_files.convert(checkpoint(MOE), out, "BF16", "--no-mtp")
        else:
            gguf_files.convert(DEMO, out)
