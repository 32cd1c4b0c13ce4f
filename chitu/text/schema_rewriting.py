"""Rewrites a client's JSON schema in the keywords that llguidance enforces.

The result has no annotations and no `oneOf`, and each reference in it names one of its `$defs`.
"""

from contextlib import suppress
from typing import Any

from chitu.errors import ChituError
from chitu.text.patterns import FORMATS, without_look_around
from chitu.text.schema_graph import (
    IN_PLACE,
    LISTS,
    MAPS,
    SINGLES,
    TYPES,
    Graph,
    Schema,
    Way,
    enums,
    mapped,
    stated,
    types,
    walk,
)
from chitu.text.schema_merging import merged
from chitu.text.schema_overlap import separation

_LIST, _NUMBER = (list, tuple), (int, float)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_SHAPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(MAPS, (dict,)),
    **dict.fromkeys((*LISTS, "enum", "required"), _LIST),
    **dict.fromkeys(SINGLES, (dict, bool)),
    **dict.fromkeys((*_COUNTS, *_BOUNDS, "multipleOf"), _NUMBER),
    **dict.fromkeys(("$ref", "pattern"), (str,)),
    "type": (str, *_LIST),
    "const": (object,),
}
# What no grammar here enforces, each with the values that demand nothing.
_LACKING: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("not", "uniqueItems"), (False,)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef"), ()),
}
_GREATEST = 9 * 10**18  # llguidance writes a bound out as a 64-bit integer


