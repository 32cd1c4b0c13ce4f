"""What a tool's JSON schema says about an argument, for formats that write strings unquoted."""

from collections.abc import Mapping
from typing import Any

import msgspec

Schema = dict[str, Any]

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
NOT_STRING = frozenset(_TYPES.values()) - {"string"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's templates print these


def branches(parameters: Schema, key: str) -> list[Schema]:
    """An argument's schema as alternatives of one `type` each. Any nonsense in it is tolerated."""
    found: list[Schema] = []
    followed: set[str] = set()
    pending = [_at(parameters, ["properties", key])]
    while pending:
        schema = dict(pending.pop())
        if isinstance(ref := schema.pop("$ref", None), str):
            if ref not in followed:
                followed.add(ref)
                pending.append(schema | _at(parameters, ref.split("/")[1:]))
        elif isinstance(options := schema.pop("anyOf", None) or schema.pop("oneOf", None), list):
            pending += [schema | option for option in options if isinstance(option, dict)]
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            del schema["allOf"]  # an old way to put a description beside a $ref
            pending.append(schema | _at(parts[0], []))
        else:
            found += [schema | {"type": name} for name in _type_names(schema)]
    return found


def read_value(text: str, types: frozenset[str]) -> object:
    """What unquoted text means. It stays a string unless it is JSON of one of the other types."""
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    name = _TYPES[type(value)]
    fits = name in types - {"string"} or (name == "integer" and "number" in types)
    return value if fits or "string" not in types else text


def _at(node: object, path: list[str]) -> Schema:
    for name in path:
        node = node.get(name) if isinstance(node, Mapping) else None
    return node if isinstance(node, dict) else {}


def _type_names(schema: Schema) -> list[str]:
    stated = schema.get("type")
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if stated:
        return [str(name) for name in (stated if isinstance(stated, list) else [stated])]
    if isinstance(values, list):
        return [name for kind, name in _TYPES.items() if kind in map(type, values)]
    return list(_TYPES.values())
