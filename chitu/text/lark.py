"""Writes the grammar of a reply in llguidance's dialect of Lark."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from chitu.errors import ChituError
from chitu.text.conversation import StructuredOutputsParams, Tool
from chitu.text.formats import (
    NEXT_MESSAGE,
    PLAIN_KEY,
    UNMARKED_STARTS,
    ArgumentTags,
    Literals,
    ReplyLayout,
    ToolFormat,
    header,
)
from chitu.text.schema_rewriting import FORMATS, standalone
from chitu.text.schemas import (
    IN_PLACE,
    FastForwardEstimator,
    Schema,
    SchemaGraph,
    Variant,
    argument_types,
    enums,
    keys,
    member,
    required,
    stated,
    type_of,
    types,
)

MAX_FAST_FORWARD = 2**15  # characters that llguidance may fast-forward in one call

_ANY_TEXT = "/(?s:.*)/"
# JSON is spaced in one way only. A model can't loop on whitespace, and more tokens are forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Keywords about all of the arguments at once. Tags can't express them.
_COLLECTIVE = ("const", "enum", "maxProperties", "minProperties", "patternProperties")
_STRING = ("const", "enum", "format", "maxLength", "minLength", "pattern")
# The lexer never backs up, so a string must be ruled out as soon as JSON's first lexeme ends.
_INTEGER, _THEN_TAG = r"\s*-?(0|[1-9]\d*)", r"\s*([\n<](?s:.*))?"
_LOOKALIKES = {
    "integer": _INTEGER + _THEN_TAG,
    "number": _INTEGER + r"(\.\d+([eE][+-]?\d+)?|[eE][+-]?\d+)" + _THEN_TAG,
    "array": r"\s*\[(?s:.*)",
    "object": r"\s*\{(?s:.*)",
}
_UNMARKED_CALL = r'\s*\{\s*("type"\s*:\s*"function"|"name")(?s:.*)'
_HARMONY_TAGS = ("<|start|>", "<|channel|>", "<|end|>")


def write_grammar(
    layout: ReplyLayout,
    constraint: StructuredOutputsParams | None,
    tools: Sequence[Tool],
    special: Mapping[str, int],
    salt: str,
) -> str:
    """The schemas must be rewritten already. `special` is as for `_LarkBuilder`."""
    lark = _LarkBuilder(special)
    if layout.reasoning and layout.reasoning.channels:
        return lark.finish(_channels(lark, layout, constraint, tools), salt)
    reasoning = _reasoning(lark, layout)
    return lark.finish(f"{reasoning} {_answer(lark, layout, constraint, tools)}", salt)


class _LarkBuilder:
    """Each method returns an expression, and keeps the definitions that it needs.

    `special` has the tokens that no text in a grammar can match, so that markup must name them.
    It also adds up the text that could be fast-forwarded at once, and turns that off if too long.
    """

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._lines: list[str] = []
        self._inner: list[dict[str, Any]] = []
        self._estimator, self._fast_forward = FastForwardEstimator(), 0.0

    def finish(self, start: str, comment: str) -> str:
        # The option holds for the inner grammars too, and they can't unset it.
        options = (
            [] if self._fast_forward <= MAX_FAST_FORWARD else ['%llguidance {"no_forcing": true}']
        )
        outer = {
            "lark_grammar": "\n".join([*options, f"start: {start}", *self._lines, f"// {comment}"])
        }
        return json.dumps({"grammars": [outer, *self._inner]})

    def rule(self, *alternatives: str) -> str:
        return self._define("rule", " | ".join(alternatives))

    def recursive(self, alternatives: Callable[[str], list[str]]) -> str | None:
        """A rule whose alternatives may use its name. None if there are none."""
        at, name = len(self._lines), self.rule()
        made = alternatives(name)
        self._lines[at] = f"{name}: {' | '.join(made)}" if made else ""
        return name if made else None

    def one_of(self, alternatives: Iterable[str]) -> str:
        """A rule whose alternatives are made as they are taken, so that only the longest counts."""
        made, before, longest = [], self._fast_forward, self._fast_forward
        for alternative in alternatives:
            made.append(alternative)
            longest, self._fast_forward = max(longest, self._fast_forward), before
        self._fast_forward = longest
        return self.rule(*made)

    def terminal(self, *alternatives: str) -> str:
        return self._define("TEXT", " | ".join(alternatives))

    def matching(self, pattern: str) -> str:
        self._fast_forward += self._estimator.regex(pattern)
        return self.terminal(regex(pattern))

    def choice(self, texts: Sequence[str]) -> str:
        self._fast_forward += max(map(len, texts), default=0)
        return self.terminal(*map(_quote, texts))

    def count(self, schema: dict[str, Any]) -> None:
        """Adds the most text that a value of the schema could fast-forward."""
        self._fast_forward += self._estimator.schema(schema)

    def embed(self, source: str) -> str:
        """A Lark grammar of the caller's, which can't see or disturb the rules around it."""
        self._fast_forward = (
            math.inf
        )  # the lexer is greedy, so even `/a+/ "a"` forces text without end
        return self._nest({"lark_grammar": source})

    def json(self, schema: dict[str, Any]) -> str:
        options = schema.get("x-guidance", {})
        if not isinstance(options, dict):
            raise ChituError("x-guidance must be an object.")
        self.count(schema)
        return self._nest({"json_schema": schema | {"x-guidance": _SPACING | options}})

    def markup(self, text: str) -> str:
        self._fast_forward += len(text)
        return " ".join(map(self._symbol, self._split(text)))

    def without(self, markers: Sequence[str], text: str = _ANY_TEXT) -> str:
        """A terminal for the text that spells none of the markers."""
        spelled = " | ".join(map(_quote, markers))
        return self.terminal(f"({text}) & ~({_ANY_TEXT} ({spelled}) {_ANY_TEXT})")

    def closed(self, terminal: str, markup: str) -> str:
        """A terminal, then markup. The lexer never backs up, so it must match the two as one."""
        head, *rest = parts = self._split(markup)
        if head in self._special:
            return " ".join([terminal, *map(self._symbol, parts)])
        return " ".join([self.terminal(f"{terminal} {_quote(head)}"), *map(self._symbol, rest)])

    def _split(self, text: str) -> list[str]:
        names = sorted((name for name in self._special if name in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        return [part for part in parts if part]

    def _symbol(self, part: str) -> str:
        return f"<[{self._special[part]}]>" if part in self._special else _quote(part)

    def _define(self, prefix: str, body: str) -> str:
        name = f"{prefix}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _nest(self, grammar: dict[str, Any]) -> str:
        name = f"inner_{len(self._inner)}"
        self._inner.append({"name": name, **grammar})
        return f"@{name}"


def _reasoning(lark: _LarkBuilder, layout: ReplyLayout) -> str:
    if not (fmt := layout.reasoning):
        return ""
    opening = f'"\\n"? {lark.markup(fmt.open)}'
    # The parser reads text, so the grammar must also keep a tag from being spelled out.
    rest = lark.closed(lark.without(layout.reasoning_ends), fmt.close) + " /\\n{0,2}/"
    return f"({opening})? {rest}" if layout.reasoning_open else f"({opening} {rest})?"


def _answer(
    lark: _LarkBuilder,
    layout: ReplyLayout,
    constraint: StructuredOutputsParams | None,
    tools: Sequence[Tool],
) -> str:
    tool_config = layout.tool_config
    if not (fmt := layout.calls):
        assert constraint
        return _structured(lark, constraint)
    calls = _after_trigger(lark, fmt, tools, parallel=tool_config.parallel)
    if tool_config.required:
        return f"({lark.markup(fmt.trigger)}){'?' if fmt.unmarked else ''} {calls}"
    if constraint:  # here even an unmarked call needs its trigger, to tell it from the text
        called = (f"{lark.markup(each)} {calls}" for each in fmt.triggers)
        return lark.rule(_structured(lark, constraint), *called)
    no_call = f"{_ANY_TEXT} & ~{regex(_UNMARKED_CALL)}" if fmt.unmarked else _ANY_TEXT
    text = lark.without(fmt.triggers, no_call)
    after_text = (f"{lark.closed(text, each)} {calls}" for each in fmt.triggers)
    return lark.rule(text, *after_text, *([calls] if fmt.unmarked else []))


def _channels(
    lark: _LarkBuilder,
    layout: ReplyLayout,
    constraint: StructuredOutputsParams | None,
    tools: Sequence[Tool],
) -> str:
    """A Harmony reply. Its last message ends with an EOS token, as any reply does."""
    text = lark.without(_HARMONY_TAGS)
    body = lark.closed(text, NEXT_MESSAGE)
    start = body if layout.reasoning_open else f"({lark.markup(header('analysis'))} {body})?"
    endings = []
    if fmt := layout.calls:
        call = lark.one_of(_call(lark, fmt, tool) for tool in tools)
        endings.append(f"{lark.markup(fmt.call_open)} {call}")
    if layout.tool_config.required:
        return f"{start} {endings[0]}"
    if constraint:
        finals = (lark.markup(header(each)) for each in ("final", "final <|constrain|>json"))
        endings.append(f"{lark.rule(*finals)} {_structured(lark, constraint)}")
        return f"{start} {lark.rule(*endings)}"
    preamble = f"({lark.markup(header('commentary'))} {body})?"
    endings.append(f"{lark.markup(header('final'))} {text}")
    return f"{start} {preamble} {lark.rule(*endings)}"


def _structured(lark: _LarkBuilder, constraint: StructuredOutputsParams) -> str:
    if constraint.regex is not None:
        return lark.matching(constraint.regex)
    if constraint.choice is not None:
        return lark.choice(constraint.choice)
    if constraint.grammar is not None:
        return lark.embed(constraint.grammar)
    return lark.json(constraint.json if isinstance(constraint.json, dict) else {"type": "object"})


def _after_trigger(
    lark: _LarkBuilder, fmt: ToolFormat, tools: Sequence[Tool], *, parallel: bool
) -> str:
    """Calls to the tools, from just after the format's trigger."""
    call = lark.one_of(_call(lark, fmt, tool) for tool in tools)
    opening = lark.markup((fmt.open + fmt.call_open).removeprefix(fmt.trigger))
    others = f"({lark.markup(fmt.separator + fmt.call_open)} {call})*" if parallel else ""
    space = '" "?' if fmt.spaced else ""
    return f"{space} {opening} {call} {others} {lark.markup(fmt.close)}"


