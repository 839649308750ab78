"""The prefix cache's bounds, over real chats."""

import os

import pytest

from tests.engine.workload import demo_server, pool_flags, story, story_tokens
from tests.support.server import user

WEATHER = {"name": "get_weather", "parameters": '{"type": "object", "properties": {"city": {"type": "string"}}}'}


@pytest.fixture(scope="module")
def server():
    with demo_server() as server:
        yield server


class Chat:
    """Checks every prompt against the bound: 128 tokens, plus what follows its first difference from the last."""

    def __init__(self, server, system, send_reasoning=True, **fields):
        self.server, self.send_reasoning = server, send_reasoning
        self.fields = {"max_tokens": 24, "temperature": 0, "return_prompt_token_ids": True, **fields}
        self.messages = [{"role": "system", "content": system}]
        self.prompt = []

    def send(self, message):
        self.messages.append(message)
        reply = self.server.generate(messages=self.messages, **self.fields)
        prompt = list(reply.prompt_token_ids)
        assert reply.usage.cached_tokens >= len(os.path.commonprefix([prompt, self.prompt])) - 128
        self.prompt = prompt
        reasoning = reply.reasoning if self.send_reasoning else ""
        self.messages.append({"role": "assistant", "content": reply.text, "reasoning": reasoning})
        return reply


@pytest.mark.parametrize(("thinking", "send_reasoning"), [(False, False), (True, False), (True, True)])
def test_twenty_turns(server, thinking, send_reasoning):
    chat = Chat(server, story(1, 9), send_reasoning, enable_thinking=thinking, cache_salt=f"{thinking}{send_reasoning}")
    for turn in range(20):
        reply = chat.send(user(f"{story(turn, 1)} What is {turn + 30} + 47?"))
    assert reply.usage.cached_tokens > 700


@pytest.mark.parametrize("thinking", [False, True])
def test_tool_loops(server, thinking):
    chat = Chat(server, story(2, 9), enable_thinking=thinking, tools=[WEATHER], cache_salt=str(thinking))
    for turn in range(3):
        chat.send(user("What is the weather in Paris?"))
        for step in range(4):
            call = {"id": f"call{turn}{step}", "name": "get_weather", "arguments": '{"city": "Paris"}'}
            chat.messages[-1] |= {"reasoning": story(step, 2), "tool_calls": [call]}
            chat.send({"role": "tool", "content": story(step, 3), "tool_call_id": call["id"]})
    chat.send(user("Thank you."))


def test_a_new_chat_with_a_known_system_prompt_and_tools(server):
    first, second = (Chat(server, story(3, 40), tools=[WEATHER]) for _ in range(2))
    assert first.send(user(story(4, 15))).usage.cached_tokens == 0
    usage = second.send(user(story(5, 15))).usage
    assert usage.prompt_tokens - usage.cached_tokens <= len(server.tokenize(story(5, 15))) + 128
    stranger = Chat(server, story(3, 40), tools=[WEATHER], cache_salt="another tenant")
    assert stranger.send(user(story(5, 15))).usage.cached_tokens == 0


def test_editing_or_regenerating_the_last_turn(server):
    chat = Chat(server, "Be brief.")
    for turn in range(6):
        chat.send(user(story(turn, 8)))
    for text, allowance in (story(5, 8), 0), (story(9, 8), 24 + len(server.tokenize(story(9, 8)))):
        usage = server.generate(messages=[*chat.messages[:-2], user(text)], max_tokens=1).usage
        assert usage.prompt_tokens - usage.cached_tokens <= allowance + 128


@pytest.mark.parametrize("shared", [50, 64, 100, 129, 500, 1023, 1100, 3000])
def test_hits_follow_a_shared_prefix_once_its_fork_is_seen(server, shared):
    prefix = story_tokens(server, shared, shared)
    replies = [server.generate(tokens=prefix + [100 + index] * 100, max_tokens=1) for index in range(3)]
    assert replies[-1].usage.cached_tokens == shared // 64 * 64


def test_many_chats_on_a_small_pool():
    """Their KV and newest states take about 110 pages at the end; with all their states they would take 300."""
    with demo_server(*pool_flags(1, 150)) as server:
        chats = [Chat(server, story(seed, 1), max_tokens=4, cache_salt=str(seed)) for seed in range(8)]
        for turn in range(6):
            for chat in chats:
                chat.send(user(story(turn, 5)))
