"""Grammars are run here as the engine runs them, with a random walk in place of a model."""

import json
import random
import re

import numpy as np
import pytest
from llguidance import LLTokenizer

from chitu.errors import ChituError
from chitu.protocol.matcher import compile_matcher
from chitu.text.conversation import Function, Tool, ToolConfig, merge
from chitu.text.conversation import StructuredOutputsParams as Structure
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS, ReplyLayout
from chitu.text.grammar import GrammarBuilder
from chitu.text.pipeline import OutputParser

EOS = 2
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 6},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "$defs": {"unit": {"enum": ["C", "5"]}},
}
TOOLS = (Tool(name="f", parameters=PARAMETERS, strict=True), Tool(name="f_2"))
GOOD = Function("f", {"city": "Oslo", "unit": None, "days": 3})
THINK = REASONING_FORMATS["qwen3"]
# The others differ from these only in how their tags are spelled, or have a file of their own.
FORMS = {
    name: form
    for name, form in TOOL_FORMATS.items()
    if name not in ("functiongemma", "nemotron", "phi4_mini", "harmony")
}
every_format = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def fits(city, days, code="AA", unit=None, flags=()):
    strings = 1 <= len(city) <= 6 and re.fullmatch("[A-C]{2}", code) and unit in ("C", "5", None)
    return strings and days in range(1, 21) and len(flags) <= 2 and set(flags) <= {True, False}


class Bench:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.grammars = GrammarBuilder(tokenizer, [EOS])
        self.vocabulary = LLTokenizer(tokenizer.to_json(), eos_token=EOS)

    def matcher(self, layout, structure=None):
        grammar = self.grammars.compose(layout, structure)
        return compile_matcher(self.vocabulary, grammar)

    def accepts(self, layout, structure, *texts):
        """Each text is tokenized alone, so a tag that is cut in two is spelled out."""
        matcher = self.matcher(layout, structure)
        tokens = [
            t for text in texts for t in self.tokenizer.encode(text, add_special_tokens=False)
        ]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, layout, seed):
        matcher, chance, data = self.matcher(layout), random.Random(seed), b""
        while True:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert not matcher.is_error(), matcher.get_error()
            if (token := int(chance.choice(allowed))) == EOS:
                return data.decode()
            assert matcher.consume_token(token)
            data += self.tokenizer.token_bytes(token)


@pytest.fixture(scope="module", params=["smollm", "marked"])
def bench(request):
    """With tags that are spelled out, and with tags that are tokens."""
    bench = Bench(request.getfixturevalue(request.param))
    yield bench
    bench.grammars.close()


@every_format
def test_whatever_the_grammar_allows_parses_as_valid_calls(bench, form):
    layout = ReplyLayout(calls=form, tool_config=ToolConfig(tools=TOOLS, required=TOOLS))
    for seed in range(6):
        parser = OutputParser(layout)
        calls = merge(parser.feed(bench.walk(layout, seed)) + parser.flush(cut=False))
        assert calls and all(call.kind == "call" for call in calls)
        for call in calls:
            arguments = json.loads(call.text)
            assert fits(**arguments) if call.name == "f" else arguments == {}


@every_format
def test_each_tool_choice_allows_what_it_should(bench, form):
    one, two = form.write([GOOD]), form.write([Function("f_2", {}), GOOD])
    wrong = form.write([Function("f", {"city": "Oslo", "days": 30})])
    replies = [one, two, wrong, "Hello", f"Hello\n{one}", "yes"]

    def allowed(tool_config, structure=None):
        layout = ReplyLayout(calls=form, tool_config=tool_config)
        return [reply for reply in replies if bench.accepts(layout, structure, reply)]

    assert allowed(ToolConfig(tools=TOOLS, required=TOOLS)) == [one, two]
    assert allowed(ToolConfig(tools=TOOLS, required=TOOLS[:1], parallel=False)) == [one]
    assert allowed(ToolConfig(tools=TOOLS)) == [reply for reply in replies if reply != wrong]
    assert allowed(ToolConfig(tools=TOOLS), Structure(choice=["yes"])) == [one, two, "yes"]