def _call(lark: _LarkBuilder, fmt: ToolFormat, tool: Tool) -> str:
    schema = (tool.parameters or {}) | {"type": "object"}
    if fmt.tags:
        arguments = _TaggedArgumentRules(
            lark, fmt.tags, schema, strict=bool(tool.strict)
        ).arguments()
    elif fmt.literals:
        arguments = _LiteralRules(lark, fmt.literals, schema).arguments()
    else:
        arguments = lark.json(schema)
    return f"{_head(lark, fmt, tool.name)} {arguments} {lark.markup(fmt.frame(tool.name)[1])}"


def _head(lark: _LarkBuilder, fmt: ToolFormat, name: str) -> str:
    """What stands between a call's opening and its arguments."""
    head, after_name = fmt.frame(name)[0], fmt.after_name or ""
    if fmt.unmarked:
        return lark.rule(*(lark.markup(start + head[1:]) for start in UNMARKED_STARTS))
    if fmt.numbered:
        return f"{lark.markup(f'{fmt.namespace}{name}:')} /[0-9]{{1,5}}/ {lark.markup(after_name)}"
    if fmt.before_id:
        with_id = f"{lark.markup(name + fmt.before_id)} /[a-zA-Z0-9]{{9}}/"
        return lark.rule(lark.markup(head), f"{with_id} {lark.markup(after_name)}")
    return lark.markup(head)


