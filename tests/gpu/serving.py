"""Times whole models through gRPC, and lays each figure beside its floor, its target and a peer's published one.

The peers: vLLM 0.17 for bf16 decode (GPUStack's performance lab), SGLang 0.5.16 for FP8 decode and first tokens,
FlashInfer for Gated DeltaNet, and vLLM 0.24 for the start, each as published in its own repository.
"""

import json
import subprocess
import time
from dataclasses import dataclass, field, replace

from tests.gpu.memory_checkpoint import checkpoint_in_memory, seconds_to_read
from tests.gpu.shapes import QWEN_9B, QWEN_27B_FP8, QWEN_35B, QWEN_35B_FP8
from tests.support.checkpoints import MOE, QWEN_0_8B, Spec
from tests.support.cluster import metrics
from tests.support.server import MEKONG, Server

BATCH_SHARE = 0.8  # of the floor, which batches are to reach
READY_SECONDS, PEER_READY_SECONDS = 5, 160  # beyond the time to read the weights


@dataclass(frozen=True)
class Goal:
    ms: float | None = None
    peer: str = ""


@dataclass(frozen=True)
class Model:
    name: str
    spec: Spec
    decode: dict[int, Goal] = field(default_factory=dict)  # by streams
    first_token: Goal = Goal()
    prompt: int = 8192
    context: int = 2048  # of a stream that is halfway through its reply
    reply: int = 512
    flags: tuple = ("--speculate", 0)


EXPERTS = [
    Model("35B-A3B bf16", QWEN_35B, {1: Goal(1e3 / 400, "156 tokens/s on an H200")}, Goal(100, "202 ms")),
    Model(
        "35B-A3B FP8",
        QWEN_35B_FP8,
        {1: Goal(1e3 / 600, "452 tokens/s with MTP"), 16: Goal(), 64: Goal(), 256: Goal()},
        Goal(74, "147 ms"),
    ),
]
DENSE = [
    Model("9B bf16", QWEN_9B, {1: Goal(1e3 / 178, "137 tokens/s")}),
    Model("0.8B bf16", QWEN_0_8B, {1: Goal(1e3 / 1400)}),
    # With every default, and streams that end at 8,192 tokens.
    Model("27B FP8", QWEN_27B_FP8, {64: Goal()}, Goal(None, "522 ms"), context=7936, flags=()),
]
TINY = Model("tiny", replace(MOE, fp8=True), {1: Goal(1), 2: Goal()}, Goal(1), prompt=64, context=7, reply=6)
TINY = replace(TINY, flags=("--speculate", 0, "--cache-gib", 0.1, "--host-cache-gib", 0, "--max-num-seqs", 4))
# One layer of 35B-A3B over the prompt, by the degree that leaves a rank so many heads. Unlike the peer's, the time
# includes the convolution and the gated norm.
GATED_DELTA = {1: Goal(0.12, "0.246 ms"), 4: Goal(0.06, "about 0.114 ms")}


@dataclass(frozen=True)
class Row:
    work: str
    ms: float
    floor: float
    goal: Goal
    device_ms: float | None = None  # of the step alone
    tokens: int | None = None

    HEADING = f"{'':46} {'ms':>9} {'device':>9} {'floor':>9} share {'tokens/s':>8} {'target ms':>9} {'':6} peer"

    @property
    def met(self):
        return self.goal.ms is not None and self.ms <= self.goal.ms

    def __str__(self):
        def show(value, width, digits):
            return " " * width if value is None else f"{value:{width}.{digits}f}"

        verdict = "" if self.goal.ms is None else "met" if self.met else "MISSED"
        return (
            f"{self.work:46} {self.ms:9.3f} {show(self.device_ms, 9, 3)} {self.floor:9.3f} {self.floor / self.ms:5.0%} "
            f"{show(self.tokens and self.tokens / self.ms * 1e3, 8, 0)} {show(self.goal.ms, 9, 3)} {verdict:6} "
            f"{self.goal.peer}"
        )


def bench(server, deadline, streams, requests, prompt, reply):
    """The report of `mekong bench`, and the most streams that ran at once."""
    load = {"concurrency": streams, "requests": requests, "input-tokens": prompt, "output-tokens": reply, "warmup": 1}
    command = [MEKONG, "bench", "--json", f"--server={server.grpc_address}", "--temperature=1"]
    with subprocess.Popen(command + [f"--{flag}={load[flag]}" for flag in load], stdout=subprocess.PIPE) as client:
        most = 0
        while client.poll() is None and time.monotonic() < deadline:
            most = max(most, metrics(server)["mekong_running_sequences"])
            time.sleep(0.1)
        client.kill()
        if client.wait() != 0:
            raise OSError(f"mekong bench ended with {client.returncode}")
        return json.load(client.stdout), most


def measure(model, steps, flags, deadline):
    """Yields the model's rows. `steps` are gpu_benchmark's, by phase and streams."""
    with checkpoint_in_memory(model.spec) as folder:
        read, start = 1e3 * seconds_to_read(folder), time.monotonic()
        with Server("--model", folder, "--device", "cuda", *model.flags, *flags, timeout=deadline - start) as server:
            goal = Goal(read + 1e3 * READY_SECONDS, f"weight read + {PEER_READY_SECONDS} s")
            yield Row(f"{model.name}, ready to serve", 1e3 * (time.monotonic() - start), read, goal)

            report, _ = bench(server, deadline, 1, 3, model.prompt, 1)
            step, ms = steps["prefill", 1], report["time_to_first_token_ms"]["p50"]
            work = f"{model.name}, first token of {model.prompt}"
            yield Row(work, ms, step["floor"], model.first_token, step["ms"], model.prompt)

            for streams, goal in model.decode.items():
                prompt = model.context - model.reply // 2
                report, most = bench(server, deadline, streams, streams if streams > 1 else 3, prompt, model.reply)
                if streams > 1 and most < streams:
                    raise OSError(f"{model.name} ran only {most:.0f} of {streams} streams at once")
                # Most of a batch's gaps come after its last prompt has been read.
                ms = report["time_per_token_ms" if streams == 1 else "message_gap_ms"]["p50"]
                step = steps["decode", streams]
                if streams > 1 and model.spec.experts:
                    goal = replace(goal, ms=step["floor"] / BATCH_SHARE)
                work = f"{model.name}, decode, {streams} x {model.context}"
                yield Row(work, ms, step["floor"], goal, step["ms"], streams)
