"""Schemas as Pydantic and Zod write them, in tools of every kind and in structured output."""

import copy
import json
import random
from datetime import date
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import msgspec
import pytest
import tokenizers
from llguidance import LLTokenizer
from pydantic import AnyUrl, BaseModel, Field, SecretStr
from tokenizers import decoders, models, pre_tokenizers

from chitu.errors import ChituError
from chitu.protocol.matcher import compile_matcher
from chitu.server.fields import _Format
from chitu.text.conversation import Function, Tool, ToolConfig, merge
from chitu.text.conversation import StructuredOutputsParams as Structure
from chitu.text.formats import TOOL_FORMATS, ReplyLayout
from chitu.text.grammar import GrammarBuilder
from chitu.text.pipeline import OutputParser
from chitu.text.tokenizer import FastTokenizer

EOS = 0
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
in_tools = pytest.mark.parametrize("place", ["hermes", "qwen3_coder"])
everywhere = pytest.mark.parametrize("place", ["output", "hermes", "qwen3_coder"])


class Bench:
    """A token is a byte, which makes masks cheap."""

    def __init__(self):
        names = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        backend = tokenizers.Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(names[:1])
        self.tokenizer = FastTokenizer(backend, {})
        self.grammars = GrammarBuilder(self.tokenizer, [EOS])
        self.vocabulary = LLTokenizer(self.tokenizer.to_json(), eos_token=EOS)

    def matcher(self, layout, structure=None):
        return compile_matcher(self.vocabulary, self.grammars.compose(layout, structure))

    def takes(self, matcher, text):
        matcher, tokens = matcher.deep_copy(), self.tokenizer.encode(text, add_special_tokens=False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def allowed(self, place, schema, values, *, strict=True):
        """Those of the values that may be written."""
        if place == "output":
            matcher = self.matcher(ReplyLayout(), Structure(json=schema, strict=strict))
            return [each for each in values if self.takes(matcher, json.dumps(each))]
        layout = calling(place, Tool(name="f", parameters=schema, strict=strict))
        matcher, write = self.matcher(layout), layout.calls.write
        return [each for each in values if self.takes(matcher, write([Function("f", each)]))]

    def sample(self, layout, seed):
        matcher, chance, data = self.matcher(layout), random.Random(seed), b""
        while not (mask := matcher.compute_logit_bias())[EOS]:
            token = chance.choice([token for token, allowed in enumerate(mask) if allowed])
            assert matcher.consume_token(token)
            data += self.tokenizer.token_bytes(token)
        return data.decode()


@pytest.fixture(scope="module")
def bench():
    bench = Bench()
    yield bench
    bench.grammars.close()


def calling(place, *tools):
    tool_config = ToolConfig(tools=tools, required=tools, parallel=False)
    return ReplyLayout(calls=TOOL_FORMATS[place], tool_config=tool_config)


def parsed(layout, text):
    parser = OutputParser(layout)
    [call] = merge(parser.feed(text) + parser.flush(cut=False))
    return call.text


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def check(bench, place, schema, good, bad, *, strict=True):
    values = [{"v": each} for each in (good, *bad)]
    assert bench.allowed(place, record(v=schema), values, strict=strict) == values[:1]


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: int = Field(1, gt=0, le=9)


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    next: Annotated["Leaf | Branch", Field(discriminator="kind")] | None = None


class Plant(BaseModel):
    name: str = Field(pattern="^[0-9]{2}$")
    format: Path = Field(json_schema_extra={"maxLength": 3})
    secret: SecretStr = Field(max_length=3)
    data: bytes = Field(max_length=0)
    id: UUID
    pair: tuple[bool, Colour]
    counts: dict[Colour, Annotated[int, Field(ge=0, le=5)]]
    top: Leaf | Branch = Field(discriminator="kind")
    seed: "Plant | None" = None


@pytest.mark.parametrize("place", TOOL_FORMATS)
def test_sampled_calls_fit_a_pydantic_model(bench, place):
    schema = Plant.model_json_schema()
    layout = calling(place, Tool(name="f", parameters=copy.deepcopy(schema), strict=True))
    for seed in range(2):
        assert Plant.model_validate_json(parsed(layout, bench.sample(layout, seed)), extra="forbid")
    assert layout.tool_config.tools[0].parameters == schema


@everywhere
def test_pydantic_formats_that_are_known_stay_enforced(bench, place):
    class Order(BaseModel):
        url: AnyUrl
        day: date
        price: Decimal
        notes: dict[str, int]

    good = {"url": "https://a.b/c?d", "day": "2024-02-29", "price": "1.5", "notes": {"a": 1}}
    bad = [good | each for each in ({"url": "a b"}, {"day": "2024-13-01"}, {"notes": {"a": ""}})]
    assert bench.allowed(place, Order.model_json_schema(), [good, *bad]) == [good]


def keyed(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": WHOLE}


def matching(pattern, **more):
    return TEXT | {"pattern": pattern, **more}


EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+\.[a-z]{2,}$"
ENFORCED = {
    "cuid": (matching("^c[0-9a-z]{3}$", format="cuid"), "c123", ["d123"]),
    "email": (matching(EMAIL), "a.b@c.de", [".a@c.de", "a..b@c.de"]),
    "decimal": (matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-.5", ["-.", ""]),
    "look-ahead": (matching("^(?=.{1,3}$)[a-z]+$"), "abc", ["abcd", "A"]),
    "escapes": (TEXT | {"allOf": [{"pattern": r"^\<"}, {"pattern": r"\>$"}]}, "<a>", ["<a"]),
    "ipv6": (TEXT | {"format": "ipv6"}, "fe80::1", ["1::2::3"]),
    "date-time": (TEXT | {"format": "date-time"}, "2025-01-31T23:00:00Z", ["2025-01-31"]),
    "float64": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, 1.5, [None]),
    "record": (keyed(TEXT), {"a": 1}, [{"a": "b"}]),
    "listed keys": (keyed({"enum": ["a", "b"]}), {"b": 1}, [{"c": 1}, {"a": "b"}]),
    "matched keys": (keyed(matching("^a+$")), {"aa": 1}, [{"b": 1}]),
    "short keys": (keyed({"maxLength": 2}), {"aa": 1}, [{"aaa": 1}]),
    "old tuple": ({"items": [TEXT], "additionalItems": False}, ["a"], [[1], ["a", "b"]]),
    "undefined": ({"anyOf": [{"not": {}}, WHOLE]}, 1, [None]),
    "names": (record(format=WHOLE, uniqueItems=WHOLE), {"format": 1, "uniqueItems": 2}, [{}]),
    "data": ({"const": {"format": "x"}, "default": {"not": 1}}, {"format": "x"}, [{}]),
    "pointer": (
        record(a=WHOLE, b={"$ref": "#/properties/v/properties/a"}),
        {"a": 1, "b": 2},
        [{"a": 1, "b": "c"}],
    ),
    "anchor": ({"$ref": "#n", "$defs": {"a": WHOLE | {"$anchor": "n"}}}, 1, [None]),
    "inner id": ({"$id": "urn:a", "$ref": "#/$defs/a", "$defs": {"a": WHOLE}}, 1, [None]),
    "distinct types": ({"oneOf": [WHOLE, record(a=WHOLE)]}, 1, [None]),
}


@everywhere
@pytest.mark.parametrize("case", ENFORCED.values(), ids=ENFORCED)
def test_what_is_enforced(bench, place, case):
    check(bench, place, *case)


A, B = record(a=WHOLE), record(b=WHOLE)
BOTH = {"a": 1, "b": 2}
CLOSED = {
    "items": ({"type": "array", "items": A}, [{"a": 1}], [[BOTH]]),
    "a map's values": ({"additionalProperties": A}, {"x": {"a": 1}}, [{"x": BOTH}]),
    "anyOf": ({"anyOf": [A, B]}, {"b": 2}, [BOTH]),
    "allOf": ({"allOf": [A, B]}, BOTH, [BOTH | {"c": 3}]),
    "within allOf": ({"allOf": [record(x=A), record(x=B)]}, {"x": BOTH}, [{"x": BOTH | {"c": 3}}]),
    "a base": (A | {"anyOf": [B, record(c=WHOLE)]}, BOTH, [BOTH | {"c": 3}]),
    "$ref": (A | {"$ref": "#/properties/v/$defs/b", "$defs": {"b": B}}, BOTH, [BOTH | {"c": 3}]),
    "required": (A | {"required": ["a", "b"]}, BOTH, [BOTH | {"c": 3}]),
    "more allowed": (A | {"additionalProperties": True}, BOTH, []),
    "patterns": (A | {"patternProperties": {"^b": WHOLE}}, BOTH, [{"a": 1, "b": ""}]),
    "free form": ({"type": "object"}, BOTH, []),
}


@everywhere
@pytest.mark.parametrize("case", CLOSED.values(), ids=CLOSED)
def test_strict_closes_objects(bench, place, case):
    check(bench, place, *case)


@everywhere
def test_inner_objects_are_otherwise_open(bench, place):
    check(bench, place, A, BOTH, [{}], strict=False)


@pytest.mark.parametrize("strict", [True, False, None])
def test_a_response_format_passes_strict_on(strict):
    stated = {"schema": A, "strict": strict}
    for form in (stated, {"json_schema": stated}):
        structure = msgspec.convert({"type": "json_schema", **form}, _Format).structure()
        assert Structure(**structure) == Structure(json=A, strict=bool(strict))


LACKING = {
    "uniqueItems": ({"type": "array", "items": WHOLE, "uniqueItems": True}, [1, 2], [["a"]]),
    "oneOf": ({"oneOf": [WHOLE, {"type": "number"}]}, 1.5, [None]),
    "pattern": (matching("^a(?!b)[a-z]$"), "ac", ["a1"]),
    "not": (WHOLE | {"not": {"const": 1}}, 2, [None]),
    "if": (WHOLE | {"if": {"minimum": 5}, "then": {"const": 7}}, 7, [None]),
    "propertyNames": (keyed({"not": {"const": "a"}}), {"b": 1}, [{"b": ""}]),
    "minProperties": (
        {"type": "object", "properties": dict.fromkeys("abc", WHOLE), "minProperties": 2},
        BOTH,
        [{"a": ""}],
    ),
    "regex": (matching("(", maxLength=2), "ab", ["abc"]),
    "Unsatisfiable": (matching(r"^\d\d:\d\d$", format="time"), "12:00", ["noon"]),
}


@everywhere
@pytest.mark.parametrize("keyword", LACKING)
def test_a_promise_that_can_not_be_kept_is_refused(bench, place, keyword):
    with pytest.raises(ChituError, match=keyword.replace("minP", "P")):
        check(bench, place, *LACKING[keyword], strict=place != "output")


@in_tools
@pytest.mark.parametrize("case", LACKING.values(), ids=LACKING)
def test_a_loose_tool_keeps_the_rest_of_its_schema(bench, place, case):
    check(bench, place, *case, strict=False)


@in_tools
def test_only_the_faulty_tool_loses_keywords(bench, place):
    schemas = {"f": matching("^a$"), "g": matching("^a$"), "h": matching("(")}
    tools = [Tool(name=n, parameters=record(v=s), strict=n == "f") for n, s in schemas.items()]
    layout = ReplyLayout(calls=TOOL_FORMATS[place], tool_config=ToolConfig(tools=tuple(tools)))
    matcher, write = bench.matcher(layout), layout.calls.write
    assert [n for n in schemas if bench.takes(matcher, write([Function(n, {"v": "b"})]))] == ["h"]


@everywhere
def test_the_arguments_may_be_a_union(bench, place):
    schema = {"oneOf": [record(k={"const": "a"}, x=WHOLE), record(k={"const": "b"}, y=TEXT)]}
    values = [{"k": "a", "x": 1}, {"k": "b", "y": "5"}, {"k": "a", "y": "5"}]
    assert bench.allowed(place, schema, values) == values[:2]


@pytest.mark.parametrize("place", ["hermes", "qwen3_coder", "glm47", "deepseekv4"])
def test_a_string_is_no_way_around_the_other_options(bench, place):
    schema = record(v={"anyOf": [TEXT, {"type": "number", "minimum": 9}, A]})
    values = [{"v": each} for each in ("5 kg", 12, 9.5, {"a": 1}, 5, 0.5, BOTH)]
    assert bench.allowed(place, schema, values) == values[:4]


@pytest.mark.parametrize("place", ["gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "items": WHOLE, "minItems": 2, "maxItems": 3}, [1, 2], [[1], [1] * 4]),
        (
            {"type": "array", "prefixItems": [TEXT, WHOLE], "items": False},
            ["a"],
            [[1], ["a", 1, 1]],
        ),
        ({"type": "array", "maxItems": 0}, [], [[1]]),
        ({"enum": [[1, "a"], {"k": None}, 1]}, {"k": None}, [[1], {"k": 1}, True]),
        ({"type": "boolean", "const": True}, True, [False, None]),
        ({"type": "object", "additionalProperties": WHOLE}, {"a": 1, "b": 2}, [{"a": "1"}]),
        (record(z=TEXT, **{"a b": WHOLE}), {"z": "", "a b": 1}, [{"z": ""}, {"a b": 1}]),
        ({"properties": {"a": WHOLE, "b": WHOLE}, "type": "object"}, {"b": 1}, [{"c": 1}, []]),
        ({"type": "array"}, [{"a": [None, 1.5, 'x"\n']}, {}], [{}]),
    ],
    ids=str,
)
def test_literals_are_held_to_the_schema_at_any_depth(bench, place, schema, good, bad):
    check(bench, place, schema, good, bad)


def test_what_raw_strings_can_not_enforce_is_refused_only_if_strict(bench):
    schema = record(v={"type": "object", "minProperties": 1}, w=WHOLE)
    values = [{"v": {"a": 1}, "w": 1}, {"v": {"a": 1}, "w": "1"}]
    assert bench.allowed("gemma4", schema, values, strict=False) == values[:1]
    with pytest.raises(ChituError, match="minProperties"):
        bench.allowed("gemma4", schema, values)


def test_combinations_without_end_are_refused(bench):
    schema = record(v=WHOLE) | {"allOf": [{"anyOf": [A, B]}] * 40}
    with pytest.raises(ChituError, match="too many ways"):
        bench.allowed("qwen3_coder", schema, [])