class _TaggedArgumentRules:
    """The rules for one tool's arguments, in a format with `ArgumentTags`."""

    def __init__(
        self, lark: _LarkBuilder, tags: ArgumentTags, root: Schema, *, strict: bool
    ) -> None:
        self._strict = strict
        self._lark, self._tags, self._root, self._graph = lark, tags, root, SchemaGraph(root)

    def arguments(self) -> str:
        variants = [
            variant for variant in self._graph.variants(self._root) if "object" in types(variant)
        ]
        made = [self._arguments(variant) for variant in variants]
        if not (possible := [each for each in made if each is not None]):
            raise ChituError("It can't be enforced: no value fits a `required` argument.")
        return (
            possible[0] if len(possible) == 1 else self._lark.rule(*(p or '""' for p in possible))
        )

    def _arguments(self, variant: Variant) -> str | None:
        if word := next((word for word in _COLLECTIVE if stated(variant, word)), None):
            raise ChituError(f"This model's tool format can't be held to a top-level `{word}`.")
        arguments, needed = [], required(variant)
        for key in keys(variant):
            options = self._graph.variants(member(variant, key))
            misread = self._misread(key, options) if self._strict else []
            if values := [value for each in options for value in self._values(key, each, misread)]:
                arguments.append(self._lark.rule(*values) + ("" if key in needed else "?"))
            elif key in needed:
                return None
        return " ".join(arguments)

    def _misread(self, key: str, options: list[Variant]) -> list[str]:
        """Strings that the parser would take for values of another type, which might not fit."""
        names = {name for variant in options for name in types(variant)}
        if self._tags.string != self._tags.json or "string" not in names:
            return []
        read = argument_types(self._root, key)
        plain = (variant for variant in options if all(node.keys() <= {"type"} for node in variant))
        free = {name for variant in plain for name in types(variant)}
        return [text for name, text in _LOOKALIKES.items() if name in read - free]

    def _values(self, key: str, variant: Variant, misread: list[str]) -> list[str]:
        lark, tags, names, values = self._lark, self._tags, types(variant), []
        self._graph.spend(20)
        if "string" in names:
            ends = [tags.close.strip(), *([f"\n{tags.open}"] if tags.close_optional else [])]
            text = lark.closed(_raw_string(lark, variant, self._root, ends, misread), tags.close)
            values.append(f"{lark.markup(tags.open + key + tags.string)} {text}")
        if others := [name for name in names if name != "string"]:
            value = lark.json(_of_types(variant, others, self._root))
            opening = lark.markup(tags.open + key + tags.json)
            values.append(f"{opening} {value} {lark.markup(tags.close)}")
        return values


