"""A grammar for valid calls, from a tool format and the tools' schemas."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from chitu.errors import ChituError
from chitu.text.conversation import Tool
from chitu.text.formats import Tags, ToolFormat
from chitu.text.lark import ANY_TEXT, Lark, quote, regex
from chitu.text.schemas import Schema, branches, has_values

# Keywords that tie arguments, or parts of a string, to each other. Tags can't express them.
_COMBINING = frozenset(
    ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "minProperties", "maxProperties")
) | {"dependencies", "dependentRequired", "dependentSchemas"}


class _Object(Struct):
    properties: dict[str, Any] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)


class _String(Struct, rename="camel"):
    enum: list[Any] | None = None
    const: str | None = None
    pattern: str | None = None
    min_length: Annotated[int, Meta(ge=0)] = 0
    max_length: Annotated[int, Meta(ge=0)] | None = None


def after_trigger(lark: Lark, form: ToolFormat, tools: Sequence[Tool], *, parallel: bool) -> str:
    """Calls to the tools, from just after the format's trigger."""
    call = lark.one_of(_call(lark, form, tool) for tool in tools)
    opening = lark.markup((form.open + form.call_open).removeprefix(form.trigger))
    others = f"({lark.markup(form.separator + form.call_open)} {call})*" if parallel else ""
    return f"{opening} {call} {others} {lark.markup(form.close)}"


def _call(lark: Lark, form: ToolFormat, tool: Tool) -> str:
    head, tail = form.frame(tool.name)
    parameters = tool.parameters or {"properties": {}}
    if form.tags:
        arguments = _tagged(lark, form.tags, parameters)
    else:
        # A schema allows unlisted keys unless it says not to, but a function has no use for them.
        closed = {"additionalProperties": False} if _lists_every_key(parameters) else {}
        arguments = lark.json(closed | parameters | {"type": "object"})
    return f"{lark.markup(head)} {arguments} {lark.markup(tail)}"


def _lists_every_key(parameters: Schema) -> bool:
    stated = msgspec.convert(parameters, _Object)
    elsewhere = parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    unlisted = set(stated.required) - stated.properties.keys()
    return "properties" in parameters and not (elsewhere or unlisted)


def _tagged(lark: Lark, tags: Tags, parameters: Schema) -> str:
    _refuse_combining(parameters)
    stated = msgspec.convert(parameters, _Object)
    definitions = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
    arguments = []
    for key in stated.properties | dict.fromkeys(stated.required):
        values = [
            f"{lark.markup(tags.open + key + tags.string)} {_raw_string(lark, tags, branch)}"
            if branch["type"] == "string"
            else f"{lark.markup(tags.open + key + tags.json)} {lark.json(branch | definitions)} "
            + lark.markup(tags.close)
            for branch in filter(has_values, branches(parameters, key))
        ]
        if not values:
            raise ChituError(f"No value fits the schema of {key!r}.")
        arguments.append(lark.rule(*values) + ("" if key in stated.required else "?"))
    return " ".join(arguments)


def _raw_string(lark: Lark, tags: Tags, schema: Schema) -> str:
    """An unquoted string, and its closing tag."""
    _refuse_combining(schema)
    string = msgspec.convert(schema, _String)
    lark.count(schema)
    longest = "" if string.max_length is None else string.max_length
    demands = [f"/(?s:.{{{string.min_length},{longest}}})/"]
    if (allowed := string.enum if string.const is None else [string.const]) is not None:
        demands.append(" | ".join(quote(each) for each in allowed if isinstance(each, str)))
    if string.pattern:
        demands.append(_matching(string.pattern))
    ends = [tags.close.strip(), *([f"\n{tags.open}"] if tags.close_optional else [])]
    text = lark.without(ends, " & ".join(f"({demand})" for demand in demands))
    return lark.closed(text, tags.close)


def _matching(pattern: str) -> str:
    """A pattern may match anywhere. One anchor, in any alternative, holds them all to that end."""
    bare = re.sub(r"\\.|\[(?:\\.|[^]\\[])*]", "_", pattern)  # without escapes and classes
    inner = (pattern[:-1] if bare.endswith("$") else pattern).removeprefix("^")
    before, after = ("" if anchor in bare else ANY_TEXT for anchor in "^$")
    return f"{before} {regex(inner)} {after}"


def _refuse_combining(schema: Schema) -> None:
    if found := _COMBINING.intersection(schema):
        raise ChituError(f"This model's tool format can't be held to {min(found)} here.")
