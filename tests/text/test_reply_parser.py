"""Reasoning, content, stop strings and tool calls, however the tokens are split into steps."""

import json
import random

import pytest

from tests.support.text_tool import Reply

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "list": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"code": {"enum": ["007", "1"]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


def xml(name="f", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse(tool, text, **reply_format):
    """Also checks that splits of the tokens give the same."""
    ids = tool.encode(text) if isinstance(text, str) else text
    whole = tool.parse(ids, **reply_format)
    for size in 1, 2, 3, 6:
        steps = [ids[i : i + size] for i in range(0, len(ids), size)] + [[]]
        assert Reply.join(tool.ask("parse", steps=steps, **reply_format)["deltas"]) == whole
    return whole


def test_text_is_valid_utf8_and_loses_nothing(tool):
    text = "Hà Nội 中文 👨‍👩‍👧 <think>\n"
    assert parse(tool, text + "<|im_end|>") == Reply(content=text)
    draw = random.Random(0)
    for _ in range(50):
        ids = [draw.randrange(256) for _ in range(40)]
        assert parse(tool, ids).content == tool.ask("decode", ids=ids)["text"]


def test_stop_strings_against_find(tool):
    draw = random.Random(0)
    for _ in range(150):
        text, *stop = ("".join(draw.choices("ab中", k=length)) for length in (30, 4, draw.randint(2, 5)))
        ends = [(text.find(s) + len(s), text.find(s)) for s in stop if s in text]
        assert parse(tool, text, stop=stop).content == (text[: min(ends)[1]] if ends else text)


def test_only_what_may_become_a_stop_string_is_held_back(tool):
    deltas = tool.ask("parse", steps=[tool.encode(text) for text in ("one EN", "d", "!")], stop=["END"])["deltas"]
    assert [delta["content"] for delta in deltas] == ["one ", "ENd", "!"]


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        ("open", "Hm.\n\nSo.\n</think>\n\n Yes.\n", Reply("Hm.\n\nSo.", " Yes.\n")),
        ("open", "Cut short", Reply("Cut short")),
        ("open", "</think>a</think>", Reply("", "a</think>")),
        ("optional", "<think>\nHm.\n</think>\n\nYes", Reply("Hm.", "Yes")),
        ("optional", "Say <think>", Reply("", "Say <think>")),
    ],
)
def test_reasoning(tool, reasoning, text, expected):
    assert parse(tool, text, reasoning=reasoning) == expected


def test_a_tag_spelled_in_pieces_is_text(tool):
    ids = [id for piece in ("a</", "think>b", "</think>", "<tool", "_call>") for id in tool.encode(piece)]
    assert parse(tool, ids, reasoning="open", tools=TOOLS) == Reply("a</think>b", "<tool_call>")


def test_stop_strings_spare_the_reasoning_and_the_calls(tool):
    reply = parse(tool, "a.b</think>" + xml(text="c.d") + "e.f", reasoning="open", tools=TOOLS, stop=["."])
    assert reply == Reply("a.b", "e", [["f", '{"text": "c.d"}']])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "42", "42"),
        ("text", "null", "null"),
        ("text", "", ""),
        ("text", '\n  "中"\\\t\n', '\n  "中"\\\t\n'),
        (
            "text",
            "a\n</parameter>\nb</function>c</tool_call><think>",
            "a\n</parameter>\nb</function>c</tool_call><think>",
        ),
        ("count", " -42 ", -42),
        ("count", "12345678901234567890123", 12345678901234567890123),
        ("count", "many", "many"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("list", '[1, {"a": "]"}]', [1, {"a": "]"}]),
        ("list", "['a']", "['a']"),
        ("maybe", "None", None),
        ("maybe", "nullable", "nullable"),
        ("maybe", "5", "5"),
        ("code", "1", "1"),
        ("undeclared", "1.5", 1.5),
        ("undeclared", "1.5 kg", "1.5 kg"),
    ],
)
def test_xml_values_take_the_schemas_type(tool, key, written, value):
    [(_, arguments)] = parse(tool, xml(**{key: written}, last=0), tools=TOOLS).parsed_calls()
    assert json.dumps(arguments) == json.dumps({key: value, "last": 0})


ONE = [("f", {"count": 1})]


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"Hm.\n</think>\n\nSure.\n\n{xml(count=1)}\n{xml('g')}\n", "Hm.", "Sure.", [*ONE, ("g", {})]),
        (f"Hm.</think>{xml(count=1)}", "Hm.", "", ONE),
        (f"Hm.\n{xml(count=1)}", "Hm.", "", ONE),
        (f"Hm.\n{xml(count=1)}\n</think>\n\nDone", "Hm.", "Done", ONE),
        (
            "Use <tool_call> tags.</think>a <tool_call></tool_call>",
            "Use <tool_call> tags.",
            "a <tool_call></tool_call>",
            [],
        ),
        ("Use <tool_call></think>a", "Use <tool_call>", "a", []),
        (f"Like {xml('example')}</think>", f"Like {xml('example')}", "", []),
        ("</think>" + xml(count=1).replace("</parameter>\n", ""), "", "", ONE),
        ("</think>" + xml(count=1).replace("</function>\n", ""), "", "", ONE),
        ("</think>" + xml(count=1).replace("</tool_call>", "") * 2, "", "", ONE * 2),
        ("</think>" + xml(count=1).replace("\n", ""), "", "", ONE),
    ],
)
def test_xml_calls(tool, text, reasoning, content, calls):
    reply = parse(tool, text, reasoning="open", tools=TOOLS)
    assert (reply.reasoning, reply.content, reply.parsed_calls()) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "f", "arguments": {"a": [1, {"b": "}\\"</tool_call>"}]}}', {"a": [1, {"b": '}"</tool_call>'}]}),
        ('{"arguments":{"name":"g"},"id":[1,2],"name":"f"}', {"name": "g"}),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "f", "arguments": {"a": "two\nlines"}', {"a": "two\nlines"}),
        ('{"name": "f"}', {}),
    ],
)
def test_json_calls(tool, body, arguments):
    reply = parse(tool, "Sure." + f"\n<tool_call>\n{body}\n</tool_call>" * 2, tools=TOOLS, syntax="json")
    assert (reply.content, reply.parsed_calls()) == ("Sure.", [("f", arguments)] * 2)


@pytest.mark.parametrize(
    ("syntax", "start"),
    [("xml", "<function=f>\n<parameter=maybe>\n"), ("json", '{"name": "f", "arguments": {"maybe": "')],
)
def test_arguments_stream_and_a_call_cut_short_stays_open(tool, syntax, start):
    steps = [tool.encode(text) for text in ("<tool_call>\n" + start + "Dear", " friend", "")]
    deltas = tool.ask("parse", steps=steps, tools=TOOLS, syntax=syntax)["deltas"]
    assert [delta["calls"] for delta in deltas] == [[[0, "f", '{"maybe": "Dear']], [[0, "", " friend"]], []]


def test_without_tools_a_call_is_content(tool):
    assert parse(tool, xml(count=1)) == Reply(content=xml(count=1))
