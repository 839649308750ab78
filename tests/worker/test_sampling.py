"""Sampling through the server, with the vocabulary split over three ranks."""

import collections
import math

import pytest
from scipy import stats

from tests.support.server import Server

PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
OPENING = "Once upon a time, there was a"


@pytest.fixture(scope="module")
def server():
    with Server("--model", "demo", "--tp", 3) as server:
        yield server


@pytest.mark.parametrize(
    "filters",
    [{"top_k": 8, "temperature": 2}, {"top_p": 0.7}, {"min_p": 0.05}, {"top_k": 100, "top_p": 0.6}, {}],
    ids=str,
)
def test_frequencies_match_the_exact_distribution(server, filters):
    settings = {**PLAIN, "min_p": 0, **filters}
    top = server.generate(text=OPENING, max_tokens=1, logprobs=20).logprobs[0].top
    shares = {entry.token_id: math.exp(entry.logprob / settings["temperature"]) for entry in top}
    if settings["top_k"] == 8:
        shares = dict(list(shares.items())[:8])
    total = sum(shares.values()) if settings["top_k"] == 8 else 1
    kept = {}
    for token, share in shares.items():
        if sum(kept.values()) >= settings["top_p"] * total or share < settings["min_p"] * max(shares.values()):
            break
        kept[token] = share
    if not filters:
        kept[None] = 1 - sum(kept.values())

    seen = collections.Counter()
    for seed in range(16):
        for reply in server.join(server.stream(text=OPENING, max_tokens=1, n=64, seed=seed, **settings)):
            token = reply.token_ids[0]
            seen[token if token in kept or filters else None] += 1
    assert not filters or 1 < len(kept) < len(top), "the alternatives must cover what the filters leave"
    assert seen.keys() <= kept.keys()
    expected = [share / sum(kept.values()) * seen.total() for share in kept.values()]
    assert stats.chisquare([seen[token] for token in kept], expected).pvalue > 0.001


def test_penalties_follow_their_definitions(server):
    prompt = server.tokenize(OPENING)
    penalties = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "repetition_penalty": 1}
    reply = server.generate(tokens=prompt, max_tokens=120, temperature=0, logprobs=20, ignore_eos=True, **penalties)
    changed = 0
    for index, step in enumerate(reply.logprobs):
        counts = collections.Counter(reply.token_ids[:index])
        scores = {e.token_id: e.logprob - 0.4 * (counts[e.token_id] > 0) - 0.3 * counts[e.token_id] for e in step.top}
        assert scores[step.token_id] == pytest.approx(max(scores.values()), abs=1e-4)
        changed += step.token_id != step.top[0].token_id
    assert changed > 5


def test_min_tokens_holds_back_a_biased_stop_token(server):
    reply = server.generate(text=OPENING, temperature=0, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=9)
    assert list(reply.token_ids).index(7) == 9 == len(reply.token_ids) - 1


def test_rows_without_a_token_are_never_drawn(server):
    replies = server.join(
        server.stream(text=OPENING, max_tokens=100, n=32, seed=1, ignore_eos=True, **PLAIN | {"temperature": 100})
    )
    drawn = {token for reply in replies for token in reply.token_ids}
    assert len(drawn) > 2000
    assert max(drawn) < server.info().token_count < server.info().vocab_size
