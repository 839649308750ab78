"""Checks the CUDA backend on a GPU host, which needs no network: python3 -m tests.gpu.check [PART...]"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tests.support.checkpoints import MOE, QWEN_0_8B, ROOT, VISION, config

PROGRAMS = ROOT / "build" / "tests" / "bin"
PART_SECONDS = 520

QWEN_9B = replace(QWEN_0_8B, hidden=4096, layers=32, query_heads=16, kv_heads=4, value_heads=32, ffn=12288, tied=False)
QWEN_9B = replace(QWEN_9B, vision=(27, 1152, 16, 4304))
QWEN_27B = replace(QWEN_9B, hidden=5120, layers=64, query_heads=24, value_heads=48, ffn=17408)
QWEN_35B = replace(QWEN_9B, model_type="qwen3_5_moe", hidden=2048, layers=40, kv_heads=2, ffn=512)
QWEN_35B = replace(QWEN_35B, experts=256, experts_per_token=8, expert_width=512)


class Failure(Exception):
    pass


class Check:
    """Each public method is a part, and returns a line for the table at the end."""

    def __init__(self, on_fibers):
        self._on_fibers = on_fibers
        self._deadline = None

    def ops(self):
        """the op suite, on this GPU's own kernels"""
        return self._gtest("ops")

    def portable(self):
        """the op suite, on the kernels for GPUs other than Hopper"""
        return self._gtest("ops", CUDA_FORCE_PTX_JIT="1", MEKONG_FIBERS_CAPABILITY="80")

    def twins(self):
        """each PTX instruction against its twin on host fibers"""
        real = self._run(self._program("ptx_probe")).splitlines()
        if wrong := set(real) - set(self._run(PROGRAMS / "fiber_ptx_probe").splitlines()):
            raise Failure("twins differ: " + ", ".join(line.split(maxsplit=1)[1] for line in sorted(wrong)))
        return f"{len(real)} groups of instructions agree"

    def nccl(self):
        """three ranks on one GPU: in graphs, and after a rank is lost"""
        return self._gtest("nccl")

    def models(self):
        """small models against transformers at TP 1 to 4, and the same bits in any batch"""
        chosen = "[fibers" if self._on_fibers else "[gpu"
        output = self._run(sys.executable, "-m", "pytest", "-q", "tests/gpu/test_models.py", "-k", chosen)
        if "skipped" in (summary := output.splitlines()[-1]):
            raise Failure(summary)
        return summary

    def memcheck(self):
        """the op suite under compute-sanitizer's memcheck"""
        return self._sanitize("memcheck")

    def racecheck(self):
        """likewise under racecheck, but for the full-size shapes"""
        return self._sanitize("racecheck", "--gtest_filter=-Cuda*")

    def speed(self):
        """whole steps of the Qwen shapes, against their floors"""
        runs = [("35B-A3B", replace(QWEN_35B, fp8=fp8), tp, 0) for fp8 in (False, True) for tp in (1, 2, 4, 8)]
        runs += [("35B-A3B", replace(QWEN_35B, fp8=True), 1, 3), ("27B", replace(QWEN_27B, fp8=True), 1, 0)]
        return self._benchmark([*runs, ("9B", QWEN_9B, 1, 0), ("0.8B", QWEN_0_8B, 1, 0)], None)

    def tower(self):
        """the smallest and the largest vision tower, on a megapixel"""
        runs = [("tiny", VISION, 1, 0)] if self._on_fibers else [("0.8B", QWEN_0_8B, 1, 0), ("9B", QWEN_9B, 1, 0)]
        return self._benchmark(runs, None, image=64 if self._on_fibers else 1024)

    def peers(self):
        """each op of 35B-A3B at TP 1, 2, 4 and 8, beside PyTorch and fla"""
        from tests.gpu import peers

        runs = [("35B-A3B", replace(QWEN_35B, fp8=fp8), tp, 0) for fp8, tp in ((False, 1), (True, 1))]
        return self._benchmark(runs + [("35B-A3B", QWEN_35B, tp, 0) for tp in (2, 4, 8)], peers.describe)

    def _program(self, name):
        return PROGRAMS / f"{'fiber' if self._on_fibers else 'gpu'}_{name}"

    def _run(self, *command, **variables):
        result = subprocess.run(
            list(map(str, command)),
            cwd=ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=self._deadline - time.monotonic(),
        )
        if result.returncode != 0:
            print((result.stdout + result.stderr)[-6000:])
            raise Failure(f"{Path(command[0]).name} ended with {result.returncode}")
        return result.stdout

    def _gtest(self, name, before=(), after=(), **variables):
        output = self._run(*before, self._program(f"{name}_test"), "--gtest_brief=1", *after, **variables)
        if "lacks the device" in output:
            raise Failure("no GPU was found")
        return next(line for line in output.splitlines() if "PASSED" in line).split("] ")[1]

    def _sanitize(self, tool, *flags):
        if self._on_fibers:
            raise Failure("compute-sanitizer needs a GPU")
        # One test runs out of memory on purpose.
        sanitizer = "compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"
        return self._gtest("ops", sanitizer, flags)

    def _benchmark(self, runs, peer, image=0):
        """Prints each step, and with a `peer` each of its ops too."""
        flags = ["--streams=1,64"] if peer else []
        if image:
            flags = [f"--image={image}", "--prompt=64", "--context=1", "--streams=1"]
        elif self._on_fibers:
            runs, flags = [("tiny", MOE, 2, 0)], ["--prompt=64", "--context=7", "--streams=2", "--repeats=1"]
        print(f"{'':70} {'count':>5} {'ms':>9} {'floor':>9} {'share':>5}  {'peer ms' if peer else ''}")
        shares = []
        for name, spec, tp, drafts in runs:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(config(spec)))
                output = self._run(
                    self._program("benchmark"), f"--model={folder}", f"--tp={tp}", f"--drafts={drafts}", *flags
                )
            print(f"{name} {'FP8' if spec.fp8 else 'bf16'}, first rank of {tp}, {drafts} drafts")
            for row in map(json.loads, output.splitlines()):
                share = row["floor"] / row["ms"]
                if row["op"] == "Step":
                    shares.append(share)
                    note = f"{row['tokens'] / row['ms'] * 1e3:.0f} tokens/s"
                elif peer:
                    note = peer(row)
                else:
                    continue
                print(f"  {label(row):68} {row['count']:5} {row['ms']:9.4f} {row['floor']:9.4f} {share:5.0%}  {note}")
        return f"{len(shares)} steps at {min(shares):.0%} to {max(shares):.0%} of their floors"

    def _attempt(self, part):
        start = time.monotonic()
        self._deadline = start + PART_SECONDS
        try:
            verdict, line = "ok", getattr(self, part)()
        except (Failure, OSError, subprocess.TimeoutExpired) as error:
            verdict, line = "FAILED", str(error)
        return part, verdict, time.monotonic() - start, line


