"""Quantised safetensors checkpoints, rounded to nearest and packed by others' code.

    folder, decoded = quantized(checkpoint(MOE), Gptq(group=32))    # written once; `decoded` is the same in fp32
    write(folder, out, Awq())

compressed-tensors writes its own format. GPTQ and AWQ are written by the packers of auto-round.
"""

import functools
import importlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import types
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.gguf_files import digest, once
from tests.support.server import BIN

AUTO_ROUND = "auto-round==0.16.1"
PROJECTIONS = r".*\.(\w+_proj|in_proj_(qkv|z|qkvz))$"


@functools.cache
def _auto_round(module):
    """Only its packers are wanted, so the package's start-up, which needs much else, is passed over."""

    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([*pip, AUTO_ROUND], check=True)

    folder = once("auto-round", AUTO_ROUND, install)
    for name in "", ".utils", ".export", ".export.export_to_awq", "_extension":
        package = sys.modules.setdefault("auto_round" + name, types.ModuleType("auto_round" + name))
        package.__path__ = [str(folder / package.__name__.replace(".", "/"))]
    sys.modules["auto_round.utils"].get_packing_device = lambda device: "cpu"
    return importlib.import_module(module)


def _groups(weight, size):
    """[rows, groups, size], with zeros after a last group that is short."""
    size = size if size > 0 else weight.shape[1]
    return torch.nn.functional.pad(weight, (0, -weight.shape[1] % size)).unflatten(1, (-1, size))


def _grid(weight, bits, group, symmetric):
    """Scales and zeros of [rows, groups]."""
    low, high = _groups(weight, group).aminmax(dim=-1)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, 2**bits - 1)
    return scales, zeros.int()


def _linear(weight):
    return types.SimpleNamespace(weight=weight, bias=None, out_features=len(weight), in_features=weight.shape[1])


