"""A constrained reply is the same whatever else the server does."""

import json

import jsonschema

from tests.support.cluster import Stream, bits, local_workers, wait_for
from tests.support.server import Server

SCHEMA = {
    "type": "array",
    "items": {"properties": {"story": {"type": "string", "maxLength": 60}}, "required": ["story"]},
    "minItems": 30,
    "maxItems": 30,
}


def request(seed):
    return {"ask": "Tell me a story.", "format": {"json_schema": json.dumps(SCHEMA)}, "seed": seed, "logprobs": 0}


def test_with_drafts_in_a_batch_and_through_a_workers_death():
    with Server("--model", "demo", "--tp", 2, "--speculate", 0) as server:
        alone = [server.generate(**request(seed)) for seed in range(3)]
    for reply in alone:
        jsonschema.validate(json.loads(reply.text), SCHEMA)

    with Server("--model", "demo", "--tp", 2, "--speculate", 3) as server:
        streams = [Stream(server, **request(seed)) for seed in range(3)]
        wait_for(lambda: all(stream.tokens() > 20 for stream in streams))
        assert any(stream.is_open() for stream in streams)
        local_workers(server)[0].kill()
        replies = [stream.reply() for stream in streams]
    assert [bits(reply) for reply in replies] == [bits(reply) for reply in alone]
    assert sum(reply.usage.accepted_draft_tokens for reply in replies) > 0