def label(row):
    if row["op"] == "Step":
        return f"Step: {row['phase']}, {row['streams']} x {row['tokens'] // row['streams']} after {row['context']}"
    sizes = ("outputs", "held", "columns", "heads", "shared_heads")
    return (
        f"{row['op']}: "
        + ", ".join(f"{row[size]} {size}" for size in sizes if size in row)
        + ", FP8" * row.get("fp8", 0)
    )


def use_packed_files():
    """An unpacked archive brings its Python packages, and borrows PyTorch's NCCL."""
    if not (packages := ROOT / "packages").exists():
        return
    sys.path.append(str(packages))
    os.environ["PYTHONPATH"] = str(packages)
    link = ROOT / "build" / "lib" / "libnccl.so.2"
    if not link.exists() and (nvidia := importlib.util.find_spec("nvidia")):
        for library in Path(nvidia.submodule_search_locations[0]).glob("nccl/lib/libnccl.so.2"):
            link.symlink_to(library)


def main():
    parts = {name: part.__doc__ for name, part in vars(Check).items() if not name.startswith("_")}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:10} {text}" for name, text in parts.items()),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", choices=list(parts), metavar="PART", help="default: all")
    parser.add_argument("--fibers", action="store_true", help="rehearse on host fibers, with a tiny model")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    use_packed_files()
    check = Check(arguments.fibers)
    default = [name for name in parts if not (arguments.fibers and name.endswith("check"))]
    results = [check._attempt(part) for part in arguments.parts or default]
    print()
    for part, verdict, seconds, line in results:
        print(f"{part:10} {verdict:6} {seconds:4.0f} s  {line}")
    sys.exit(any(verdict != "ok" for _, verdict, *_ in results))


if __name__ == "__main__":
    main()
