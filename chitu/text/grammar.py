"""One llguidance grammar for a whole reply: any reasoning, then structured text or tool calls."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import msgspec
from msgspec import structs

from chitu.errors import ChituError
from chitu.protocol.matcher import TOO_COMPLEX
from chitu.text.conversation import StructuredOutputsParams, Tool, ToolConfig
from chitu.text.formats import ReplyLayout, Tags, ToolFormat
from chitu.text.grammar_check import GrammarChecker
from chitu.text.lark import ANY_TEXT, Lark, quote, regex
from chitu.text.schema_rewriting import FORMATS, rewritten, standalone
from chitu.text.schemas import (
    IN_PLACE,
    MAPS,
    Graph,
    Schema,
    Way,
    branches,
    enums,
    keys,
    mapped,
    member,
    required,
    stated,
    types,
    walk,
)
from chitu.text.tokenizer import Tokenizer

# MERGED chitu.text.call_grammar
# A grammar for valid calls, from a tool format and the tools' schemas.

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
_NAMING_KEYS = (*IN_PLACE, "if", "dependencies", "dependentSchemas", "unevaluatedProperties")


def as_enforced(tool: Tool) -> Tool:
    """The tool with the schema that its grammar is made from. The prompt keeps the client's."""
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    if tool.strict:
        try:
            return structs.replace(tool, parameters=rewritten(schema, exact=True, close=True))
        except ChituError as error:
            raise ChituError(f"{error} It is in the strict tool {tool.name}.") from None
    try:
        # A schema allows unlisted keys unless it says not to, but a function has no use for them.
        closed = {"additionalProperties": False} if _lists_every_key(schema) else {}
        return structs.replace(tool, parameters=rewritten(closed | schema, exact=False))
    except (ValueError, TypeError, RecursionError):
        return names_only(tool)


def names_only(tool: Tool) -> Tool:
    """The loosest schema that still lets tags write the arguments."""
    listed = (tool.parameters or {}).get("properties")
    names = dict.fromkeys(listed if isinstance(listed, dict) else (), True)
    return structs.replace(tool, parameters={"type": "object", "properties": names})


def after_trigger(lark: Lark, form: ToolFormat, tools: Sequence[Tool], *, parallel: bool) -> str:
    """Calls to the tools, from just after the format's trigger. See `as_enforced` for the tools."""
    call = lark.one_of(_call(lark, form, tool) for tool in tools)
    opening = lark.markup((form.open + form.call_open).removeprefix(form.trigger))
    others = f"({lark.markup(form.separator + form.call_open)} {call})*" if parallel else ""
    return f"{opening} {call} {others} {lark.markup(form.close)}"


def _call(lark: Lark, form: ToolFormat, tool: Tool) -> str:
    head, tail = form.frame(tool.name)
    schema = (tool.parameters or {}) | {"type": "object"}
    if form.tags:
        arguments = _Tagged(lark, form.tags, schema, strict=bool(tool.strict)).arguments()
    else:
        arguments = lark.json(schema)
    return f"{lark.markup(head)} {arguments} {lark.markup(tail)}"


def _lists_every_key(schema: Schema) -> bool:
    listed, needed = schema.get("properties"), schema.get("required")
    if not isinstance(listed, dict) or schema.keys() & _NAMING_KEYS:
        return False
    return not isinstance(needed, list) or all(str(key) in listed for key in needed)


