"""Random checkpoints of full size, for a host with more memory than disk. Their weights are files in memory.

Each token's embedding outweighs all that the layers add to it, so tokens choose their experts uniformly.
"""

import contextlib
import ctypes
import functools
import json
import math
import os
import random
import struct
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support import checkpoints

SHARDS = 16
EMBEDDING_DEVIATION = 32
FP8_DEVIATION = 64
TYPE_NAMES = {"torch.bfloat16": "BF16", "torch.float32": "F32", "torch.float8_e4m3fn": "F8_E4M3"}


@dataclass(frozen=True)
class Noise:
    """Stands for a tensor, whose values are made as they are written."""

    shape: tuple[int, ...]
    dtype: object
    deviation: float
    mean: float = 0

    @property
    def nbytes(self):
        return math.prod(self.shape) * self.dtype.itemsize


class _Tensors(checkpoints._Weights):
    def plain(self, name, *shape, gain=1.0):
        if "conv1d" in name:
            return super().plain(name, *shape, gain=gain)
        deviation = EMBEDDING_DEVIATION if "embed_tokens" in name else gain / math.sqrt(shape[-1])
        self.tensors[name] = Noise(shape, self.dtype, deviation)

    def quantize(self, name):
        weight = self.tensors[name]
        blocks = (*weight.shape[:-2], *(-(-size // checkpoints.BLOCK) for size in weight.shape[-2:]))
        self.tensors[name] = Noise(weight.shape, self.torch.float8_e4m3fn, FP8_DEVIATION)
        self.tensors[name + "_scale_inv"] = Noise(blocks, self.dtype, 0, weight.deviation / FP8_DEVIATION)

    def pieces(self, tensor):
        """The tensor's bytes."""
        if not isinstance(tensor, Noise):
            yield self._bytes(tensor)
            return
        pool, left = self._pool(tensor.dtype, tensor.deviation, tensor.mean), tensor.nbytes
        start = random.randrange(len(self.pool)) * tensor.dtype.itemsize
        while left > 0:
            yield (piece := pool[start : start + left])
            left, start = left - len(piece), 0

    @functools.cache  # noqa: B019 - there are few, and they are small
    def _pool(self, dtype, deviation, mean):
        return self._bytes((self.pool * deviation + mean).to(dtype))

    def _bytes(self, tensor):
        return memoryview(tensor.flatten().view(self.torch.uint8).numpy())


def _write_shard(descriptor, source, names, hollow):
    header, end = {}, 0
    for name in names:
        tensor = source.tensors[name]
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": TYPE_NAMES[str(tensor.dtype)], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
        for name in () if hollow else names:
            file.writelines(source.pieces(source.tensors[name]))


def _available_bytes():
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


@contextlib.contextmanager
def checkpoint_in_memory(spec, hollow=False):
    """Gives the folder. A `hollow` checkpoint holds only zeros, which take no memory."""
    source = _Tensors(spec)
    size = sum(tensor.nbytes for tensor in source.tensors.values())
    if not hollow and size > 0.8 * _available_bytes():
        raise OSError(f"the host has too little memory for {size / 2**30:.0f} GiB of weights")
    names = sorted(source.tensors, key=lambda name: source.tensors[name].nbytes)
    shards = {f"model-{shard}.safetensors": names[shard::SHARDS] for shard in range(SHARDS)}

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # Not every build of Python has os.memfd_create.
        descriptors = {file: ctypes.CDLL(None).memfd_create(file.encode(), 0) for file in shards}
        for file, descriptor in descriptors.items():
            stack.callback(os.close, descriptor)
            (folder / file).symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
        with ThreadPoolExecutor(SHARDS) as threads:
            list(threads.map(lambda file: _write_shard(descriptors[file], source, shards[file], hollow), shards))
        index = {"weight_map": {name: file for file in shards for name in shards[file]}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        checkpoints._write_tokenizer(spec, folder)
        if spec.multimodal:
            checkpoints._write_processors(folder)
        (folder / "config.json").write_text(json.dumps(checkpoints.config(spec)))
        yield folder


def seconds_to_read(folder):
    """All the weights, with a thread for each file."""

    def read(path):
        buffer = bytearray(1 << 20)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    start = time.monotonic()
    with ThreadPoolExecutor(SHARDS) as threads:
        list(threads.map(read, folder.glob("*.safetensors")))
    return time.monotonic() - start
