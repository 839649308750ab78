"""Times decoding over HTTP against gRPC, and with a schema against without.

    ./run exec python -m tests.front.overhead MODEL [--streams N] [--tokens N] [--rounds N]

The three kinds of run take turns, and each round gives one ratio. The clients do not parse what they read.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.front.demo import connect, post, read_all
from tests.support.cluster import local_workers
from tests.support.server import SERVICE, Server

PROMPT = "Ten people, as JSON:"
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "sky": {"enum": ["sunny", "rainy"]}},
    "required": ["name", "age", "sky"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}  # so that no reply ends early


def over_grpc(server, tokens, **fields):
    request = server.request(text=PROMPT, max_tokens=tokens, temperature=0, **fields).SerializeToString()
    *_, last = server.channel.unary_stream(f"/{SERVICE}/Generate")(request)
    assert server.pb.GenerateResponse.FromString(last).usage.completion_tokens == tokens


def over_http(server, tokens):
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    connection = connect(server)
    connection.sendall(post("/v1/completions", body))
    assert b'"finish_reason":"length"' in read_all(connection)


RUNS = {
    "gRPC": lambda server, tokens: over_grpc(server, tokens, ignore_eos=True),
    "HTTP": over_http,
    "schema": lambda server, tokens: over_grpc(server, tokens, format={"json_schema": json.dumps(SCHEMA)}),
}


def cpu_seconds(processes):
    # Linux's id of a process's CPU clock, which is finer than the ticks in /proc.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name, default in ("--streams", 1), ("--tokens", 64), ("--rounds", 15), ("--threads", 1):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    wall, cpu = ({name: [] for name in RUNS} for _ in range(2))
    arguments = ["--model", options.model, "--speculate", 0, "--threads", options.threads]
    with Server(*arguments) as server, ThreadPoolExecutor(options.streams) as pool:
        RUNS["schema"](server, 2)  # compiles the grammar
        processes = [server.process, *local_workers(server).values()]
        for _ in range(options.rounds):
            for name, run in RUNS.items():
                start, used = time.perf_counter(), cpu_seconds(processes)
                list(pool.map(run, [server] * options.streams, [options.tokens] * options.streams))
                wall[name].append(time.perf_counter() - start)
                cpu[name].append(cpu_seconds(processes) - used)

    for clock, seconds in ("wall time", wall), ("CPU time of the server's processes", cpu):
        milliseconds = statistics.median(seconds["gRPC"]) / options.streams / options.tokens * 1000
        print(f"{clock}: {milliseconds:.2f} ms a token over gRPC")
        for name in "HTTP", "schema":
            costs = [100 * (own / base - 1) for own, base in zip(seconds[name], seconds["gRPC"], strict=True)]
            low, median, high = statistics.quantiles(costs)
            print(f"  {name}: {median:+.1f}% (quartiles {low:+.1f}, {high:+.1f})")


if __name__ == "__main__":
    main()