class _Tagged:
    """One tool's arguments, each in tags."""

    def __init__(self, lark: Lark, tags: Tags, root: Schema, *, strict: bool) -> None:
        self._strict = strict
        self._lark, self._tags, self._root, self._graph = lark, tags, root, Graph(root)

    def arguments(self) -> str:
        ways = [way for way in self._graph.ways(self._root) if "object" in types(way)]
        made = [self._arguments(way) for way in ways]
        if not (possible := [each for each in made if each is not None]):
            raise ChituError("It can't be enforced: no value fits a `required` argument.")
        return (
            possible[0] if len(possible) == 1 else self._lark.rule(*(p or '""' for p in possible))
        )

    def _arguments(self, way: Way) -> str | None:
        if word := next((word for word in _COLLECTIVE if stated(way, word)), None):
            raise ChituError(f"This model's tool format can't be held to a top-level `{word}`.")
        arguments, needed = [], required(way)
        for key in keys(way):
            options = self._graph.ways(member(way, key))
            misread = self._misread(key, options) if self._strict else []
            if values := [value for each in options for value in self._values(key, each, misread)]:
                arguments.append(self._lark.rule(*values) + ("" if key in needed else "?"))
            elif key in needed:
                return None
        return " ".join(arguments)

    def _misread(self, key: str, options: list[Way]) -> list[str]:
        """Strings that the parser would take for values of another type, which might not fit."""
        names = {name for way in options for name in types(way)}
        if self._tags.string != self._tags.json or "string" not in names:
            return []
        read = {branch["type"] for branch in branches(self._root, key)}
        plain = (way for way in options if all(node.keys() <= {"type"} for node in way))
        free = {name for way in plain for name in types(way)}
        return [text for name, text in _LOOKALIKES.items() if name in read - free]

    def _values(self, key: str, way: Way, misread: list[str]) -> list[str]:
        lark, tags, names, values = self._lark, self._tags, types(way), []
        self._graph.spend(20)
        own = [{word: node[word] for word in node if word not in IN_PLACE} for node in way]
        if "string" in names:
            string = standalone({"allOf": [*own, {"type": "string"}]}, self._root)
            if sum(len(node.keys() & _STRING) for node in own) > 1:
                lark.json(string)  # unused, but only JSON's compiler finds demands that conflict
            else:
                lark.count(string)
            opening = lark.markup(tags.open + key + tags.string)
            values.append(f"{opening} {self._string(way, misread)}")
        if others := [name for name in names if name != "string"]:
            value = lark.json(standalone({"allOf": [*own, {"type": others}]}, self._root))
            opening = lark.markup(tags.open + key + tags.json)
            values.append(f"{opening} {value} {lark.markup(tags.close)}")
        return values

    def _string(self, way: Way, misread: list[str]) -> str:
        """An unquoted string, and its closing tag."""
        lark, tags = self._lark, self._tags
        least = int(max([0, *stated(way, "minLength")]))
        most = min(map(int, stated(way, "maxLength")), default="")
        demands = [f"/(?s:.{{{least},{most}}})/"]
        for enum in enums(way):
            demands.append(" | ".join(quote(each) for each in enum if isinstance(each, str)))
        demands += [_matching(pattern) for pattern in stated(way, "pattern") if pattern]
        demands += [regex(FORMATS[name]) for name in stated(way, "format")]
        if len(demands) == 1:  # with more, no string might be left
            demands += [f"~{regex(text)}" for text in misread]
        ends = [tags.close.strip(), *([f"\n{tags.open}"] if tags.close_optional else [])]
        text = lark.without(ends, " & ".join(f"({demand})" for demand in demands))
        return lark.closed(text, tags.close)


def _matching(pattern: str) -> str:
    """A pattern may match anywhere. One anchor, in any alternative, holds them all to that end."""
    bare = re.sub(r"\\.|\[(?:\\.|[^]\\[])*]", "_", pattern)  # without escapes and classes
    inner = (pattern[:-1] if bare.endswith("$") else pattern).removeprefix("^")
    before, after = ("" if anchor in bare else ANY_TEXT for anchor in "^$")
    return f"{before} {regex(inner)} {after}"


# MERGED chitu.text.relaxing
# Finds, by trial, how much of a non-strict tool's schema a grammar can hold it to.
#
# Only llguidance knows all that it can't compile, so the keywords at fault are found by halving.

_TRIALS = 120  # for one request
_SLOW = 24  # the trials that one counts as if it runs out of time
# The keywords that matter most, and seldom fail. They are settled first.
_METADATA = frozenset(
    ("type", "properties", "required", "items", "prefixItems", "$ref", "anyOf", "enum", "const")
) | {"additionalProperties"}
# Without those on the right, these would apply to more than they were meant to.
_REMAINDERS = {"additionalProperties": MAPS, "items": ("prefixItems",)}

_Keyword = tuple[int, str]  # with the id of the schema that has it


def relaxed(tools: Sequence[Tool], attempt: Callable[[list[Tool]], object]) -> list[Tool]:
    """The tools, with strict ones unchanged. `attempt` raises ChituError if some can't be had."""
    loose = iter(_Search(attempt).tools([tool for tool in tools if not tool.strict]))
    return [tool if tool.strict else next(loose) for tool in tools]