class _LiteralRules:
    """The rules for one tool's arguments, in a format with `Literals`.

    JSON is as good as a Python literal. Values with raw strings are spelled out to any depth.
    """

    def __init__(self, lark: _LarkBuilder, literals: Literals, root: Schema) -> None:
        self._lark, self._literals, self._root = lark, literals, root
        self._graph = SchemaGraph(root)
        self._rules: dict[frozenset[int], str | None] = {}  # by the schemas of a variant

    def arguments(self) -> str:
        self._lark.count(self._root)
        variants = (v for v in self._graph.variants(self._root) if "object" in types(v))
        if not (made := [each for variant in variants for each in self._objects(variant)]):
            raise ChituError("It can't be enforced: no value fits a `required` argument.")
        return self._lark.rule(*made)

    def _value(self, schema: Schema) -> str | None:
        """None if no value fits."""
        made = [rule for variant in self._graph.variants(schema) if (rule := self._rule(variant))]
        return f"({' | '.join(made)})" if made else None

    def _rule(self, variant: Variant) -> str | None:
        key = frozenset(map(id, variant))

        def alternatives(name: str) -> list[str]:
            self._rules[key] = name
            return self._alternatives(variant)

        if key not in self._rules:
            self._graph.spend(20)
            self._rules[key] = self._lark.recursive(alternatives)
        return self._rules[key]

    def _alternatives(self, variant: Variant) -> list[str]:
        lark, quote, names = self._lark, self._literals.quote, types(variant)
        if not quote:
            words = [v for v in (True, False, None) if type_of(v) in names and _listed(v, variant)]
            as_json = [lark.json(_of_types(variant, names, self._root))] if names else []
            return as_json + [_quote(repr(word)) for word in words]
        made = []
        if scalars := [name for name in names if name not in ("string", "array", "object")]:
            made.append(lark.json(_of_types(variant, scalars, self._root)))
        if "string" in names:
            text = _raw_string(lark, variant, self._root, [quote], [])
            made.append(f"{lark.markup(quote)} {lark.closed(text, quote)}")
        made += self._arrays(variant) if "array" in names else []
        return made + (self._objects(variant) if "object" in names else [])

    def _constants(self, variant: Variant, kind: type) -> list[str]:
        write = self._literals.write if kind is dict else self._literals.value
        values: list[Any] = [v for v in enums(variant)[0] if isinstance(v, kind)]
        return [self._lark.markup(write(value)) for value in values if _listed(value, variant)]

    def _arrays(self, variant: Variant) -> list[str]:
        if enums(variant):
            return self._constants(variant, list)
        least = int(max([0, *stated(variant, "minItems")]))
        most = min(map(int, stated(variant, "maxItems")), default=math.inf)
        # The first item has no comma before it, so it is set apart even with no `prefixItems`.
        fixed = max([1, *map(len, stated(variant, "prefixItems"))])
        items = [self._value(_item(variant, at)) for at in range(fixed + 1)]
        most = min(most, items.index(None)) if None in items else most
        if least > most:
            return []
        comma, rest = _quote(self._literals.separator), ""
        if most > fixed:
            limit = "" if most == math.inf else most - fixed
            rest = f"({comma} {items[fixed]}){{{max(least - fixed, 0)},{limit}}}"
        for at in reversed(range(int(min(fixed, most)))):
            rest = self._lark.rule(f"{comma if at else ''} {items[at]} {rest}")
            rest += "" if at < least else "?"
        return [f'"[" {rest} "]"']

    def _objects(self, variant: Variant) -> list[str]:
        lark, literals = self._lark, self._literals
        if enums(variant):
            return self._constants(variant, dict)
        if word := next((word for word in _COLLECTIVE if stated(variant, word)), None):
            raise ChituError(f"This model's tool format can't be held to `{word}` here.")
        named, needed, comma = keys(variant), required(variant), _quote(literals.separator)
        # The members from some key on: `first` where none has come before, and `rest` otherwise.
        first = rest = ""
        if value := self._value({"allOf": stated(variant, "additionalProperties")}):
            unnamed = " & ".join([regex(PLAIN_KEY), *(f"~{_quote(key)}" for key in named)])
            extra = lark.rule(f"{lark.closed(lark.terminal(unnamed), literals.assign)} {value}")
            rest = f"({comma} {extra})*"
            first = f"({extra} {rest})?"
        for key in reversed(literals.ordered(named)):
            if not (value := self._value(member(variant, key))):
                if key in needed:
                    return []
                continue
            here = lark.rule(f"{lark.markup(literals.key(key))} {value} {rest}")
            if key in needed:
                first, rest = here, f"{comma} {here}"
            else:
                first = lark.rule(here, first or '""')
                rest = lark.rule(f"{comma} {here}", rest or '""')
        return [f"{_quote(literals.open)} {first} {_quote(literals.close)}"]


