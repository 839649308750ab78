"""CPU time and peak memory of each job at its usual size and at ten times that, on the demo model.

./run build mekong text_tool && ./run exec python -m tests.benchmarks.tenfold [WORD...]
"""

import contextlib
import http.client
import json
import random
import re
import resource
import sys
import time
from pathlib import Path

from tests.support.cluster import STORY, local_workers
from tests.support.server import ROOT, Client, Server, user
from tests.support.text_tool import DEMO, TextTool

FLAGS = ["--model", "demo", "--device", "cpu", "--threads", 1, "--speculate", 0, "--cache-gib", 2]
FLAGS += ["--rope-scaling", '{"rope_type": "yarn", "factor": 8}', "--max-queue", 10000, "--failure-timeout", 60]
WORDS = (ROOT / "LICENSE").read_text().split()
ENDLESS = {"ignore_eos": True, "seed": 1}
SERVER_JOBS, PARSER_JOBS = [], []


def job(jobs, name, size):
    """The function prepares, and returns what is measured."""
    return lambda prepare: jobs.append((name, size, prepare))


def prose(words):
    return " ".join(random.choices(WORDS, k=words))


def token_ids(count):
    return random.choices(range(20, 4000), k=count)


def connect(server):
    return http.client.HTTPConnection(server.http_address)


def post(connection, path, **body):
    connection.request("POST", path, json.dumps({"model": "demo", **body}))
    response = connection.getresponse()
    text = response.read()
    assert response.status == 200, text


def tool(name):
    parameters = {"type": "object", "properties": {"text": {"type": "string"}, "rows": {"type": "array"}}}
    return {"type": "function", "function": {"name": name, "description": prose(40), "parameters": parameters}}


@job(SERVER_JOBS, "words to tokenise", 100_000)
def _(server, size):
    return lambda: post(connect(server), "/tokenize", prompt=prose(size))


@job(SERVER_JOBS, "letters in one word", 100_000)
def _(server, size):
    return lambda: post(connect(server), "/tokenize", prompt="".join(random.choices("etaoin", k=size)))


@job(SERVER_JOBS, "turns with a tool call", 500)
def _(server, size):
    call = {"id": "1", "type": "function", "function": {"name": "write", "arguments": json.dumps({"text": prose(20)})}}
    turn = [user(prose(20)), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": prose(20)}]
    return lambda: post(connect(server), "/tokenize", messages=turn * size, tools=[tool("write")])


@job(SERVER_JOBS, "tools", 100)
def _(server, size):
    tools = [tool(f"tool{index}") for index in range(size)]
    return lambda: post(connect(server), "/tokenize", messages=[user(STORY)], tools=tools)


@job(SERVER_JOBS, "prompt tokens", 2000)
def _(server, size):
    return lambda: server.generate(tokens=token_ids(size), max_tokens=1)


@job(SERVER_JOBS, "cached prompt tokens", 1000)
def _(server, size):
    tokens = token_ids(size)
    server.generate(tokens=tokens, max_tokens=1)
    return lambda: [server.generate(tokens=tokens, max_tokens=1) for _ in range(10)]


@job(SERVER_JOBS, "streamed tokens, 64 stop strings", 400)
def _(server, size):
    fields = {"stream": True, "logprobs": 5, "stop": [prose(12) for _ in range(64)], "presence_penalty": 0.5}
    return lambda: post(connect(server), "/v1/completions", prompt=STORY, max_tokens=size, **fields, **ENDLESS)


@job(SERVER_JOBS, "tokens under a schema", 400)
def _(server, size):
    schema = json.dumps({"type": "array", "items": {"type": "string"}, "minItems": 100_000})
    fields = {"format": {"json_schema": schema}, "enable_thinking": False, "seed": 1}
    server.generate(STORY, max_tokens=1, **fields)
    return lambda: server.generate(STORY, max_tokens=size, **fields)


@job(SERVER_JOBS, "queued requests", 200)
def _(server, size):
    requests = [{"tokens": token_ids(8), "max_tokens": 4, **ENDLESS} for _ in range(size)]
    return lambda: [list(stream) for stream in [server.stream(**request) for request in requests]]


@job(SERVER_JOBS, "prompts entering the cache", 40)
def _(server, size):
    return lambda: [server.generate(tokens=token_ids(130), max_tokens=1) for _ in range(size)]


@job(SERVER_JOBS, "open HTTP connections", 400)
def _(server, size):
    connections = [connect(server) for _ in range(size)]
    return lambda: [post(connection, "/tokenize", prompt=STORY) for connection in connections]


@job(SERVER_JOBS, "open gRPC connections", 50)
def _(server, size):
    clients = [Client(server.grpc_address) for _ in range(size)]
    return lambda: [client.healthy() for client in clients]


def parse(parser, text, **reply_format):
    ids = parser.encode(text)
    return lambda: parser.parse(ids, tools=[tool("write")], **reply_format)


@job(PARSER_JOBS, "words of an XML call", 10_000)
def _(parser, size):
    values = {"text": prose(size // 2), "rows": json.dumps(prose(size // 2).split())}
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return parse(parser, f"<tool_call>\n<function=write>\n{body}</function>\n</tool_call>")


@job(PARSER_JOBS, "words of a JSON call", 10_000)
def _(parser, size):
    call = json.dumps({"name": "write", "arguments": {"text": prose(size)}})
    return parse(parser, f"<tool_call>\n{call}\n</tool_call>", syntax="json")


@job(PARSER_JOBS, "words that almost stop", 10_000)
def _(parser, size):
    return parse(parser, "la " * size, stop=["la " * (size // 20) + "end"])


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid gives


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def measure(run, pids):
    """For each process, the CPU milliseconds and the MB by which its memory rose."""
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = [(cpu_seconds(pid), peak_bytes(pid)) for pid in pids]
    run()
    return [
        figure
        for pid, (seconds, peak) in zip(pids, before, strict=True)
        for figure in ((cpu_seconds(pid) - seconds) * 1e3, (peak_bytes(pid) - peak) / 1e6)
    ]


@contextlib.contextmanager
def fresh_server():
    with Server(*FLAGS) as server:
        post(connect(server), "/v1/chat/completions", messages=[user(STORY)], max_tokens=8)
        server.generate(STORY, max_tokens=8)
        yield server, [server.process.pid, local_workers(server)[0].pid]


@contextlib.contextmanager
def fresh_parser():
    with TextTool() as parser:
        parser.load(DEMO)
        yield parser, [parser.process.pid]


def growth(usual, tenfold):
    return f"{usual:.1f} to {tenfold:.1f}" + (f" ({tenfold / usual:.1f}x)" if usual >= 0.1 else "")


def main(words):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| usual size | coordinator, CPU ms | MB | worker, CPU ms | MB |\n|---|---|---|---|---|")
    for fresh, jobs in (fresh_server, SERVER_JOBS), (fresh_parser, PARSER_JOBS):
        for name, size, prepare in jobs:
            if words and not any(word in name for word in words):
                continue
            figures = []
            for factor in 1, 10:
                random.seed(1)
                with fresh() as (subject, pids):
                    figures.append(measure(prepare(subject, size * factor), pids))
            print(f"| {size:,} {name} |", " | ".join(map(growth, *figures)), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
