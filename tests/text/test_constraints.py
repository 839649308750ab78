"""Grammars and masks, against jsonschema and re, with a model that writes whatever it is allowed to."""

import datetime
import decimal
import enum
import itertools
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import psutil
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.support import vocabulary
from tests.support.text_tool import Refused


class Colour(enum.Enum):
    RED = "red"
    SPOTTED = 'spotted "green"\n'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: list[str] = Field(default=[], max_length=3)


class Tree(BaseModel):
    label: Annotated[str, Field(max_length=6)] | None = None
    children: list["Tree"] = Field(default=[], max_length=2)


class Person(BaseModel):
    name: str = Field(min_length=1)
    handle: str = Field(pattern=r"^[a-z][a-z0-9_]*$", min_length=3, max_length=12)
    motto: str = Field(min_length=5, max_length=40)
    height: float = Field(gt=0.5, le=2.72)
    debt: int = Field(lt=-3)
    eggs: int = Field(ge=0, multiple_of=12)
    colour: Colour = Colour.RED
    pet: Cat | Dog = Field(discriminator="kind")
    home: tuple[float, float, bool]
    scores: dict[str, int] = Field(max_length=2)
    nickname: str | None
    tree: Tree


class Record(BaseModel):
    id: uuid.UUID
    day: datetime.date
    at: datetime.datetime
    took: datetime.timedelta
    price: decimal.Decimal
    site: pydantic.HttpUrl
    tags: dict[Annotated[str, Field(pattern="^x-[a-z]$")], Literal[1, 2, "three"]]
    extra: dict


SAFE = 2**53 - 1
ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
        "step": {"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 100},
        "email": {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
            r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        },
        "note": {"type": ["string", "null"], "pattern": '^é"\\\\.'},
        "flags": {
            "type": "object",
            "propertyNames": {"type": "string", "enum": ["a", "b"]},
            "additionalProperties": {"type": "boolean"},
            "required": ["a", "b"],
        },
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["count", "step", "email", "note", "flags"],
    "additionalProperties": False,
}
SCHEMAS = {
    "person": Person.model_json_schema(),
    "record": Record.model_json_schema(),
    "tree": Tree.model_json_schema(),
    "zod": ZOD,
    "optional": {"properties": {name: {"type": "boolean"} for name in "abcd"}, "required": ["c"]},
    "all_of": {
        "allOf": [{"$ref": "#/$defs/a~1b"}, {"properties": {"n": {"maximum": 12}, "m": {}}, "required": ["m"]}],
        "$defs": {"a/b": {"type": "object", "properties": {"n": {"type": "integer", "minimum": 8}}}},
    },
    "encoded_ref": {
        "properties": {"box": {"$ref": "#/definitions/Box%3Cnull%3E"}},
        "required": ["box"],
        "definitions": {"Box<null>": {"type": "null"}},
    },
    "siblings": {
        "type": "object",
        "properties": {"a": {"type": "null"}, "b": {"enum": [1, "x", None], "type": "string"}},
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
}
VALUE_SCHEMAS = {
    "anything": {},
    "draft7_tuple": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"const": {"k": [1]}}, {"type": "number", "exclusiveMaximum": -0.25}],
        "additionalItems": {"type": "null"},
        "minItems": 3,
    },
    "unanchored": {"type": "string", "pattern": r"a\d|^b+$"},
    "unanchored_bounded": {"type": "string", "pattern": r"x\d+", "minLength": 3, "maxLength": 9},
    "counted": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 300},
}