@dataclass
class Gptq:
    bits: int = 4
    group: int = 128
    symmetric: bool = True
    version: str = "gptq"
    dynamic: dict = field(default_factory=dict)
    head: bool = False

    def config(self):
        config = {"quant_method": "gptq", "checkpoint_format": self.version, "desc_act": False, "lm_head": self.head}
        return config | {"bits": self.bits, "group_size": self.group, "sym": self.symmetric, "dynamic": self.dynamic}

    def pack(self, module, weight):
        """Its parts, and a function that decodes them; or nothing if it stays as it is."""
        rule = next((key for key in self.dynamic if re.match(re.sub("^[+-]:", "", key), module)), "")
        if rule.startswith("-:") or not (re.match(PROJECTIONS, module) or (self.head and module == "lm_head")):
            return None
        bits, group, symmetric = map((self.config() | self.dynamic.get(rule, {})).get, ("bits", "group_size", "sym"))
        packer = _auto_round("auto_round_extension.torch.qlinear_torch" + "_zp" * (self.version == "gptq"))
        layer = packer.QuantLinear(bits, group, weight.shape[1], len(weight), bias=False)
        layer.device = "cpu"
        layer.pack_248_bits(_linear(weight.float()), *_grid(weight.float(), bits, group, symmetric))
        order = {"g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // layer.group_size}

        def decode():
            columns = len(layer.scales) * layer.group_size  # its decoder needs whole groups
            layer.qweight = torch.nn.functional.pad(layer.qweight, (0, 0, 0, columns * bits // 32 - len(layer.qweight)))
            return layer.float()(torch.eye(weight.shape[1], columns)).T

        return layer.state_dict() | order, decode


@dataclass
class Awq:
    group: int = 128
    spared: tuple[str, ...] = ()

    def config(self):
        config = {"quant_method": "awq", "version": "gemm", "bits": 4, "zero_point": True}
        return config | {"group_size": self.group, "modules_to_not_convert": self.spared}

    def pack(self, module, weight):
        if not re.match(PROJECTIONS, module) or any(part in module for part in self.spared):
            return None
        awq = _auto_round("auto_round.export.export_to_awq.utils")
        scales, zeros = (part.T.contiguous() for part in _grid(weight.float(), 4, self.group, symmetric=False))
        layer = awq.WQLinear_GEMM.from_linear(_linear(weight.float()), 4, self.group, scales=scales, zeros=zeros)
        return layer.state_dict(), lambda: awq.dequantize_gemm(layer.qweight, layer.qzeros, scales, 4, self.group).T


@dataclass
class CompressedTensors:
    # For each pattern of modules, the format and the arguments of its weights.
    groups: dict = field(default_factory=lambda: {PROJECTIONS: ("pack-quantized", {"num_bits": 4, "group_size": 128})})
    scale_dtype: torch.dtype = torch.bfloat16

    @functools.cached_property
    def schemes(self):
        from compressed_tensors.quantization import QuantizationScheme

        return {
            pattern: QuantizationScheme(targets=["re:" + pattern], format=format, weights=arguments)
            for pattern, (format, arguments) in self.groups.items()
        }

    def config(self):
        from compressed_tensors.quantization import QuantizationConfig

        format, *others = {format for format, _ in self.groups.values()}
        groups = {f"group_{i}": scheme for i, scheme in enumerate(self.schemes.values())}
        format = "mixed-precision" if others else format
        config = QuantizationConfig(config_groups=groups, format=format, quantization_status="compressed")
        return config.model_dump(mode="json") | {"sparsity_config": {}, "transform_config": {}}

    def pack(self, module, weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = next((scheme for pattern, scheme in self.schemes.items() if re.match(pattern, module)), None)
        if scheme is None:
            return None
        arguments, weight = scheme.weights, weight.float()
        if arguments.strategy == "tensor":
            low, high = weight.aminmax()
        elif arguments.strategy == "block":
            high = torch.nn.functional.max_pool2d(weight.abs()[None], arguments.block_structure, ceil_mode=True)[0]
            low = -high
        else:
            low, high = _groups(weight, arguments.group_size or 0).aminmax(dim=-1)
        scales, zeros = calculate_qparams(low, high, arguments)
        scales = scales.to(self.scale_dtype)
        compressor = BaseCompressor.get_value_from_registry(scheme.model_dump(mode="json")["format"])
        parts = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        return parts, lambda: compressor.decompress(parts | {"weight_scale": scales.float()}, scheme)["weight"]


def tensors_of(folder):
    """With any stacked experts apart, as quantisers save them."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            prefix, _, stack = name.rpartition(".")
            if stack not in ("gate_up_proj", "down_proj"):
                tensors[name] = tensor
                continue
            parts = stack.removesuffix("_proj").split("_")
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{prefix}.{expert}.{part}_proj.weight"] = rows.clone()
    return tensors


def save(folder, out, tensors, quantization=None):
    """A copy of `folder` with other tensors."""
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    save_file({name: one.contiguous() for name, one in tensors.items()}, out / "model.safetensors", {"format": "pt"})
    if quantization:
        config = json.loads((out / "config.json").read_text())
        (out / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return out


def write(folder, out, method, decoded=None):
    tensors = tensors_of(folder)
    stored = dict(tensors)
    for name, weight in tensors.items():
        module = name.removesuffix(".weight")
        if weight.dim() == 2 and (packed := method.pack(module, weight)):
            parts, decode = packed
            del stored[name]
            stored |= {f"{module}.{part}": tensor.clone() for part, tensor in parts.items()}
            if decoded:
                tensors[name] = decode()
    if decoded:
        save(folder, decoded, tensors)
    return save(folder, out, stored, method.config())


def quantized(folder, method):
    """Two folders, which callers must not change."""
    name, version = digest((folder, method)), Path(__file__).read_text()
    both = once(name, version, lambda draft: write(folder, draft / "model", method, draft / "decoded"))
    return both / "model", both / "decoded"


def loaded(model, tp, quantize=""):
    """The matrices that Mekong's ranks give their devices, in fp32, and the bits in which each is held."""
    with tempfile.NamedTemporaryFile() as file:
        command = [BIN.parent / "tests/bin/decode_weights", model, str(tp), quantize, file.name]
        lines = subprocess.check_output(command, text=True).splitlines()
        return load_file(file.name), {name: int(bits) for name, bits in map(str.split, lines)}
