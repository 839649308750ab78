"""Many streams, cancels, failures, and `mekong bench`."""

import json
import math
import random
import re
import shutil
import struct
import subprocess

import grpc
import psutil
import pytest

from tests.engine.workload import (
    assert_same_bits,
    demo_server,
    one_by_one,
    pool_flags,
    request,
    run,
    story_tokens,
    together,
)
from tests.support.checkpoints import DEMO
from tests.support.cluster import metrics, wait_for
from tests.support.server import MEKONG, Server

GAUGES = ["vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"]


@pytest.fixture(scope="module")
def server():
    with demo_server(*pool_flags(1, 500)) as server:
        yield server


def bench(server, *flags):
    command = [MEKONG, "bench", "--server", server.grpc_address, *flags]
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)


def bench_report(server, *flags):
    result = bench(server, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def await_idle(server):
    wait_for(lambda: not any(map(metrics(server).__getitem__, GAUGES)))


def cancel_at_random(server, count, length, seed):
    """In the queue, in prefill and in decode."""
    chance = random.Random(seed)
    streams = []
    for _ in range(count):
        tokens = chance.choices(range(4000), k=chance.randint(1, length))
        streams.append(server.stream(tokens=tokens, max_tokens=length, ignore_eos=True, n=chance.choice([1, 1, 2])))
        if chance.random() < 0.1:
            next(chance.choice(streams), None)
        if len(streams) > 12:
            streams.pop(chance.randrange(len(streams))).cancel()
    for stream in streams:
        stream.cancel()
    await_idle(server)


def test_a_thousand_open_streams_are_all_served(server):
    sizes = ("--input-tokens", 4, "--output-tokens", 4)
    report = bench_report(server, "--requests", 1000, "--concurrency", 1000, *sizes)
    assert (report["completed_requests"], report["output_tokens"]) == (1000, 4000)
    await_idle(server)


def test_cancels_in_every_phase_free_everything():
    with demo_server("--max-num-seqs", 8, "--max-prefill-tokens", 64) as server:
        probes = [request(story_tokens(server, 0, length), length) for length in range(1, 5)]
        expected = one_by_one(server, probes)
        cancel_at_random(server, 100, length=150, seed=0)
        assert_same_bits(together(server, probes), expected)


@pytest.mark.full
def test_memory_is_flat_over_ten_thousand_requests():
    def resident_bytes(server):
        coordinator = psutil.Process(server.process.pid)
        return sum(process.memory_info().rss for process in [coordinator, *coordinator.children()])

    with demo_server("--max-num-seqs", 8, *pool_flags(1, 64)) as server:
        cancel_at_random(server, 2000, length=4, seed=0)
        before = resident_bytes(server)
        cancel_at_random(server, 10000, length=4, seed=1)
        assert resident_bytes(server) - before < 4 << 20


def test_a_prompt_that_can_never_fit_the_pool_is_refused():
    with demo_server(*pool_flags(1, 12)) as server:
        with pytest.raises(grpc.RpcError) as refusal:
            server.generate(tokens=[5] * 500, max_tokens=1)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "500" in refusal.value.details()
        assert server.generate(tokens=[5] * 400, ignore_eos=True).finish_reason == "length"


def test_a_long_prompt_stays_finite(server):
    reply = server.generate(tokens=story_tokens(server, 0, 4090), max_tokens=4, prompt_logprobs=0, logprobs=0)
    assert len(reply.prompt_logprobs) == 4089
    assert all(math.isfinite(entry.logprob) for entry in [*reply.prompt_logprobs, *reply.logprobs])


def copy_demo_with_nan_embedding(folder, token):
    """The output head gets the clean rows as a tensor of its own."""
    shutil.copytree(DEMO, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    file = (folder / "model.safetensors").read_bytes()
    (size,) = struct.unpack_from("<Q", file)
    header, data = json.loads(file[8 : 8 + size]), bytearray(file[8 + size :])
    embedding = next(entry for name, entry in header.items() if name.endswith("embed_tokens.weight"))
    begin, end = embedding["data_offsets"]
    header["lm_head.weight"] = embedding | {"data_offsets": [len(data), len(data) + end - begin]}
    data += data[begin:end]
    struct.pack_into("<H", data, begin + token * 2 * config["hidden_size"], 0x7FC0)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_a_request_that_turns_nan_fails_alone_and_is_never_cached(tmp_path):
    poison = 4000
    copy_demo_with_nan_embedding(tmp_path / "model", poison)
    with Server("--model", tmp_path / "model", "--threads", 1, "--speculate", 2) as server:
        text = story_tokens(server, 0, 200)
        healthy = [request(text[:length], length) | {"cache_salt": "healthy"} for length in (1, 3, 70, 200)]
        expected = one_by_one(server, healthy)
        in_prompt = request([*text[:150], poison, *text[150:]], 0)
        in_reply = request(text, 0) | {"logit_bias": {poison: 100}}
        streams = [server.stream(**fields) for fields in [in_prompt, in_reply] * 3]
        assert_same_bits(together(server, healthy), expected)
        for stream in streams:
            with pytest.raises(grpc.RpcError) as failure:
                server.join(stream)
            assert failure.value.code() == grpc.StatusCode.INTERNAL
            assert "finite" in failure.value.details()
        after = run(server, healthy[-1] | {"cache_salt": ""})
        assert after[0].usage.cached_tokens == 0
        assert_same_bits([after, *together(server, healthy)], [expected[-1], *expected])


@pytest.mark.parametrize(
    ("load", "requests", "prompt_tokens", "cached_tokens"),
    [
        ("random", 4, 4 * 100, 0),
        ("shared-prefix", 4, 4 * 356, 2 * 256),  # the second request shows the fork
        ("multi-turn", 8, 4 * (356 + 464), 2 * 256 + 4 * 320),
    ],
)
def test_bench_counts_what_it_sent(server, load, requests, prompt_tokens, cached_tokens):
    sizes = ("--input-tokens", 100, "--output-tokens", 8, "--prefix-tokens", 256, "--turns", 2)
    report = bench_report(server, "--load", load, "--requests", 4, *sizes)
    assert (report["completed_requests"], report["output_tokens"]) == (requests, 8 * requests)
    assert (report["prompt_tokens"], report["cached_tokens"]) == (prompt_tokens, cached_tokens)
    first, whole = report["time_to_first_token_ms"], report["request_ms"]
    assert 0 < first["p50"] <= first["p99"] <= first["max"] <= whole["max"] <= 1000 * report["seconds"]


def test_bench_keeps_to_a_rate_and_prints_a_table(server):
    result = bench(server, "--prompt", "Tell me a story.", "--rate", 20, "--requests", 20, "--output-tokens", 8)
    assert float(re.search(r"requests +20 in (\S+) s", result.stdout)[1]) > 0.5
    assert re.search(r"^time to first token( +[\d.]+){5}$", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--input-tokens", 5000), "at most 4096"), (("--rate", 0), "--rate"), (("--temperature", -1), "temperature")],
)
def test_bench_says_what_is_wrong(server, flags, message):
    result = bench(server, *flags)
    assert result.returncode != 0
    assert message in result.stderr
