"""Analyses JSON schemas, without changing them.

It tells where references lead, which parts apply to one value, whether the options of a `oneOf`
can overlap, and how much text a schema or a regex can dictate.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import combinations
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import msgspec

Schema = dict[str, Any]
# One way to match a schema, with an option chosen from each `anyOf`. The value matches every
# schema in the list, ignoring their IN_PLACE keywords.
Variant = list[Schema]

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
NOT_STRING = frozenset(TYPES.values()) - {"string"}
_ARGUMENT_WORK = 20_000  # small, because a streaming reply waits for it
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's templates print these
_TAG_DEPTH = 4  # of the objects in which a tag is looked for

# For FastForwardEstimator.
_ESTIMATE_WORK = 500_000  # for all of one grammar, in about a microsecond each
_PUNCTUATION = 8  # around a value or a key; also enough for `false`
_FORMAT = 64  # a UUID or a time
_LITERALS = ("const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Complements and conditions, whose shortest text can be far longer than anything that they state.
_OPAQUE = frozenset(("patternProperties", "propertyNames", "not", "if", "contains", "$dynamicRef"))
_FLAGS = frozenset(("whitespace_flexible", "coerce_one_of", "lenient"))
_REGEX_TOKEN = re.compile(
    r"""\{(?P<least>\d+)(?:,(?P<most>\d*))?\}
    | (?P<open>\((?:\?[imsuUR-]*:|\?P?<\w+>|(?!\?)))
    | \(\?[imsuUR-]+\)
    | \[\^?+\]?+(?:\\.|\[:\^?[a-z]+:\]|[^][\\])*+\]
    | \\[pPxuU]\{[\w=]*\} | \\.
    | (?P<unknown>[{(\[\\]) | .""",
    re.VERBOSE | re.DOTALL,
)


class SchemaGraph:
    """Follows references. Variants multiply, so it raises ValueError after a bounded `work`."""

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

    def variants(self, schema: object, within: tuple[int, ...] = ()) -> list[Variant]:
        """A `oneOf` is read as an `anyOf`. An invalid or purely circular schema has none."""
        self.spend(1)
        if not isinstance(schema, dict) or id(schema) in within:
            return [[]] if schema is True else []
        choices = [[self.target(schema)]] if "$ref" in schema else []
        choices += [[part] for part in schema.get("allOf", ())]
        choices += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        variants = [[schema] if schema.keys() - {"$ref", "allOf", "anyOf"} else []]
        for options in choices:
            more = [
                variant
                for each in options
                for variant in self.variants(each, (*within, id(schema)))
            ]
            self.spend(len(more) * _size(variants) + len(variants) * (len(more) + _size(more)))
            variants = [variant + other for variant in variants for other in more]
        return variants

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


def stated(variant: Variant, keyword: str) -> list[Any]:
    return [node[keyword] for node in variant if keyword in node]


def required(variant: Variant) -> dict[str, None]:
    return {key: None for keys in stated(variant, "required") for key in keys}


def keys(variant: Variant) -> list[str]:
    """The object keys that it names, in order."""
    return list(
        {key: None for each in stated(variant, "properties") for key in each} | required(variant)
    )


def member(variant: Variant, key: str) -> Schema:
    """What the key's value must fit. Patterns are left out, as a client's could run for ever."""
    parts = []
    for node in variant:
        if key in node.get("properties", ()):
            parts.append(node["properties"][key])
        elif "additionalProperties" in node and "patternProperties" not in node:
            parts.append(node["additionalProperties"])
    return {"allOf": parts}


def enums(variant: Variant) -> list[list[Any]]:
    return stated(variant, "enum") + [[value] for value in stated(variant, "const")]


def types(variant: Variant) -> list[str]:
    """The types that a value may have. Here a `number` is one that is not an `integer`."""
    allowed = [set(map(type_of, enum)) for enum in enums(variant)]
    for names in stated(variant, "type"):
        listed = {names} if isinstance(names, str) else set(names)
        allowed.append(listed | {"integer"} if "number" in listed else listed)
    return [name for name in TYPES.values() if all(name in each for each in allowed)]


def type_of(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return next((name for kind, name in TYPES.items() if isinstance(value, kind)), "array")


def _schemas(values: Iterable[object]) -> Iterator[Schema]:
    return (value for value in values if isinstance(value, dict))


def _size(variants: list[Variant]) -> int:
    return sum(map(len, variants))


def _joined(base: str, reference: str) -> str:
    """`urljoin` would lose a base such as `urn:a`."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def argument_types(parameters: Schema, key: str) -> frozenset[str]:
    """The types that a tool's argument may have. An invalid schema gives none."""
    graph = SchemaGraph(parameters, _ARGUMENT_WORK)
    try:
        variants = graph.variants(parameters)
        naming = [v for v in variants if any(key in node.get("properties", ()) for node in v)]
        values = graph.variants({"anyOf": [member(variant, key) for variant in naming or variants]})
        return frozenset(name for variant in values for name in types(variant))
    except (ValueError, TypeError, RecursionError):
        return frozenset()


def read_value(text: str, types: frozenset[str]) -> object:
    """What unquoted text means. It stays a string unless it is JSON of one of the other types."""
    try:
        value = msgspec.json.decode(_PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    name = TYPES[type(value)]
    fits = name in types - {"string"} or (name == "integer" and "number" in types)
    return value if fits or "string" not in types else text


def discriminator(graph: SchemaGraph, node: Schema) -> Schema | None:
    """An extra schema under which a value matches at most one option of a `oneOf`, or None.

    A grammar can't count the options that match, so they must be disjoint.
    """
    shared = {keyword: value for keyword, value in node.items() if keyword != "oneOf"}
    options = [graph.variants({"allOf": [shared, option]}) for option in node["oneOf"]]
    if _disjoint(graph, options):
        return {}
    # A union's tag is optional where it has a default.
    tags = keys(
        next(
            (variant for variants in options for variant in variants if "object" in types(variant)),
            [],
        )
    )
    for typed in ({}, {"type": "object"}):
        for tag in tags:
            demand = {"required": [tag], **typed}
            if _disjoint(
                graph, [[[*variant, demand] for variant in variants] for variants in options]
            ):
                return demand
    return {} if all(_disjoint(graph, list(pair)) for pair in combinations(options, 2)) else None


def _disjoint(graph: SchemaGraph, options: list[list[Variant]], depth: int = 0) -> bool:
    """Whether it is certain that no value fits two of them."""
    graph.spend(
        sum(4 + sum(map(len, enums(variant))) for variants in options for variant in variants)
    )
    typed = [[(variant, types(variant)) for variant in variants] for variants in options]
    for name in TYPES.values():
        matching = ([variant for variant, names in option if name in names] for option in typed)
        if len(candidates := list(filter(None, matching))) > 1 and not (
            _tagged(graph, candidates, depth) if name == "object" else _listed(candidates, name)
        ):
            return False
    return True


def _listed(candidates: list[list[Variant]], name: str) -> bool:
    if name == "array" or not all(
        enums(variant) for variants in candidates for variant in variants
    ):
        return False
    values = [
        {
            value
            for variant in variants
            for value in min(enums(variant), key=len)
            if type_of(value) == name
        }
        for variants in candidates
    ]
    return sum(map(len, values)) == len(set().union(*values))


def _tagged(graph: SchemaGraph, candidates: list[list[Variant]], depth: int) -> bool:
    """Of any two, one must have the key, so one of them all may leave it out."""
    needs = [[required(variant) for variant in variants] for variants in candidates]
    for key in needs[0][0] | needs[1][0] if depth < _TAG_DEPTH else ():
        graph.spend(sum(map(len, needs)))
        if sum(any(key not in each for each in need) for need in needs) <= 1:
            values = [
                graph.variants({"anyOf": [member(variant, key) for variant in variants]})
                for variants in candidates
            ]
            if _disjoint(graph, values, depth + 1):
                return True
    return False


class _UnboundedError(Exception):
    pass


class FastForwardEstimator:
    """Overestimates how much text the parts of one grammar can dictate at once.

    llguidance fast-forwards over all such text in one call, with no limit. That text is no longer
    than the shortest way to finish from where it begins, so a bound on that will do. Whatever
    can't be analysed quickly counts as infinite.
    """

    def __init__(self) -> None:
        self._work = 0

    def regex(self, pattern: str) -> float:
        try:
            self.spend(len(pattern))
            return _regex_size(pattern, states=False)
        except _UnboundedError:
            return math.inf

    def schema(self, schema: Schema) -> float:
        try:
            return _SchemaEstimate(schema, self).longest()
        except (_UnboundedError, RecursionError):
            return math.inf
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
            return math.inf  # llguidance has better errors for a broken schema

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _ESTIMATE_WORK:
            raise _UnboundedError


class _SchemaEstimate:
    """Pools all that may apply to one value, as a count in one branch multiplies another."""

    def __init__(self, root: Schema, estimator: FastForwardEstimator) -> None:
        self._root, self._spend = root, estimator.spend
        self._sizes: dict[frozenset[int], float] = {}
        self._separate = [[root]]  # values with a choice on each side
        self._refers = self._rebased = False

    def longest(self) -> float:
        # Other options hold regexes, and a greedy one can be forced for ever.
        for option, value in self._root.get("x-guidance", {}).items():
            if option not in _FLAGS and value not in (",", ", ", ":", ": "):
                raise _UnboundedError
        longest = 0.0
        while self._separate:
            longest = max(longest, self._size(self._separate.pop()))
        return math.inf if self._refers and self._rebased else longest

    def _size(self, schemas: Iterable[Any]) -> float:
        pool = self._pool(schemas)
        if (key := frozenset(pool)) not in self._sizes:
            self._sizes[key] = math.inf  # for a cycle, which can pile up a forced tail
            nodes = list(pool.values())
            parts = self._scalar(nodes) + self._array(nodes) + self._object(nodes)
            self._sizes[key] = _PUNCTUATION + parts
        return self._sizes[key]

    def _pool(self, schemas: Iterable[Any]) -> dict[int, Schema]:
        pool: dict[int, Schema] = {}
        waiting = list(schemas)
        while waiting:
            self._spend(20)
            if isinstance(node := waiting.pop(), bool) or id(node) in pool:
                continue
            if any(keyword in node for keyword in _OPAQUE):
                raise _UnboundedError
            pool[id(node)] = self._entered(node)
            for keyword in ("allOf", "anyOf", "oneOf"):
                waiting += node.get(keyword, ())
            if "$ref" in node:
                waiting.append(self._target(node["$ref"]))
        return pool

    def _target(self, reference: str) -> Any:
        self._spend(len(reference))
        base, *path = reference.split("/")
        if base != "#" or "%" in reference:
            raise _UnboundedError
        self._refers, node = True, self._root
        for step in path:
            name: Any = step.replace("~1", "/").replace("~0", "~")
            node = self._entered(node)[name] if isinstance(node, dict) else node[int(name)]
        return node

    def _entered(self, node: Schema) -> Schema:
        """An inner id changes what references mean."""
        if node is not self._root:
            self._rebased |= any(isinstance(node.get(key), str) for key in ("$id", "id"))
        return node

    def _scalar(self, nodes: Variant) -> float:
        values = [value for keyword in _LITERALS for value in stated(nodes, keyword)]
        values += [value for enum in stated(nodes, "enum") for value in enum]
        size = max(map(self._written, values), default=0) + _greatest(nodes, "minLength")
        size += _FORMAT * bool(stated(nodes, "format"))
        if patterns := set(stated(nodes, "pattern")):
            self._spend(sum(map(len, patterns)))
            # To match several at once can take a step for each combination of their states.
            size += math.prod(2 + _regex_size(each, states=len(patterns) > 1) for each in patterns)
        return size

    def _written(self, value: object) -> int:
        text = json.dumps(value, ensure_ascii=False)
        self._spend(4 + len(text) // 16)
        return len(text) + sum(map(int, re.findall(r"\de[+-](\d{1,3})", text)))  # in full digits

    def _array(self, nodes: Variant) -> float:
        given = [
            each
            for keyword in ("items", "prefixItems", "additionalItems")
            for each in stated(nodes, keyword)
        ]
        tuples = [each for each in given if isinstance(each, list | tuple)]
        items = [each for each in given if isinstance(each, dict)]
        least = _greatest(nodes, "minItems")
        if least or tuples or stated(nodes, "maxItems"):
            return max(least, 1) * self._size(items + [item for each in tuples for item in each])
        if items:
            self._separate.append(items)
        return 0

    def _object(self, nodes: Variant) -> float:
        required = [key for keys in stated(nodes, "required") for key in keys]
        self._spend(len(required))
        listed: dict[str, list[Any]] = {key: [] for key in required}
        for properties in stated(nodes, "properties"):
            for key, schema in properties.items():
                listed.setdefault(key, []).append(schema)
        others = [each for each in stated(nodes, "additionalProperties") if isinstance(each, dict)]
        sizes = {
            key: self._written(key) + self._size(each + others) for key, each in listed.items()
        }
        needed = sum(sizes.pop(key, 0) for key in required)
        optional = max([self._size(others) if others else 0, *sizes.values()])
        return needed + optional * max(_greatest(nodes, "minProperties"), 1)


def _greatest(nodes: Variant, keyword: str) -> float:
    return max([0.0, *map(float, stated(nodes, keyword))])


def _regex_size(pattern: str, *, states: bool) -> float:
    """The longest that a shortest way to finish can be, or else the states of its automaton."""
    outer: list[tuple[float, float]] = []
    branches = before = last = 0.0  # the earlier alternatives, and this one up to its last atom

    def group() -> float:
        return branches + before + last if states else max(branches, before + last)

    for piece in _REGEX_TOKEN.finditer(pattern):
        if piece["unknown"] or (piece[0] == ")" and not outer):
            raise _UnboundedError
        if piece["least"]:
            count = float((states and piece["most"]) or piece["least"])
            last = max(last, 1) * max(count, 1)
        elif piece["open"]:
            outer.append((branches, before + last))
            branches = before = last = 0
        elif piece[0] == ")":
            last = group()
            branches, before = outer.pop()
        elif piece[0] == "|":
            branches, before, last = group(), 0, 0
        elif piece[0] not in ("*", "+", "?"):
            before, last = before + last, 1
    return math.inf if outer else group()