def _item(variant: Variant, at: int) -> Schema:
    """What the item at one place in an array must fit."""
    leading = ((node.get("prefixItems", ())[at:], node) for node in variant)
    return {"allOf": [own[0] if own else node.get("items", True) for own, node in leading]}


def _listed(value: object, variant: Variant) -> bool:
    """Whether each `enum` and `const` allows it. Python takes 1 for True, and JSON does not."""
    return all(
        any(each == value and type_of(each) == type_of(value) for each in enum)
        for enum in enums(variant)
    )


def _of_types(variant: Variant, names: list[str], root: Schema) -> Schema:
    own = [{word: node[word] for word in node if word not in IN_PLACE} for node in variant]
    return standalone({"allOf": [*own, {"type": names}]}, root)


def _raw_string(
    lark: _LarkBuilder, variant: Variant, root: Schema, ends: list[str], misread: list[str]
) -> str:
    """A terminal for a string that is written with no escapes, and so can't hold its `ends`."""
    string = _of_types(variant, ["string"], root)
    if sum(len(node.keys() & _STRING) for node in variant) > 1:
        lark.json(string)  # unused, but only JSON's compiler finds conditions that conflict
    else:
        lark.count(string)
    least = int(max([0, *stated(variant, "minLength")]))
    most = min(map(int, stated(variant, "maxLength")), default="")
    conditions = [f"/(?s:.{{{least},{most}}})/"]
    for enum in enums(variant):
        conditions.append(" | ".join(_quote(each) for each in enum if isinstance(each, str)))
    conditions += [_matching(pattern) for pattern in stated(variant, "pattern") if pattern]
    conditions += [regex(FORMATS[name]) for name in stated(variant, "format")]
    if len(conditions) == 1:  # with more, no string might be left
        conditions += [f"~{regex(text)}" for text in misread]
    return lark.without(ends, " & ".join(f"({condition})" for condition in conditions))


def _matching(pattern: str) -> str:
    """A pattern may match anywhere. One anchor, in any alternative, holds them all to that end."""
    bare = re.sub(r"\\.|\[(?:\\.|[^]\\[])*]", "_", pattern)  # without escapes and classes
    inner = (pattern[:-1] if bare.endswith("$") else pattern).removeprefix("^")
    before, after = ("" if anchor in bare else _ANY_TEXT for anchor in "^$")
    return f"{before} {regex(inner)} {after}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """`\\d` and `\\w` are ASCII, as in JSON schemas."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
