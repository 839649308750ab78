"""The server's real sizing at full size, on a stand-in GPU that checks each allocation and launch but runs none."""

import re
from dataclasses import replace

import pytest

from tests.gpu.memory_checkpoint import checkpoint_in_memory
from tests.gpu.shapes import QWEN_27B_FP8
from tests.gpu.test_models import WORKERS
from tests.support.checkpoints import QWEN_0_8B
from tests.support.cluster import metrics
from tests.support.server import Server

pytestmark = pytest.mark.full


def serve(folder, gib, *flags):
    flags += ("--device", "cuda", "--worker-program", WORKERS["fibers"], "--host-cache-gib", 0)
    return Server("--model", folder, *flags, env={"MEKONG_FIBERS_HOLLOW_GIB": str(gib)})


def test_27b_fp8_has_pages_for_64_streams_of_8k_tokens_on_an_80_gb_card():
    """With every default, so with the MTP head and the vision tower. An H100 leaves a process over 78 GiB."""
    with checkpoint_in_memory(QWEN_27B_FP8, hollow=True) as folder, serve(folder, 78) as server:
        pages = metrics(server)['mekong_cache_pages{place="device",use="free"}']
        assert server.generate(tokens=range(8191), max_tokens=1).usage.completion_tokens == 1
        kept = metrics(server)['mekong_cache_pages{place="device",use="cached"}']
    # A page has 68 blocks of 64 KiB. A state has one for each of 48 x 48 matrices, one for 5 rings, and one more.
    state = -(-(2304 + 461 + 1) // 68)
    assert (kept - 127) % state == 0, "the cache holds the prompt's whole pages, and whole states"
    # The scheduler admits a request only while it can keep a page back for each that runs.
    assert pages >= 64 * (8192 // 64 + state + 1)


def test_too_little_memory_for_the_buffers_names_limits_that_fit():
    with checkpoint_in_memory(replace(QWEN_0_8B, layers=4), hollow=True) as folder:
        with pytest.raises(RuntimeError, match="too little GPU memory: .* would fit") as refusal:
            serve(folder, 1.5)
        flags = re.search(r"(--max-prefill-tokens .*) would fit", str(refusal.value))[1].split()
        with serve(folder, 1.5, *flags) as server:
            assert server.generate(tokens=range(100), max_tokens=1).usage.completion_tokens == 1
