"""A grammar for valid calls, from a tool format and the tools' schemas."""

import re
from collections.abc import Sequence

from msgspec import structs

from chitu.errors import ChituError
from chitu.text.conversation import Tool
from chitu.text.formats import Tags, ToolFormat
from chitu.text.lark import ANY_TEXT, Lark, quote, regex
from chitu.text.patterns import FORMATS
from chitu.text.schema_graph import (
    IN_PLACE,
    Graph,
    Schema,
    Way,
    enums,
    keys,
    member,
    required,
    stated,
    types,
)
from chitu.text.schema_rewriting import rewritten, standalone
from chitu.text.schemas import branches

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