class _Search:
    def __init__(self, attempt: Callable[[list[Tool]], object]) -> None:
        self._attempt, self._left = attempt, _TRIALS

    def tools(self, tools: list[Tool]) -> list[Tool]:
        if len(tools) == 1:
            return [self._tool(tools[0])]
        halves = tools[: len(tools) // 2], tools[len(tools) // 2 :]
        works = [self._works(half) for half in halves]  # before a faulty one uses up the trials
        return [
            tool
            for half, whole in zip(halves, works, strict=True)
            for tool in (half if whole else self.tools(half))
        ]

    def _tool(self, tool: Tool) -> Tool:
        nodes = walk(tool.parameters or {})
        every = [(id(node), word) for node in nodes for word in node if word != "$defs"]
        attn_metadata = self._grown(tool, set(), [each for each in every if each[1] in _METADATA])
        if not attn_metadata:
            return names_only(tool)
        details = [each for each in every if each[1] not in _METADATA]
        return _with_only(tool, self._grown(tool, attn_metadata, details))

    def _grown(self, tool: Tool, kept: set[_Keyword], more: list[_Keyword]) -> set[_Keyword]:
        """Adds as many of the keywords as work."""
        if not more or self._left <= 0:
            return kept
        if self._works([_with_only(tool, kept.union(more))]):
            return kept.union(more)
        if not (half := len(more) // 2):
            return kept
        return self._grown(tool, self._grown(tool, kept, more[:half]), more[half:])

    def _works(self, tools: list[Tool]) -> bool:
        if self._left <= 0:
            return False
        try:
            self._attempt(tools)
        except ChituError as error:
            self._left -= _SLOW if TOO_COMPLEX in str(error) else 1
            return False
        self._left -= 1
        return True


def _with_only(tool: Tool, kept: set[_Keyword]) -> Tool:
    def pruned(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        gone = {word for word in node if word != "$defs" and (id(node), word) not in kept}
        gone |= {word for word, others in _REMAINDERS.items() if gone.intersection(others)}
        return mapped({word: node[word] for word in node if word not in gone}, pruned)

    schema = pruned(tool.parameters)
    return structs.replace(tool, parameters=standalone(schema, schema))


# MERGED chitu.text.grammar
# One llguidance grammar for a whole reply: any reasoning, then structured text or tool calls.

_MAX_CHARACTERS = 2**20


class Grammars:
    """Makes grammars that the engine can trust, or raises ChituError. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, eos: Sequence[int]) -> None:
        self._checker = GrammarChecker(tokenizer, eos)

    def compose(
        self, layout: ReplyLayout, structure: StructuredOutputsParams | None, salt: str = ""
    ) -> str:
        """Grammars are cached by their text, salt included, or timing would show who shares one."""
        checked = partial(self._checked, salt)
        if structure and structure.grammar is not None:
            source, fault = self._checker.as_lark(_bounded(structure.grammar))
            _refuse_for(fault)
            structure = StructuredOutputsParams(grammar=source)
        tool_config = layout.tool_config
        offered = (
            (tool_config.required or tool_config.allowed or tool_config.tools)
            if layout.calls
            else ()
        )
        with _reading():
            tools = [as_enforced(tool) for tool in offered]
            structure = structure and _as_enforced(structure)
        try:
            return checked(layout, structure, tools)
        except ChituError:
            if all(tool.strict for tool in tools):
                raise
        # If even this fails, the fault is in something that may not be relaxed.
        loosest = [tool if tool.strict else names_only(tool) for tool in tools]
        grammar = checked(layout, structure, loosest)
        calls = ReplyLayout(calls=layout.calls, tool_config=ToolConfig(required=tuple(tools)))
        with suppress(ChituError):
            tools = relaxed(tools, lambda some: checked(calls, None, some))
            grammar = checked(layout, structure, tools)
        return grammar

    def close(self) -> None:
        self._checker.close()

    def _checked(
        self,
        salt: str,
        layout: ReplyLayout,
        structure: StructuredOutputsParams | None,
        tools: Sequence[Tool],
    ) -> str:
        lark = Lark(self._special)
        with _reading():
            reasoning = _reasoning(lark, layout)
            grammar = lark.finish(f"{reasoning} {_answer(lark, layout, structure, tools)}", salt)
        _refuse_for(self._checker.fault(_bounded(grammar)))
        return grammar

    @cached_property
    def _special(self) -> dict[str, int]:
        return self._checker.special_tokens()


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ChituError(f"The schema can't be read: {error}") from None


def _as_enforced(structure: StructuredOutputsParams) -> StructuredOutputsParams:
    if (schema := structure.json) is None:
        return structure
    if isinstance(schema, str):
        schema = msgspec.json.decode(schema, type=dict[str, Any])
    return StructuredOutputsParams(json=rewritten(schema, exact=True, close=structure.strict))


def _reasoning(lark: Lark, layout: ReplyLayout) -> str:
    if not (form := layout.reasoning):
        return ""
    opening = f'"\\n"? {lark.markup(form.open)}'
    # The parser reads text, so the grammar must also keep a tag from being spelled out.
    rest = lark.closed(lark.without(layout.reasoning_ends), form.close) + " /\\n{0,2}/"
    return f"({opening})? {rest}" if layout.reasoning_open else f"({opening} {rest})?"


def _answer(
    lark: Lark,
    layout: ReplyLayout,
    structure: StructuredOutputsParams | None,
    tools: Sequence[Tool],
) -> str:
    tool_config = layout.tool_config
    if not (form := layout.calls):
        assert structure
        return _structured(lark, structure)
    calls = after_trigger(lark, form, tools, parallel=tool_config.parallel)
    if tool_config.required:
        return f"{lark.markup(form.trigger)} {calls}"
    if structure:
        called = (f"{lark.markup(each)} {calls}" for each in form.triggers)
        return lark.rule(_structured(lark, structure), *called)
    text = lark.without(form.triggers)
    return lark.rule(text, *(f"{lark.closed(text, each)} {calls}" for each in form.triggers))


def _structured(lark: Lark, structure: StructuredOutputsParams) -> str:
    if structure.regex is not None:
        return lark.matching(structure.regex)
    if structure.choice is not None:
        return lark.choice(structure.choice)
    if structure.grammar is not None:
        return lark.embed(structure.grammar)
    return lark.json(structure.json if isinstance(structure.json, dict) else {"type": "object"})


def _bounded(grammar: str) -> str:
    if len(grammar) > _MAX_CHARACTERS:
        raise ChituError(f"The grammar is over {_MAX_CHARACTERS} characters.")
    return grammar


def _refuse_for(fault: str) -> None:
    if fault:
        raise ChituError(f"It can't be enforced: {fault}")