def allows(bench, form, parameters, arguments):
    tools = (Tool(name="f", parameters=parameters),)
    layout = ReplyLayout(calls=form, tool_config=ToolConfig(tools=tools, required=tools))
    return bench.accepts(layout, None, form.write([Function("f", arguments)]))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("llama3", '{"name": "f_2", "parameters": {}}', '{"name": "f", "parameters": {}}'),
        (
            "llama3",
            '{"type": "function", "name": "f_2", "parameters": {}}',
            ' {"type":"function","name":"f","parameters":{}}',
        ),
        ("llama3", '{"title": "f"}', '\n{"name":"f","parameters":{}}'),
        ("mistral", "[TOOL_CALLS]f_2[CALL_ID]a1B2c3D4e[ARGS]{}", "[TOOL_CALLS]f[ARGS]{}"),
        ("mistral_list", '[TOOL_CALLS] [{"name": "f_2", "arguments": {}}]', "[TOOL_CALLS] []"),
        (
            "olmo3",
            '<function_calls>f(city="a", unit=null, days=1)</function_calls>',
            '<function_calls>f(city="a", days=None)</function_calls>',
        ),
    ],
)
def test_other_spellings_of_a_call_are_held_to_the_schema_too(bench, name, good, bad):
    layout = ReplyLayout(calls=TOOL_FORMATS[name], tool_config=ToolConfig(tools=TOOLS))
    assert bench.accepts(layout, None, good) and not bench.accepts(layout, None, bad)


def test_a_harmony_reply_is_constrained_only_where_it_should_be(bench):
    then = "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>a < b{then}"
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"city": "a", "days": '
    replies = {
        "call": call + "3}",
        "wrong": call + "30}",
        "preamble": f"<|channel|>commentary<|message|>Wait.{then}{call}3}}",
        "text": "<|channel|>final<|message|>Hello",
        "json": "<|channel|>final<|message|>{}",
        "typed": "<|channel|>final <|constrain|>json<|message|>{}",
        "bare": "{}",
    }

    def allowed(structure=None, **config):
        layout = ReplyLayout(
            reasoning=REASONING_FORMATS["harmony"],
            calls=TOOL_FORMATS["harmony"] if config else None,
            tool_config=ToolConfig(**config),
        )
        found = [
            [name for name, reply in replies.items() if bench.accepts(layout, structure, s + reply)]
            for s in ("", thought)
        ]
        assert found[0] == found[1]
        return found[0]

    assert allowed(tools=TOOLS, required=TOOLS) == ["call"]
    assert allowed(tools=TOOLS) == ["call", "preamble", "text", "json"]
    assert allowed(Structure(json_object=True)) == ["json", "typed"]
    assert allowed(Structure(json_object=True), tools=TOOLS) == ["call", "json", "typed"]


@pytest.mark.parametrize("name", ["gemma4", "mistral", "granite33", "granite"])
def test_a_schema_follows_reasoning_in_other_tags(bench, name):
    form, structure = REASONING_FORMATS[name], Structure(json_object=True)
    layout, thought = ReplyLayout(reasoning=form), f"{form.open}\nHm {{\n{form.close}"
    assert bench.accepts(layout, structure, thought + "{}")
    assert not bench.accepts(layout, structure, thought + "Hello")


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "deepseekv4", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": ["string", "null"], "enum": ["F", "C"]}, "C", None),
        ({"type": ["string", "number"], "enum": [1, 2]}, 2, "x"),
        ({"type": "string", "pattern": r"^[0-9]\$"}, "5$ each", "5"),
        ({"type": "string", "pattern": "[^$]b"}, "xabx", "$b"),
        ({"type": "string", "pattern": "a$|b"}, "xa", "ax"),
    ],
    ids=str,
)
def test_an_argument_is_held_to_its_schema(bench, name, schema, good, bad):
    form, parameters = TOOL_FORMATS[name], {"properties": {"a": schema}, "required": ["a"]}
    assert allows(bench, form, parameters, {"a": good})
    assert not allows(bench, form, parameters, {"a": bad})


