"""Times decoding over HTTP against gRPC, and with a schema against without.

    ./run exec python -m tests.front.overhead MODEL [--streams N] [--tokens N] [--rounds N]

The three kinds of run take turns, and each round gives one ratio. The clients do not parse what they read.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.front.demo import connect, post, read_all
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name, default in ("--streams", 1), ("--tokens", 64), ("--rounds", 15), ("--threads", 1):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    seconds, cpu = {name: [] for name in RUNS}, dict.fromkeys(RUNS, 0.0)
    arguments = ["--model", options.model, "--speculate", 0, "--threads", options.threads]
    with Server(*arguments) as server, ThreadPoolExecutor(options.streams) as pool:
        coordinator = psutil.Process(server.process.pid)
        RUNS["schema"](server, 2)  # compiles the grammar
        for _ in range(options.rounds):
            for name, run in RUNS.items():
                start, used = time.perf_counter(), sum(coordinator.cpu_times()[:2])
                list(pool.map(run, [server] * options.streams, [options.tokens] * options.streams))
                seconds[name].append(time.perf_counter() - start)
                cpu[name] += sum(coordinator.cpu_times()[:2]) - used

    tokens = options.streams * options.tokens
    for name, times in seconds.items():
        costs = [100 * (own / base - 1) for own, base in zip(times, seconds["gRPC"], strict=True)]
        low, median, high = statistics.quantiles(costs)
        print(
            f"{name:7}{tokens / statistics.median(times):8.1f} tok/s; "
            f"time against gRPC {median:+.1f}% (quartiles {low:+.1f}, {high:+.1f}); "
            f"coordinator {cpu[name] / options.rounds / tokens * 1e6:.0f} us of CPU a token"
        )


if __name__ == "__main__":
    main()
