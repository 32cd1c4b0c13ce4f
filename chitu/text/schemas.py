"""What a tool's JSON schema says about an argument, for formats that write strings unquoted."""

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
_MAX_BRANCHES = 256  # nested alternatives multiply
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's templates print these


def branches(parameters: Schema, key: str) -> list[Schema]:
    """An argument's schema as alternatives of one `type` each. Nonsense yields none."""
    found: list[Schema] = []
    followed: set[str] = set()
    stated = _at(parameters, ["properties", key])
    pending = _merged({}, [{} if stated is None else stated])
    while pending and len(found) < _MAX_BRANCHES:
        schema = pending.pop()
        if "$ref" in schema:
            if (ref := str(schema.pop("$ref"))) not in followed and ref.startswith("#/"):
                followed.add(ref)
                pending += _merged(schema, [_at(parameters, ref.split("/")[1:])])
        elif options := schema.pop("anyOf", None) or schema.pop("oneOf", None):
            pending += _merged(schema, options)
        elif isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            del schema["allOf"]  # an old way to put a description beside a $ref
            pending += _merged(schema, parts)
        else:
            found += [schema | {"type": name} for name in _type_names(schema)]
    return found


def has_values(branch: Schema) -> bool:
    """An enum need not have a member of every type that its schema lists."""
    stated: Schema = {key: branch[key] for key in ("const", "enum") if key in branch}
    names, kind = set(_type_names(stated)), branch["type"]
    numbers = {"integer", "number"}
    return not stated or bool(names & (numbers if kind in numbers else {kind}))


def read_value(text: str, types: frozenset[str]) -> object:
    """What unquoted text means. It stays a string unless it is JSON of one of the other types."""
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    name = _TYPES[type(value)]
    fits = name in types - {"string"} or (name == "integer" and "number" in types)
    return value if fits or "string" not in types else text


def _at(node: object, path: list[str]) -> object:
    for name in path:
        node = node.get(name) if isinstance(node, dict) else None
    return node


def _merged(shared: Schema, options: object) -> list[Schema]:
    """The schema `true` allows anything, and `false` nothing."""
    listed = options if isinstance(options, list) else []
    schemas: list[object] = [{} if option is True else option for option in listed]
    return [shared | schema for schema in schemas if isinstance(schema, dict)]


def _type_names(schema: Schema) -> list[str]:
    stated = schema.get("type")
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if stated:
        return [str(name) for name in (stated if isinstance(stated, list) else [stated])]
    if isinstance(values, list):
        return [name for kind, name in _TYPES.items() if kind in map(type, values)]
    return list(_TYPES.values())
