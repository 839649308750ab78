"""mekong.v1.Inference on the demo model."""

import json
import math

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.front.demo import GRPC_TOOLS, SUM, WEATHER, open_requests
from tests.support.cluster import STORY, metrics, wait_for
from tests.support.server import ROOT, user

NAN, INFINITY = math.nan, math.inf


def test_health_answers_a_standard_client(server):
    health = health_pb2_grpc.HealthStub(server.channel)
    for service in "", "mekong.v1.Inference", "live":
        assert health.Check(health_pb2.HealthCheckRequest(service=service)).status == 1


def test_the_last_message_has_the_reason_and_the_usage(server):
    *body, last = server.stream(SUM, temperature=0)
    reply = server.join([*body, last])[0]
    assert reply.text == "47 + 38 = 85."
    assert not any(message.finish_reason or message.HasField("usage") for message in body)
    assert last.finish_reason == "stop"
    assert last.usage.completion_tokens == len(reply.token_ids)
    assert reply.token_ids[-1] in server.info().eos_token_ids


def test_the_three_kinds_of_prompt_agree(server):
    options = {"seed": 1, "max_tokens": 20, "logprobs": 2}
    chat = server.generate(STORY, return_prompt_token_ids=True, **options)
    ids = server.stub.Tokenize(server.pb.TokenizeRequest(chat={"messages": [user(STORY)]})).token_ids
    text = server.stub.Detokenize(server.pb.DetokenizeRequest(token_ids=ids)).text
    assert chat.prompt_token_ids == ids
    assert chat.usage.prompt_tokens == len(ids)
    assert text.startswith(f"<|im_start|>user\n{STORY}<|im_end|>")
    assert server.generate(tokens=ids, **options).logprobs == chat.logprobs
    assert server.generate(text=text, **options).logprobs == chat.logprobs


def test_unset_takes_the_checkpoints_default_and_zero_does_not(server):
    config = json.loads((ROOT / "demo/model/generation_config.json").read_text())
    defaults = {name: config[name] for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    assert {name: getattr(server.info().default_sampling, name) for name in defaults} == pytest.approx(defaults)

    def tokens(**sampling):
        return server.generate(STORY, seed=3, max_tokens=60, **sampling).token_ids

    assert tokens() == tokens(**defaults)
    assert tokens() != tokens(temperature=0)
    assert tokens(temperature=3) != tokens(temperature=3, top_k=0)


def test_requests_without_a_seed_differ(server):
    assert len({server.generate(STORY, temperature=1.5, max_tokens=30).text for _ in range(3)}) == 3


def test_choices_differ_and_share_one_usage(server):
    messages = list(server.stream(STORY, n=3, seed=5, max_tokens=30, temperature=1))
    replies = server.join(messages)
    assert [reply.finish_reason for reply in replies] == ["length"] * 3
    assert len({reply.text for reply in replies}) == 3
    assert [message.HasField("usage") for message in messages].count(True) == 1
    assert messages[-1].usage.completion_tokens == 90
    assert replies[0].text == server.generate(STORY, seed=5, max_tokens=30, temperature=1).text


def test_a_stop_string_cuts_the_text_and_the_tokens(server):
    options = {"seed": 2, "max_tokens": 60, "logprobs": 0}
    whole = server.generate(STORY, **options)
    stop = whole.text[61:70]
    start = whole.text.index(stop)
    cut = server.generate(STORY, stop=["never said", stop], **options)
    count = len(cut.token_ids)
    assert (cut.text, cut.finish_reason) == (whole.text[:start], "stop")
    assert cut.logprobs == whole.logprobs[:count]
    assert cut.usage.completion_tokens == count
    detokenize = server.pb.DetokenizeRequest
    assert stop in server.stub.Detokenize(detokenize(token_ids=cut.token_ids)).text
    assert stop not in server.stub.Detokenize(detokenize(token_ids=cut.token_ids[:-1])).text
    assert server.generate(STORY, stop=[stop], include_stop_string=True, **options).text == cut.text + stop


def test_stop_ids_min_tokens_and_ignore_eos(server):
    (period,) = server.tokenize(".")
    assert server.generate(SUM, temperature=0, stop_token_ids=[period]).text == "47 + 38 = 85"
    assert len(server.generate(SUM, temperature=0, min_tokens=30, stop=[" "]).token_ids) in range(30, 40)
    endless = {"temperature": 0, "ignore_eos": True, "max_tokens": 30}
    assert len(server.generate(SUM, **endless).token_ids) == 30
    assert "<|im_end|>" not in server.generate(SUM, **endless).text
    assert "<|im_end|>" in server.generate(SUM, keep_special_tokens=True, **endless).text


def test_a_long_prompts_logprobs_come_in_pieces(server):
    prompt = [7 * i % 4000 for i in range(2500)]
    messages = list(server.stream(tokens=prompt, max_tokens=0, prompt_logprobs=1))
    (reply,) = server.join(messages)
    assert [len(message.prompt_logprobs) for message in messages] == [1024, 1024, 451, 0]
    assert [entry.token_id for entry in reply.prompt_logprobs] == prompt[1:]
    assert all(entry.logprob <= entry.top[0].logprob for entry in reply.prompt_logprobs)
    assert (list(reply.token_ids), reply.finish_reason, reply.usage.prompt_tokens) == ([], "length", 2500)


def test_a_reply_ends_where_the_context_does(server):
    length = server.info().max_model_len
    reply = server.generate(tokens=[9] * (length - 3), max_tokens=2**31 - 1, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (3, "length")


def test_the_largest_min_tokens_holds(server):
    (end,) = server.tokenize("<|im_end|>")
    prompt = [9] * (server.info().max_model_len - 3)
    reply = server.generate(tokens=prompt, max_tokens=2**31 - 1, min_tokens=2**31 - 1, logit_bias={end: 100})
    assert (len(reply.token_ids), reply.finish_reason) == (3, "length")


def test_a_salt_keeps_caches_apart(server):
    def cached(salt):
        return server.generate(tokens=range(300, 600), max_tokens=1, cache_salt=salt).usage.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 256, 0]


def test_reasoning_and_a_tool_loop(server):
    options = {"tools": GRPC_TOOLS, "enable_thinking": True, "temperature": 0}
    reply = server.generate(WEATHER, **options)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("I will call get_weather.", "", "tool_calls")
    assert [json.loads(call.arguments) for call in reply.tool_calls] == [{"city": "Hanoi"}, {"city": "Lima"}]
    assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": sky}
        for call, sky in zip(reply.tool_calls, ["sunny, 31 C", "foggy, 17 C"], strict=True)
    ]
    assistant = {"role": "assistant", "reasoning": reply.reasoning, "tool_calls": reply.tool_calls}
    answer = server.generate(messages=[user(WEATHER), assistant, *results], **options)
    assert answer.text == "In Hanoi it is sunny, 31 C. In Lima it is foggy, 17 C."


