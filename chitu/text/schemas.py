"""Reads a JSON schema: where its references lead, and which of its parts apply to one value."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import combinations
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import msgspec

# MERGED chitu.text.schema_graph
# Reads a JSON schema: where its references lead, and which of its parts apply to one value.

Schema = dict[str, Any]
Way = list[Schema]  # one way to fit a schema: the value fits all of these, apart from IN_PLACE

IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf")
TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Only these hold schemas. The keys of a map are names, and `const` and its like hold data.
MAPS = ("properties", "patternProperties")
LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
SINGLES = ("additionalProperties", "items")


def walk(root: Schema) -> list[Schema]:
    """Every schema in it, each before those that it holds."""
    found = [root]
    for node in found:
        for keyword, value in node.items():
            if keyword in (*MAPS, "$defs", "definitions") and isinstance(value, dict):
                found += _schemas(value.values())
            elif keyword in LISTS + SINGLES:
                found += _schemas(value if isinstance(value, list | tuple) else [value])
    return found


def mapped(node: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy with each schema that it directly holds changed."""
    copy = dict(node)
    for keyword, value in node.items():
        if keyword in (*MAPS, "$defs"):
            copy[keyword] = {name: change(each) for name, each in value.items()}
        elif keyword in LISTS:
            copy[keyword] = [change(each) for each in value]
        elif keyword in SINGLES:
            copy[keyword] = change(value)
    return copy


def stated(way: Way, keyword: str) -> list[Any]:
    return [node[keyword] for node in way if keyword in node]


def required(way: Way) -> dict[str, None]:
    return {key: None for keys in stated(way, "required") for key in keys}


def keys(way: Way) -> list[str]:
    """Those that it names, in order."""
    return list({key: None for each in stated(way, "properties") for key in each} | required(way))


def member(way: Way, key: str) -> Schema:
    """What the key's value must fit. Patterns are left out, as a client's could run for ever."""
    parts = []
    for node in way:
        if key in node.get("properties", ()):
            parts.append(node["properties"][key])
        elif "additionalProperties" in node and "patternProperties" not in node:
            parts.append(node["additionalProperties"])
    return {"allOf": parts}


def enums(way: Way) -> list[list[Any]]:
    return stated(way, "enum") + [[value] for value in stated(way, "const")]


def types(way: Way) -> list[str]:
    """Those that a value may have. Here a `number` is one that is not an `integer`."""
    allowed = [set(map(type_of, enum)) for enum in enums(way)]
    for names in stated(way, "type"):
        listed = {names} if isinstance(names, str) else set(names)
        allowed.append(listed | {"integer"} if "number" in listed else listed)
    return [name for name in TYPES.values() if all(name in each for each in allowed)]


def type_of(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return next((name for kind, name in TYPES.items() if isinstance(value, kind)), "array")


class Graph:
    """Alternatives multiply, so it raises ValueError after a bounded amount of work."""

    def __init__(self, root: Schema, work: int = 500_000) -> None:
        self._root, self._work = root, work

    def spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise ValueError("its allOf, anyOf and oneOf combine in too many ways.")

    def target(self, node: Schema) -> Any:
        """What its `$ref` names, or None."""
        bases, named = self._index
        address = _joined(bases.get(id(node), bases[id(self._root)]), str(node["$ref"]))
        if address in named:
            return named[address]
        document, pointer = urldefrag(address)
        found: Any = named.get(document) if pointer[:1] in ("", "/") else None
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(found, list | tuple) and step.isdecimal() and int(step) < len(found):
                found = found[int(step)]
            elif isinstance(found, dict):
                found = found.get(step.replace("~1", "/").replace("~0", "~"))
            else:
                return None
        return found if isinstance(found, dict | bool) else None

    def ways(self, schema: object, within: tuple[int, ...] = ()) -> list[Way]:
        """A `oneOf` is read as an `anyOf`. What is no schema, or is just itself, has no way."""
        self.spend(1)
        if not isinstance(schema, dict) or id(schema) in within:
            return [[]] if schema is True else []
        choices = [[self.target(schema)]] if "$ref" in schema else []
        choices += [[part] for part in schema.get("allOf", ())]
        choices += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        ways = [[schema] if schema.keys() - {"$ref", "allOf", "anyOf"} else []]
        for options in choices:
            more = [way for each in options for way in self.ways(each, (*within, id(schema)))]
            self.spend(len(more) * _size(ways) + len(ways) * (len(more) + _size(more)))
            ways = [way + other for way in ways for other in more]
        return ways

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[str, Schema]]:
        """Each schema's base address, and the schemas that have an address of their own."""
        naming = "id" if "draft-04" in str(self._root.get("$schema")) else "$id"
        bases: dict[int, str] = {}
        named = {"": self._root}
        for node in walk(self._root):
            base = bases.setdefault(id(node), "")
            if isinstance(name := node.get(naming), str):
                address = _joined(base, name).removesuffix("#")
                named.setdefault(address, node)
                inner = walk(node)
                self.spend(len(inner))
                base = urldefrag(address).url
                bases |= dict.fromkeys(map(id, inner), base)
            if "$anchor" in node:
                named[f"{base}#{node['$anchor']}"] = node
        return bases, named


