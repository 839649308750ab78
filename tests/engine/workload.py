"""Requests on the demo model whose bits are compared between servers, and ways to run them."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.support.server import Server

# No cache, no speculation, one sequence at a time: what every other server is compared with.
ALONE = ("--no-prefix-cache", "--speculate", 0, "--max-num-seqs", 1)

SENTENCES = [
    "Once upon a time, a little fox lived near a big river.",
    "The sun was warm, and the birds sang in the trees.",
    "Mia and her dog found a red ball under the old bridge.",
    "He was sad because he could not fly like his friends.",
    "They walked home together and told their mother about the day.",
    "A wise owl looked down and asked what was wrong.",
    "It began to rain, so everyone hid in a small cave.",
]

SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    {"temperature": 1, "top_k": 0, "top_p": 0.9, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0.05, "logit_bias": {13: 2.0}},
]


def story(seed, sentences):
    return " ".join(random.Random(seed).choices(SENTENCES, k=sentences))


def story_tokens(server, seed, length):
    """Text that the model knows, so that drafts are accepted."""
    tokens = server.tokenize(story(seed, length // 8 + 1))
    assert len(tokens) >= length
    return tokens[:length]


def request(tokens, variant, max_tokens=24):
    sampling = SAMPLINGS[variant % len(SAMPLINGS)]
    return {"tokens": tokens, "max_tokens": max_tokens, "seed": variant, "logprobs": 3, "ignore_eos": True, **sampling}


def bits(replies):
    """All that must not vary. A float32 converts to a Python float exactly."""

    def logprobs(entries):
        return [(e.token_id, e.logprob.hex(), [(t.token_id, t.logprob.hex()) for t in e.top]) for e in entries]

    return [(list(r.token_ids), logprobs(r.logprobs), logprobs(r.prompt_logprobs), r.finish_reason) for r in replies]


def run(server, fields):
    """One reply for each choice."""
    return server.join(server.stream(**fields))


def one_by_one(server, requests):
    return [run(server, fields) for fields in requests]


def together(server, requests):
    streams = [server.stream(**fields) for fields in requests]
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(server.join, streams))


def assert_same_bits(actual, expected):
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert bits(got) == bits(wanted), f"request {index}"


def total(results, field):
    return sum(getattr(reply.usage, field) for replies in results for reply in replies)


def demo_server(*flags, tp=1):
    return Server("--model", "demo", "--tp", tp, "--threads", 1, *flags)


def pool_flags(tp, pages, host_pages=0):
    """A pool of this many of the demo's pages, of which a state takes 5."""
    page_gib = (256 if tp == 1 else 128) / 2**20
    return "--cache-gib", pages * page_gib, "--host-cache-gib", host_pages * page_gib