def function(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [function("tree", SCHEMAS["tree"]), function("now", None)]


def babble(tool, count, limit=1500, **request):
    """Yields the finished replies."""
    tool.ask("constrain", **request)
    closers = ['"', "}", "]", ",", "\n", "@", ".", "<|im_end|>", "</think>", "<tool_call>"]
    favourites = [id for text in [*closers, "\\", "a", "1"] for id in tool.encode(text)]
    finished = 0
    for seed in range(count):
        answer = tool.ask("babble", seed=seed, favourites=favourites, phrase=tool.encode("\n</parameter>"), limit=limit)
        if answer["ended"]:
            finished += 1
            yield tool.parse(answer["ids"], **request)
    assert finished >= count // 4


def spelled(value):
    return json.dumps(value.model_dump(mode="json"), ensure_ascii=False)


def validate(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker(["date", "uuid", "email"]))


@pytest.mark.parametrize("name", SCHEMAS | VALUE_SCHEMAS)
def test_every_reply_validates(tool, name):
    schema = (SCHEMAS | VALUE_SCHEMAS)[name]
    for reply in babble(tool, 25, schema=schema):
        validate(json.loads(reply.content), schema)


@pytest.mark.parametrize("syntax", ["xml", "json"])
@pytest.mark.parametrize("name", SCHEMAS)
def test_every_forced_call_validates(tool, name, syntax):
    request = {"tools": [function("f", SCHEMAS[name]), *TOOLS], "syntax": syntax, "tool_choice": "f"}
    for reply in babble(tool, 12, limit=6000, reasoning="open", **request):
        [(called, arguments)] = reply.parsed_calls()
        assert (called, reply.content) == ("f", "")
        validate(arguments, SCHEMAS[name])


PERSON = Person(
    name='Zoë "Z" 中\n\\',
    handle="zoe_1",
    motto="Carpe diem, 每天",
    height=1.625,
    debt=-1200,
    eggs=144,
    colour=Colour.SPOTTED,
    pet=Dog(tricks=["sit", "beg"]),
    home=(-1.5e-7, 3, True),
    scores={"go": 7},
    nickname=None,
    tree=Tree(children=[Tree(label="leaf"), Tree()]),
)
RECORD = Record(
    id=uuid.uuid4(),
    day=datetime.date(2024, 2, 29),
    at=datetime.datetime(2031, 12, 31, 23, 59, 1, tzinfo=datetime.UTC),
    took=datetime.timedelta(hours=1, minutes=30),
    price=decimal.Decimal("19.99"),
    site="https://example.org/a?b=c",
    tags={"x-a": "three"},
    extra={"deep": [[{"a": None}], 1e30]},
)


@pytest.mark.parametrize("value", [PERSON, RECORD])
def test_real_values_are_allowed(tool, value):
    tool.ask("constrain", schema=value.model_json_schema())
    assert tool.allows(spelled(value))
    assert not tool.allows(spelled(value)[:-1])


@pytest.mark.parametrize("syntax", ["xml", "json"])
def test_a_call_may_be_written_as_the_templates_write_it(tool, syntax):
    arguments = PERSON.model_dump(mode="json") | {"name": "a <b>\n</function>\n c"}
    if syntax == "json":
        call = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False)
    else:
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        call = "<function=f>\n" + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        call += "</function>"
    call = f"<tool_call>\n{call}\n</tool_call>"
    request = {"tools": [function("f", SCHEMAS["person"])], "syntax": syntax, "reasoning": "open"}
    tool.ask("constrain", tool_choice="required", **request)
    assert tool.allows(f"Hm.\n</think>\n\n{call}\n{call}")
    assert tool.parse(tool.encode(f"</think>\n\n{call}"), **request).parsed_calls() == [("f", arguments)]
    assert not tool.allows("Hm.\n</think>\n\nNo.")
    assert not tool.allows(f"{call}</think>\n\n{call}")
    tool.ask("constrain", tool_choice="required", parallel=False, **request)
    assert tool.allows(f"</think>\n\n{call}")
    assert not tool.allows(f"</think>\n\n{call}\n{call}")


NOW = "<tool_call>\n<function=now>\n</function>\n</tool_call>"


def test_tool_choice_none_and_single_calls(tool):
    tool.ask("constrain", tools=TOOLS, tool_choice="none")
    assert tool.allows("It is late.")
    assert not tool.allows(NOW)
    tool.ask("constrain", tools=TOOLS, parallel=False)
    assert tool.allows("Wait.\n\n" + NOW)
    assert not tool.allows(f"{NOW}\n{NOW}")


