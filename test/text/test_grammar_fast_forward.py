"""Fast-forwarding is off for a grammar that could dictate much text at once, and only then."""

import json

import pytest
from llguidance import LLTokenizer

from chitu.protocol.matcher import compile_matcher
from chitu.text.conversation import StructuredOutputsParams as Structure
from chitu.text.conversation import Tool, ToolConfig
from chitu.text.formats import TOOL_FORMATS, ReplyLayout
from chitu.text.grammar import GrammarBuilder
from chitu.text.lark import MAX_FAST_FORWARD
from chitu.text.schemas import FastForwardEstimator

LONG = {"const": "a" * 1000}
UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
KEYS = [f"key_{n}" for n in range(100)]
every_format = pytest.mark.parametrize("form", TOOL_FORMATS.values(), ids=TOOL_FORMATS)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def doubling(times):
    halves = ({"$ref": f"#/$defs/{n + 1}"} for n in range(times))
    definitions = {str(n): record(a=half, b=half) for n, half in enumerate(halves)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(times): LONG}}


PERSON = record(
    identifier={"type": "string", "format": "uuid", "pattern": f"^{UUID}$"},
    born={"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    code={"type": "string", "anyOf": [{"pattern": "^[A-Z]{2,3}$"}, {"pattern": r"^\d{5}$"}]},
    tags={"type": "array", "items": {"enum": KEYS}, "minItems": 3},
    children={"type": "array", "items": {"$ref": "#"}},
)
ORDINARY = {
    "a tree": Structure(json=PERSON),
    "compact": Structure(json=PERSON | {"x-guidance": {"item_separator": ","}}),
    "a large enum": Structure(json={"enum": [f"the city number {n}" for n in range(3000)]}),
    "a UUID": Structure(regex=f"The id is {UUID}"),
    "a date": Structure(regex=r"The day is (?P<year>\d{4})-\d{2}-\d{2}(?i:[^]({]\p{L}){0,50000}"),
    "choices": Structure(choice=[f"the city number {n}" for n in range(3000)]),
}
LONG_FORCED = {
    "nested counts": Structure(regex="(a{300}){300}"),
    "stacked counts": Structure(regex="a{300}{300,}"),
    "a bracket in a class": Structure(regex="(a{300}[](]?){300}"),
    "a comment": Structure(regex="(?x)(a{300}) {300}"),
    "a choice": Structure(choice=["ab " * 15_000]),
    "rules": Structure(grammar=f'start: y{{10}}\ny: X{{10}}\nX: "{"a" * 1000}"'),
    "GBNF": Structure(grammar='root ::= "aaaa bbbb " root "cccc" | "aaaa bbbb."'),
    "a greedy lexeme": Structure(grammar='start: /a+/ "a"'),
    "own options": Structure(grammar='%llguidance {"no_forcing": false}\nstart: "aa bb cc"'),
    "%json": Structure(grammar=f"start: %json {json.dumps(doubling(7))}"),
    "minItems": Structure(json={"type": "array", "items": LONG, "minItems": 100}),
    "minLength": Structure(
        json=record(text={"type": "string", "pattern": "^a*$", "minLength": 40_000})
    ),
    "references": Structure(json=doubling(7)),
    "allOf": Structure(json={"type": "array", "allOf": [{"items": LONG}, {"minItems": 100}]}),
    "unlisted keys": Structure(
        json={"type": "object", "required": KEYS, "additionalProperties": LONG}
    ),
    "a tail": Structure(json=record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}, tail=LONG)),
    "a tail after a list": Structure(
        json=record(next={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}, tail=LONG)
    ),
    "a separator": Structure(json=PERSON | {"x-guidance": {"key_separator": ":{40000}"}}),
}


@pytest.fixture(scope="module")
def start(smollm):
    grammars, vocabulary = GrammarBuilder(smollm, [2]), LLTokenizer(smollm.to_json(), eos_token=2)
    yield lambda layout, structure=None: compile_matcher(
        vocabulary, grammars.compose(layout, structure)
    )
    grammars.close()


def calling(form, schemas):
    tools = tuple(Tool(name=f"tool_{n}", parameters=each) for n, each in enumerate(schemas))
    return ReplyLayout(calls=form, tool_config=ToolConfig(tools=tools, required=tools))


def fast_forwards(matcher):
    """Whether it does in its first few tokens, each of which has a mask."""
    for _ in range(4):
        if matcher.compute_ff_tokens():
            return True
        mask = matcher.compute_logit_bias()
        assert 0 in mask and matcher.consume_token(len(mask) - len(mask.lstrip(b"\0")))
    return False


@pytest.mark.parametrize("structure", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_structures_are_fast_forwarded(start, structure):
    assert fast_forwards(start(ReplyLayout(), structure))


@pytest.mark.parametrize("structure", LONG_FORCED.values(), ids=LONG_FORCED)
def test_long_forced_text_is_served_without_fast_forwarding(start, structure):
    assert not fast_forwards(start(ReplyLayout(), structure))


@every_format
def test_only_the_tool_with_the_most_forced_text_counts(start, form):
    argument = {"type": "string", "description": "Some words. " * 300}
    assert fast_forwards(
        start(calling(form, [record(a=argument, b={"const": "word " * 100})] * 100))
    )
    for value in (
        {"const": "word " * 7000},
        {"items": LONG, "minItems": 99},
    ):
        assert not fast_forwards(start(calling(form, [record(a=argument), record(a=value)])))


@pytest.mark.parametrize(
    "schema",
    [
        doubling(5000),
        {"allOf": [{"pattern": f"^(a{{{n}}})+$"} for n in (97, 101, 103)]},
        {"patternProperties": {"[^a]": False, "^a{0,99999}$": False}},
        {"items": {"const": 1e300}, "minItems": 200},
        {"properties": dict.fromkeys(KEYS, LONG), "minProperties": 100},
        {"$defs": {"a": {}}, "items": {"$id": "inner", "$ref": "#/$defs/a"}},
        {"$ref": "#anchor"},
        {"properties": 5},
    ],
)
def test_what_is_long_or_unclear_is_over_the_limit(schema):
    assert FastForwardEstimator().schema(schema) > MAX_FAST_FORWARD


def test_optional_properties_do_not_add_up():
    assert (
        FastForwardEstimator().schema({"properties": {f"key_{n}": LONG for n in range(3000)}})
        < MAX_FAST_FORWARD
    )
