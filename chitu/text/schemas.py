"""What a tool's JSON schema says about an argument, for formats that write strings unquoted."""

import msgspec

from chitu.text import schema_graph
from chitu.text.schema_graph import TYPES, Graph, Schema, member

__all__ = ["NOT_STRING", "Schema", "branches", "read_value"]

NOT_STRING = frozenset(TYPES.values()) - {"string"}
_WORK = 20_000  # a stream waits for it
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's templates print these


def branches(parameters: Schema, key: str) -> list[Schema]:
    """An argument's schema as alternatives of one `type` each. Nonsense yields none."""
    graph = Graph(parameters, _WORK)
    try:
        ways = graph.ways(parameters)
        naming = [way for way in ways if any(key in each.get("properties", ()) for each in way)]
        values = graph.ways({"anyOf": [member(way, key) for way in naming or ways]})
        return [{"type": name} for way in values for name in schema_graph.types(way)]
    except (ValueError, TypeError, RecursionError):
        return []


def read_value(text: str, types: frozenset[str]) -> object:
    """What unquoted text means. It stays a string unless it is JSON of one of the other types."""
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    name = TYPES[type(value)]
    fits = name in types - {"string"} or (name == "integer" and "number" in types)
    return value if fits or "string" not in types else text