def test_strict_tools_and_schemas_leave_the_choice_to_the_model(tool):
    tool.ask("constrain", tools=[function("now", None, strict=True), function("lax", {"not": {}})])
    assert tool.allows("It is <late>.")
    assert tool.allows("Wait.\n\n" + NOW)
    with_argument = NOW.replace("</function>", "<parameter=x>\n1\n</parameter>\n</function>")
    assert not tool.allows(with_argument)
    assert tool.allows(with_argument.replace("now", "lax"))
    tool.ask("constrain", tools=TOOLS, json_object=True)
    assert tool.allows(NOW)
    assert tool.allows('{"a": [1, "b"]}')
    assert not tool.allows("[1]")


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{3}-\d{4}",
        r"^(yes|no|)$",
        r"\n\n [^\n]{2,5}",
        r"(?:[α-ω]+ ){1,3}😀\.",
        r"(?P<x>[\w.-]{1,200})@(a|b+?)*\x41\u00e9",
        r"[^\S\n]\W\D{2}{",
    ],
)
def test_regex(tool, pattern):
    for reply in babble(tool, 20, regex=pattern, reasoning="open"):
        assert re.fullmatch(pattern.replace(r"[^\S\n]", r"(?u:[^\S\n])"), reply.content, re.ASCII)


def random_regex(draw, depth=0):
    def piece():
        group = depth < 2 and draw.random() < 0.4
        atom = f"({random_regex(draw, depth + 1)})" if group else draw.choice(["a", "b", "[ab]"])
        return atom + draw.choice(["", "", "", "?", "*", "+", "{2}", "{0,2}", "{2,}"])

    return "|".join("".join(piece() for _ in range(draw.randint(1, 3))) for _ in range(draw.randint(1, 2)))


def test_random_regexes_take_what_python_takes(tool):
    draw = random.Random(0)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("ab", repeat=length)]
    for pattern in (random_regex(draw) for _ in range(60)):
        tool.ask("constrain", regex=pattern)
        assert [text for text in texts if tool.allows(text)] == [text for text in texts if re.fullmatch(pattern, text)]


def test_choice(tool):
    options = ["yes", "yes, but", 'a "b"\\\n', "是", "<think>"]
    assert {reply.content for reply in babble(tool, 60, choice=options)} == set(options)


def test_reasoning_is_free_until_its_budget_is_spent(tool):
    thought = "Let me think"
    tool.ask("constrain", reasoning="open", choice=["yes"], budget=len(tool.encode(thought)))
    assert tool.allows(thought + "</think>\n\nyes")
    assert tool.allows("</think>\n\nyes")
    assert not tool.allows(thought + " more</think>\n\nyes")
    assert not tool.allows("yes")
    tool.ask("constrain", reasoning="open", budget=0)
    assert tool.allows("</think>anything")
    assert not tool.allows("a</think>anything")
    tool.ask("constrain", reasoning="optional", choice=["yes"])
    assert tool.allows("yes")
    assert tool.allows("<think>no</think>\n\nyes")