BAD_VALUES = {
    "temperature": [-1, NAN, INFINITY],
    "top_k": [-1],
    "top_p": [0, 1.5, NAN],
    "min_p": [-0.1, 2, NAN],
    "presence_penalty": [3, NAN],
    "frequency_penalty": [-3, NAN],
    "repetition_penalty": [0, -1, NAN, INFINITY],
    "max_tokens": [-1],
    "min_tokens": [-1, 10**6],
    "n": [0, 129],
    "logprobs": [-1, 21],
    "prompt_logprobs": [21],
    "logit_bias": [{1: NAN}, {1: 101}, {-1: 1}, {4096: 1}, dict.fromkeys(range(1025), 1)],
    "stop": [["x"] * 65, ["x" * 20000]],
    "stop_token_ids": [[4096], [-1], [1] * 129],
    "cache_salt": ["s" * 1025],
    "tool_choice": ["sometimes", "required"],
    "reasoning_effort": ["extreme"],
    "thinking_budget": [-1],
    "template_kwargs": ["{", "[]", "[" * 10000],
}
BAD_REQUESTS = [
    *((field, {"ask": SUM, field: value}) for field, values in BAD_VALUES.items() for value in values),
    ("prompt", {}),
    ("prompt", {"text": ""}),
    ("prompt", {"tokens": []}),
    ("prompt", {"tokens": [1] * 4096}),
    ("prompt.tokens", {"tokens": [1, 4096]}),
    ("prompt.tokens", {"tokens": [-1]}),
    ("messages", {"messages": []}),
    ("messages", {"messages": [{"role": "narrator", "content": "Hi."}]}),
    ("tools", {"ask": SUM, "tools": [{"name": "f", "parameters": "{"}]}),
    ("tool_choice", {"ask": SUM, "tools": GRPC_TOOLS, "required_tool": "other"}),
    ("min_tokens", {"ask": SUM, "format": {"choice": {"values": [""]}}, "min_tokens": 1}),
    ("min_tokens", {"ask": SUM, "tools": GRPC_TOOLS, "parallel_tool_calls": False, "min_tokens": 100}),
    ("ignore_eos", {"ask": SUM, "format": {"json_object": True}, "ignore_eos": True}),
]


@pytest.mark.parametrize(("field", "fields"), BAD_REQUESTS, ids=[field for field, _ in BAD_REQUESTS])
def test_a_bad_request_is_refused_with_the_fields_name(server, field, fields):
    with pytest.raises(grpc.RpcError) as refusal:
        server.generate(**fields)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details().startswith(field)


def test_detokenize_refuses_an_id_out_of_range(server):
    with pytest.raises(grpc.RpcError, match="token_ids: token id 99999"):
        server.stub.Detokenize(server.pb.DetokenizeRequest(token_ids=[1, 99999]))


def test_a_deadline_ends_the_request(server):
    def late():
        return sum(count for series, count in metrics(server).items() if "DEADLINE_EXCEEDED" in series.upper())

    before = late()
    with pytest.raises(grpc.RpcError) as error:
        list(server.stream(STORY, n=64, ignore_eos=True, timeout=0.3))
    assert error.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_for(lambda: open_requests(server) == 0 and late() == before + 1, timeout=5)
