"""Times Mekong's features on the CPU against their floors and llama.cpp. See docs/performance.md."""

import argparse
import os
import re
import shlex
import sys
import time
from pathlib import Path

from tests.benchmarks import chart
from tests.benchmarks.measure import Peers, measure
from tests.benchmarks.models import Models, build_llama_cpp
from tests.benchmarks.report import Report, header, line
from tests.benchmarks.rows import all_rows
from tests.support.server import ROOT

FOLDER = ROOT / "build" / "benchmark"
START, END = "<!-- results -->\n", "<!-- end of results -->\n"


def thread_counts(text: str) -> list[int]:
    counts = [int(word) for word in text.split(",")]
    if min(counts) < 1:
        raise ValueError
    return counts


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run benchmark", description=__doc__)
    add = parser.add_argument
    add("--only", metavar="REGEX", type=re.compile, default="", help="the rows whose titles match")
    add("--list", action="store_true", help="print the rows' titles")
    add("--threads", metavar="N,...", type=thread_counts, default=f"1,{len(os.sched_getaffinity(0))}",
        help="all rows use the most, and a few each of the others [%(default)s]")  # fmt: skip
    add("--llama-cpp", metavar="DIR", type=Path, help="its programs, built for this host [built once]")
    add("--no-peer", action="store_true", help="do not time llama.cpp")
    add("--slow-peer", action="store_true", help="time llama.cpp on 32,768 tokens too")
    add("--llama-bench", nargs=2, metavar=("NAME", "COMMAND"), action="append", default=[],
        help="a fork's llama-bench and its flags, for one more column; the best of one NAME counts")  # fmt: skip
    add("--models", metavar="DIR", type=Path, default=FOLDER / "models", help="where they are kept once made")
    add("--output", metavar="FILE", type=Path, default=FOLDER / "results.json", help="Markdown goes beside it")
    add("--publish", metavar="FILE", type=Path, nargs="+", help="only put earlier runs' results into docs/")
    options = parser.parse_args()
    options.rows = [row for row in all_rows(options.threads) if options.only.search(row.title)]
    if not options.rows:
        parser.error("--only matches no row; see --list")
    return options


def describe_host(threads: int) -> str:
    facts = dict(re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    return f"{threads} threads of an {facts.get('model name', os.uname().machine)}{family}"


def publish(report: Report, docs: Path) -> None:
    page = docs / "performance.md"
    before, rest = page.read_text().split(START)
    page.write_text(before + START + report.markdown() + END + rest.split(END)[1])
    (docs / "speed.svg").write_text(chart.draw(report))


def run(options: argparse.Namespace) -> Report:
    llama_cpp = None if options.no_peer else options.llama_cpp or build_llama_cpp(FOLDER / "llama.cpp")
    benches = [(name, shlex.split(command)) for name, command in options.llama_bench]
    peers = Peers(llama_cpp, options.slow_peer, benches)
    order = [row.title for row in options.rows]
    report = Report(describe_host(max(options.threads)))
    options.output.parent.mkdir(parents=True, exist_ok=True)

    columns = list(dict.fromkeys(["llama.cpp"] * (not options.no_peer) + [name for name, _ in benches]))
    print(line(["at", *header(columns)]))
    start = time.monotonic()
    for result in measure(options.rows, Models(options.models), peers):
        cells = [f"{time.monotonic() - start:.0f} s", result.title, *result.cells(columns)[1:]]
        print(line(cells), flush=True)
        report.results = sorted([*report.results, result], key=lambda result: order.index(result.title))
        report.write(options.output)
    print(f"\nWritten to {options.output}, and as Markdown beside it.\n\n{report.gaps()}")
    return report


def main() -> int:
    options = parse_options()
    if options.list:
        print(*(row.title for row in options.rows), sep="\n")
    elif options.publish:
        publish(Report.read(options.publish), ROOT / "docs")
    else:
        return any(result.errors for result in run(options).results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