@pytest.mark.parametrize(("reasoning", "opening"), [("open", "Hm</think>\n\n"), ("optional", "<think></think>\n\n")])
def test_masks_depend_on_the_reply_alone(tool, reasoning, opening):
    tool.ask("constrain", schema=SCHEMAS["person"], reasoning=reasoning, budget=30)
    ids = tool.encode(opening + spelled(PERSON) + "<|im_end|>and on")
    plain = [rows[0] for rows in tool.masks(ids)["rows"]]
    assert len(set(plain)) > 20

    right = tool.masks(ids, drafts=[ids[i : i + 5] for i in range(len(ids))])["rows"]
    assert [rows[: len(ids) - i] for i, rows in enumerate(right)] == [plain[i : i + 6] for i in range(len(ids))]
    draw = random.Random(0)
    wrong = tool.masks(ids, drafts=[ids[i : i + i % 3] + draw.choices(ids, k=3) for i in range(len(ids))])["rows"]
    assert [rows[0] for rows in wrong] == plain
    for given in range(1, len(ids), 17):
        assert [rows[0] for rows in tool.masks(ids, given)["rows"]] == plain[given:]


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"properties": {"a": {"not": {"type": "null"}}}}}, "`not`"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"schema": {"type": "number", "multipleOf": 0.1}}, "multipleOf"),
        ({"schema": {"type": "string", "pattern": "^(?=a)"}}, "pattern.*look-around"),
        ({"schema": {"type": "string", "pattern": "^a+(-a+)+$", "maxLength": 9}}, "maxLength"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"schema": {"allOf": [{"additionalProperties": False}, {"patternProperties": {"a": {}}}]}}, "additional"),
        ({"schema": {"$ref": "other.json"}}, r"\$ref"),
        ({"schema": {"$ref": "#"}}, r"\$ref"),
        ({"schema": {"type": "text"}}, "type"),
        ({"schema": {"enum": []}}, "enum"),
        ({"schema": []}, "must be an object"),
        ({"regex": r"(a)\1"}, r"regex: the escape \\1"),
        ({"regex": "(a"}, "regex: a parenthesis"),
        ({"choice": []}, "choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "other"}, "tool_choice"),
        ({"tools": [function("f", {"if": {}})], "tool_choice": "f"}, "tools: f: `if`"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(tool, request_, named):
    with pytest.raises(Refused, match=named):
        tool.ask("constrain", **request_)


def test_a_grammar_that_explodes_is_refused_and_harms_nothing(tool):
    for _ in range(2):
        with pytest.raises(Refused, match="too complex"):
            tool.ask("constrain", regex="(((a|b.){1,100}c){1,100}d){1,100}")
    tool.ask("constrain", choice=["yes"])
    assert tool.allows("yes")


@pytest.mark.full
def test_a_grammar_that_would_slow_every_step_is_refused(tool):
    tool.load(vocabulary.qwen())
    with pytest.raises(Refused, match="too complex to follow"):
        tool.ask("constrain", schema={"anyOf": [{"type": "string", "maxLength": 100 + i} for i in range(1000)]})


@pytest.mark.full
@pytest.mark.parametrize("value", [PERSON, RECORD])
def test_with_qwens_vocabulary(tool, value):
    tool.load(vocabulary.qwen())
    schema = value.model_json_schema()
    for reply in babble(tool, 4, limit=3000, schema=schema):
        validate(json.loads(reply.content), schema)
    assert tool.allows(spelled(value))


@pytest.mark.manual
def test_benchmark(tool):
    """Prints CPU times: pytest -m manual -s -k test_benchmark tests/text"""
    tool.load(vocabulary.qwen())
    tool.ask("constrain", choice=["so that the vocabulary is ready"])
    tools = [
        function(f"tool_{i}", {"properties": {f"{i}_{k}": {"type": "string"} for k in range(10)}}) for i in range(128)
    ]
    call = "<function=tool_7>\n<parameter=7_3>\nSome words, and more.\n</parameter>\n</function>"
    cases = {
        "any JSON object": ({"json_object": True}, spelled(PERSON)),
        "a schema of 12 properties": ({"schema": SCHEMAS["person"]}, spelled(PERSON)),
        "128 tools, one required": ({"tools": tools, "tool_choice": "required"}, f"<tool_call>\n{call}\n</tool_call>"),
    }
    process = psutil.Process(tool.process.pid)
    for name, (request, reply) in cases.items():
        before = process.cpu_times()
        size = tool.ask("constrain", **request)["bytes"]
        user, system, child_user, child_system, _ = (b - a for a, b in zip(before, process.cpu_times(), strict=True))
        ids = tool.encode(reply)
        masks = tool.masks(ids)
        assert masks["allowed"]
        print(
            f"\n{name}: compiles in {child_user + child_system:.2f} s to {size // 1024} KiB,",
            f"unpacks in {user + system:.2f} s, {masks['seconds'] / len(ids) * 1e6:.0f} us a mask",
        )
