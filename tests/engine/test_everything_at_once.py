"""Random requests that combine every feature keep their bits under drafts, preemption, cancels and a lost worker."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.workload import ALONE, SAMPLINGS, bits, demo_server, one_by_one, pool_flags, story
from tests.front.demo import GRPC_TOOLS, SUM, WEATHER
from tests.support.cluster import local_workers, metrics, wait_for

CONTEXT = ("--max-model-len", 330)
SCHEMA = {"type": "object", "properties": {"names": {"type": "array", "items": {"type": "string"}, "minItems": 3}}}
EXTREMES = [
    {"temperature": 100, "top_k": 0, "top_p": 1},
    {"temperature": 1e-5, "top_k": 65, "repetition_penalty": 0.01},
    {"temperature": 2, "top_k": 0, "top_p": 1e-30, "frequency_penalty": -2},
    {"temperature": 1, "top_k": 64, "min_p": 1, "repetition_penalty": 100},
]
KINDS = [
    {"ignore_eos": True},
    {"min_tokens": 30, "stop": [".", "the"]},
    {"format": {"json_schema": json.dumps(SCHEMA | {"required": ["names"]})}},
    {"format": {"regex": "([A-Z][a-z]+( [a-z]+){3,9}\\. ){4}"}, "enable_thinking": True, "thinking_budget": 9},
    {"ask": SUM, "enable_thinking": True, "format": {"choice": {"values": ["85", "75", ""]}}},
    {"ask": WEATHER, "tools": GRPC_TOOLS[:1], "tool_choice": "required"},
    {"ask": WEATHER, "tools": GRPC_TOOLS[:1], "parallel_tool_calls": False},
]


def random_request(choose):
    fields = {
        "ask": story(choose.randrange(2), choose.randint(1, 16)),
        "seed": choose.getrandbits(64),
        "n": choose.choice([1, 1, 2, 5]),
        "max_tokens": choose.choice([30, 70, 1000]),  # the last runs into the end of the context
        "priority": choose.randrange(3),
        "logprobs": 2,
    }
    if choose.random() < 0.25:
        fields["prompt_logprobs"] = 1
    return fields | choose.choice(SAMPLINGS + EXTREMES) | choose.choice(KINDS)


def outcome(replies):
    calls = [[(call.name, call.arguments) for call in reply.tool_calls] for reply in replies]
    return bits(replies), [(reply.text, reply.reasoning) for reply in replies], calls


@pytest.mark.full
@pytest.mark.parametrize(("seed", "drafts"), [(0, 5), (1, 2)])
def test_equal_to_alone(seed, drafts):
    choose = random.Random(seed)
    requests = [random_request(choose) for _ in range(28)]
    with demo_server(*ALONE, *CONTEXT) as server:
        expected = one_by_one(server, requests)
    tokens = sum(len(reply.token_ids) for replies in expected for reply in replies)

    with demo_server("--speculate", drafts, *CONTEXT, *pool_flags(1, 45, host_pages=20)) as server:
        streams = [server.stream(**fields) for fields in requests]
        with ThreadPoolExecutor(len(streams)) as threads:
            actual = threads.map(server.join, streams)
            wait_for(lambda: metrics(server)["mekong_generated_tokens_total"] > tokens / 8)
            # Together these are too large for the pool, so some request must give way.
            urgent = {"tokens": [1, 2, 3], "priority": -1, "ignore_eos": True, "n": 8}
            doomed = [server.stream(**fields) for fields in [urgent, urgent, *requests[:8]]]
            wait_for(lambda: metrics(server)["mekong_preemptions_total"] > 0)
            for stream in doomed:
                stream.cancel()
            local_workers(server)[0].kill()
        for fields, got, wanted in zip(requests, actual, expected, strict=True):
            assert outcome(got) == outcome(wanted), fields
        wait_for(lambda: metrics(server)["mekong_recoveries_total"] == 1)