@pytest.mark.parametrize(
    ("more", "allowed"),
    [({}, False), ({"required": ["b"]}, True), ({"allOf": [{"properties": {"b": {}}}]}, True)],
    ids=str,
)
def test_an_argument_may_be_named_outside_properties(bench, more, allowed):
    parameters = {"properties": {"a": {}}} | more
    assert allows(bench, TOOL_FORMATS["hermes"], parameters, {"a": 1, "b": 2}) == allowed


@every_format
def test_a_required_call_comes_after_reasoning(bench, form):
    tool_config = ToolConfig(tools=TOOLS, required=TOOLS)
    layout = ReplyLayout(reasoning=THINK, reasoning_open=True, calls=form, tool_config=tool_config)
    assert bench.accepts(layout, None, f"a < b\n</think>\n\n{form.write([GOOD])}")
    assert not bench.accepts(layout, None, form.write([GOOD]))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (ReplyLayout(), [True, False, False]),
        (ReplyLayout(reasoning=THINK), [True, False, True]),
        (ReplyLayout(reasoning=THINK, reasoning_open=True), [False, True, True]),
    ],
    ids=["absent", "optional", "open"],
)
def test_a_schema_starts_where_reasoning_ends(bench, layout, expected):
    replies = ["{}", "Hm {\n</think>\n\n{}", "<think>\nHm</think>{}"]
    structure = Structure(json_object=True)
    assert [bench.accepts(layout, structure, reply) for reply in replies] == expected
    assert not bench.accepts(layout, structure, "<think>Hm</th", "ink>free text", "</think>{}")


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        (Structure(json_object=True), '{"a": [1, "龜"]}', '{"a":  1}'),
        (Structure(json='{"type": "integer"}'), "12", "1.5"),
        (Structure(json={}), "null", "nil"),
        (Structure(regex=r"\d+/\w\n"), "12/a\n", "١/a\n"),
        (Structure(choice=['a"b', "a", "\x7f\n"]), 'a"b', "ab"),
        (Structure(grammar='start: "(" start ")" | "x"'), "((x))", "((x)"),
        (Structure(grammar='root ::= "a" [0-9]+'), "a12", "a"),
    ],
)
def test_each_kind_of_structure(bench, structure, good, bad):
    for layout, before in (
        (ReplyLayout(), ""),
        (ReplyLayout(reasoning=THINK), "<think>Hm</think>\n"),
    ):
        assert bench.accepts(layout, structure, before + good)
        assert not bench.accepts(layout, structure, before + bad)


@pytest.mark.parametrize("name", ["hermes", "glm47"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": 5},
        {"properties": {"a": {"type": "string", "pattern": "("}}},
        {"properties": {"a": {"type": "string", "not": {"const": "x"}}}},
        {"properties": {"a": {"type": "dragon"}}},
        {"properties": {"a": {"$ref": "#/$defs/missing"}}},
        {"properties": {"a": False}, "required": ["a"]},
        {"properties": {}, "dependentRequired": {"a": ["b"]}},
    ],
    ids=str,
)
def test_a_schema_that_can_not_be_enforced_is_refused_only_if_strict(bench, name, parameters):
    assert allows(bench, TOOL_FORMATS[name], parameters, {})
    tools = (Tool(name="f", parameters=parameters, strict=True),)
    with pytest.raises(ChituError):
        bench.matcher(
            ReplyLayout(
                calls=TOOL_FORMATS[name], tool_config=ToolConfig(tools=tools, required=tools)
            )
        )


@pytest.mark.parametrize(
    ("structure", "text"),
    [
        (Structure(regex=r"(\w{1,20} ?){1,100}"), "several extraordinarily lazy dogs slept " * 15),
        (
            Structure(json={"properties": {f"p{n}": {"type": "string"} for n in range(1000)}}),
            '{"p0": "a", "p17": "b", "p999": "c"}',
        ),
    ],
    ids=["repeats within repeats", "optional properties"],
)
def test_a_wide_grammar_with_cheap_masks_is_served(bench, structure, text):
    matcher = bench.matcher(ReplyLayout(), structure)
    for token in bench.tokenizer.encode(text, add_special_tokens=False):
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)
    assert matcher.is_accepting()