def rewritten(schema: Schema, *, exact: bool, close: bool = False) -> Schema:
    """If `exact`, what can't be enforced raises ChituError. Otherwise it is left out."""
    options = schema.get("x-guidance", {})
    flags = options if isinstance(options, dict) else {}
    rewriter = _Rewriter(schema, exact and not flags.get("lenient"))
    result = rewriter.finish()
    # llguidance can't join a demand to a reference that is recursive.
    if rewriter.separate(result, coerce=bool(flags.get("coerce_one_of"))) or close:
        result = merged(result, close=close)
    return standalone(result, result) | ({"x-guidance": options} if options != {} else {})


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of a rewritten schema, with just the definitions that it needs."""
    part = {keyword: value for keyword, value in part.items() if keyword != "$defs"}
    definitions: Schema = {}
    nodes = walk(part)
    for node in nodes:
        if "$ref" in node and (name := node["$ref"].rpartition("/")[2]) not in definitions:
            definitions[name] = found = root["$defs"][name]
            nodes += walk(found) if isinstance(found, dict) else []
    return part | {"$defs": definitions} if definitions else part


class _Rewriter:
    def __init__(self, root: Schema, exact: bool) -> None:
        self._root, self._graph, self._exact = root, Graph(root), exact
        self._names: dict[int, int] = {}
        self._referred: list[Any] = []

    def finish(self) -> Schema:
        top = self._schema(self._root)
        # The list grows as it is read, which keeps a chain of references off the stack.
        definitions = {str(n): self._schema(each) for n, each in enumerate(self._referred)}
        return (top if isinstance(top, dict) else {"allOf": [top]}) | {"$defs": definitions}

    def separate(self, root: Schema, *, coerce: bool) -> bool:
        """Makes each `oneOf` an `anyOf`, and tells whether that took any new demand."""
        graph, demanded = Graph(root), False
        for node in reversed(walk(root)):
            if "oneOf" not in node:
                continue
            demand = None
            with suppress(ValueError):
                demand = {} if coerce else separation(graph, node)
            if demand is None:
                self._lack("oneOf", "has options that may overlap. Use anyOf")
            elif demand:
                demanded = True
                _add(node, demand)
            _add(node, {"anyOf": node.pop("oneOf")})
        return demanded

    def _lack(self, keyword: str, why: str = "is not supported") -> None:
        if self._exact:
            raise ChituError(f"It can't be enforced: the schema's `{keyword}` {why}.")

    def _schema(self, given: object) -> Any:
        if not isinstance(given, dict):
            if not isinstance(given, bool) and self._exact:
                raise ValueError("a schema must be an object, true or false.")
            return given is not False
        if given.get("not") in (True, {}):  # Zod's `never` and `undefined`
            return False
        source = _modern(given)
        for keyword in sorted(source.keys() & _LACKING.keys()):
            if source[keyword] not in _LACKING[keyword]:
                self._lack(keyword)
        node = mapped(self._enforced(source), self._schema)
        if "$ref" in node:
            self._refer(node, self._graph.target(given))
        if "pattern" in node:
            patterns, exact = without_look_around(node.pop("pattern"))
            if not exact:
                self._lack("pattern", "has look-around, a word boundary or a back-reference")
            for pattern in patterns:
                _add(node, {"pattern": pattern})
        # It comes after the pattern, so it is the one to go if the two contradict each other.
        if isinstance(name := source.get("format"), str) and name in FORMATS:
            node["format"] = name
        for keyword, sign in _BOUNDS.items():
            if node.get(keyword, 0) * sign > _GREATEST:
                del node[keyword]
                node |= {keyword: sign * _GREATEST} if self._exact else {}
        if "propertyNames" in source:
            self._name_keys(node, source["propertyNames"])
        return node

    def _enforced(self, source: Schema) -> Schema:
        node = {}
        for keyword in filter(_SHAPES.__contains__, source):
            if _well_formed(keyword, source[keyword]):
                node[keyword] = source[keyword]
            else:
                self._lack(keyword, "is not valid")
        return node

    def _refer(self, node: Schema, target: object) -> None:
        if target is None:
            self._lack("$ref", f"leads nowhere: {node.pop('$ref')[:200]}")
            return
        if id(target) not in self._names:
            self._names[id(target)] = len(self._referred)
            self._referred.append(target)
        node["$ref"] = f"#/$defs/{self._names[id(target)]}"

    def _name_keys(self, node: Schema, names: object) -> None:
        """Says what `propertyNames` does with `properties` or `patternProperties`."""
        ways = [way for way in self._graph.ways(names) if "string" in types(way)]
        demands = [_key_patterns(way) for way in ways]
        if any("oneOf" in each for way in ways for each in way):
            self._lack("propertyNames", "has a oneOf. Use anyOf")
        if any(not enums(way) and each == [] for way, each in zip(ways, demands, strict=True)):
            return
        values = node.get("additionalProperties", True)
        if None in demands or "patternProperties" in node:
            self._lack("propertyNames")
        elif all(map(enums, ways)) and not any(demands):
            allowed = dict.fromkeys(key for way in ways for key in _strings(way))
            listed = node.get("properties", {})
            node["properties"] = {key: listed[key] for key in listed if key in allowed}
            # Each key gets a copy in the grammar, and nested copies multiply.
            self._graph.spend(len(allowed) * len(walk({"items": values})))
            node["properties"] |= {key: values for key in allowed if key not in listed}
            node["additionalProperties"] = False
        elif node.get("properties") or any(map(enums, ways)):
            self._lack("propertyNames")
        else:
            if any(len(each) > 1 for each in demands if each):
                self._lack("propertyNames", "makes more than one demand of a key")
            pattern = "|".join(each[0] for each in demands if each)
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}


def _add(node: Schema, demand: Schema) -> None:
    if node.keys() & demand.keys():
        node.setdefault("allOf", []).append(demand)
    else:
        node |= demand


def _modern(given: Schema) -> Schema:
    """With old drafts' spellings renewed, and without what other keywords make idle."""
    node = dict(given)
    if isinstance(node.get("items"), _LIST):
        node |= {"prefixItems": node["items"], "items": node.get("additionalItems", True)}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if not node.keys() & {"then", "else"}:
        node.pop("if", None)
    if node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if "unevaluatedProperties" in node and not node.keys() & {*IN_PLACE, "if", "dependentSchemas"}:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    return node


def _well_formed(keyword: str, value: Any) -> bool:
    listed = value if isinstance(value, list | tuple) else [value]
    if keyword == "type":
        return all(name in TYPES.values() for name in listed)
    named = keyword != "required" or all(isinstance(key, str) for key in listed)
    return named and isinstance(value, _SHAPES[keyword])


def _strings(way: Way) -> list[str]:
    first, *others = ([each for each in enum if isinstance(each, str)] for enum in enums(way))
    common = set(first).intersection(*others)
    return [each for each in first if each in common]


def _key_patterns(way: Way) -> list[str] | None:
    """All that it demands of a string, but for its enums. None if patterns can't say it."""
    if any(node.keys() & {"not", "if", "$dynamicRef", "$recursiveRef"} for node in way):
        return None
    patterns = []
    for pattern in stated(way, "pattern"):
        plain, exact = without_look_around(pattern)
        if not exact:
            return None
        patterns += [each for each in plain if each not in ("", ".*")]
    patterns += [f"^{FORMATS[name]}$" for name in stated(way, "format") if name in FORMATS]
    least, most = max([0, *stated(way, "minLength")]), min(stated(way, "maxLength"), default="")
    return patterns + ([rf"^[\s\S]{{{least},{most}}}$"] if least or most != "" else [])