def _schemas(values: Iterable[object]) -> Iterator[Schema]:
    return (value for value in values if isinstance(value, dict))


def _size(ways: list[Way]) -> int:
    return sum(map(len, ways))


def _joined(base: str, reference: str) -> str:
    """`urljoin` would lose a base such as `urn:a`."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)


# MERGED chitu.text.schemas
# What a tool's JSON schema says about an argument, for formats that write strings unquoted.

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
        return [{"type": name} for way in values for name in types(way)]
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


# MERGED chitu.text.schema_overlap
# A grammar can't count how many options a value fits, so a `oneOf` must never fit twice.

_DEPTH = 4  # of the objects in which a tag is looked for


def separation(graph: Graph, node: Schema) -> Schema | None:
    """What a value must also fit, so that it fits one option at most. None if nothing is found."""
    shared = {keyword: value for keyword, value in node.items() if keyword != "oneOf"}
    options = [graph.ways({"allOf": [shared, option]}) for option in node["oneOf"]]
    if _apart(graph, options):
        return {}
    # A union's tag is optional where it has a default.
    tags = keys(next((way for ways in options for way in ways if "object" in types(way)), []))
    for typed in ({}, {"type": "object"}):
        for tag in tags:
            demand = {"required": [tag], **typed}
            if _apart(graph, [[[*way, demand] for way in ways] for ways in options]):
                return demand
    return {} if all(_apart(graph, list(pair)) for pair in combinations(options, 2)) else None


def _apart(graph: Graph, options: list[list[Way]], depth: int = 0) -> bool:
    """Whether it is certain that no value fits two of them."""
    graph.spend(sum(4 + sum(map(len, enums(way))) for ways in options for way in ways))
    typed = [[(way, types(way)) for way in ways] for ways in options]
    for name in TYPES.values():
        fitting = ([way for way, names in option if name in names] for option in typed)
        if len(rivals := list(filter(None, fitting))) > 1 and not (
            _tagged(graph, rivals, depth) if name == "object" else _listed(rivals, name)
        ):
            return False
    return True


def _listed(rivals: list[list[Way]], name: str) -> bool:
    if name == "array" or not all(enums(way) for ways in rivals for way in ways):
        return False
    values = [
        {value for way in ways for value in min(enums(way), key=len) if type_of(value) == name}
        for ways in rivals
    ]
    return sum(map(len, values)) == len(set().union(*values))


def _tagged(graph: Graph, rivals: list[list[Way]], depth: int) -> bool:
    """Of any two, one must have the key, so one of them all may leave it out."""
    needs = [[required(way) for way in ways] for ways in rivals]
    for key in needs[0][0] | needs[1][0] if depth < _DEPTH else ():
        graph.spend(sum(map(len, needs)))
        if sum(any(key not in each for each in need) for need in needs) <= 1:
            values = [graph.ways({"anyOf": [member(way, key) for way in ways]}) for ways in rivals]
            if _apart(graph, values, depth + 1):
                return True
    return False
