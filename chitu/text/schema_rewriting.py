"""Rewrites a client's JSON schema in the keywords and regexes that llguidance enforces.

The result has no annotations and no `oneOf`, and each reference in it names one of its `$defs`.
"""

import re
from contextlib import suppress
from typing import Any

from chitu.errors import ChituError
from chitu.text.schemas import (
    IN_PLACE,
    LISTS,
    MAPS,
    SINGLES,
    TYPES,
    Schema,
    SchemaGraph,
    Variant,
    discriminator,
    enums,
    keys,
    mapped,
    member,
    required,
    stated,
    types,
    walk,
)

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
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("not", "uniqueItems"), (False,)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef"), ()),
}
_GREATEST = 9 * 10**18  # llguidance writes a bound out as a 64-bit integer
_OBJECT = ("properties", "patternProperties", "additionalProperties")
_MERGED = frozenset((*IN_PLACE, *_OBJECT, "required", "prefixItems", "items", "$defs"))


_DATE = (
    r"(?:\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)"
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d](?:[a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"


def _groups(most: int) -> str:
    return f"(?:{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{7}}",
        *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)),
    ]
)
_PLAIN = rf"[\w.~!$&'()*+,;=-]|%{_HEX}{{2}}"
_STEP = f"(?:{_PLAIN}|[:@])"
_AUTHORITY = rf"(?:(?:{_PLAIN}|:)*@)?(?:(?:{_PLAIN})*|\[(?:{_IPV6})\])(?::\d*)?"

# The formats that llguidance enforces in JSON. These serve for unquoted strings and for keys.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(?:\d+W|{_HOURS}|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?)",
    "email": rf"{_WORD}(?:\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": f"(?:{_IPV6})",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:(?://{_AUTHORITY}(?:/{_STEP}*)*|/?(?:{_STEP}+(?:/{_STEP}*)*)?)"
    rf"(?:\?(?:{_STEP}|[/?])*)?(?:#(?:{_STEP}|[/?])*)?",
}

# A pattern in JSON has no complement. These open Zod's emails and Pydantic's decimals.
_COMPLEMENTS = {
    r"\.": r"^(?:[^.][\s\S]*)?$",
    r".*\.\.": r"^\.?(?:[^.]+\.)*[^.]*$",
    "^[-+.]*$": "[^-+.]",
}
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_RESPELLED = {r"\<": "<", r"\>": ">", "[^]": r"[\s\S]"}  # JavaScript's meanings
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_PIECE = re.compile(r"\[\^\]|\[(?:\\.|[^]\\])*+\]?|\\.|\(\?<?[=!]|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")


def rewritten(schema: Schema, *, exact: bool, close: bool = False) -> Schema:
    """If `exact`, what can't be enforced raises ChituError. Otherwise it is left out."""
    options = schema.get("x-guidance", {})
    flags = options if isinstance(options, dict) else {}
    rewriter = _Rewriter(schema, exact and not flags.get("lenient"))
    result = rewriter.finish()
    # llguidance can't join a condition to a reference that is recursive.
    if rewriter.separate(result, coerce=bool(flags.get("coerce_one_of"))) or close:
        result = _Merger(result, close).finish()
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
    """Keeps the keywords that can be enforced, and numbers the targets of references."""

    def __init__(self, root: Schema, exact: bool) -> None:
        self._root, self._graph, self._exact = root, SchemaGraph(root), exact
        self._names: dict[int, int] = {}
        self._referred: list[Any] = []

    def finish(self) -> Schema:
        top = self._schema(self._root)
        # The list grows as it is read, which keeps a chain of references off the stack.
        definitions = {str(n): self._schema(each) for n, each in enumerate(self._referred)}
        return (top if isinstance(top, dict) else {"allOf": [top]}) | {"$defs": definitions}

    def separate(self, root: Schema, *, coerce: bool) -> bool:
        """Makes each `oneOf` an `anyOf`, and tells whether that took a new condition."""
        graph, added = SchemaGraph(root), False
        for node in reversed(walk(root)):
            if "oneOf" not in node:
                continue
            condition = None
            with suppress(ValueError):
                condition = {} if coerce else discriminator(graph, node)
            if condition is None:
                self._unsupported("oneOf", "has options that may overlap. Use anyOf")
            elif condition:
                added = True
                _add(node, condition)
            _add(node, {"anyOf": node.pop("oneOf")})
        return added

    def _unsupported(self, keyword: str, why: str = "is not supported") -> None:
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
        for keyword in sorted(source.keys() & _UNSUPPORTED.keys()):
            if source[keyword] not in _UNSUPPORTED[keyword]:
                self._unsupported(keyword)
        node = mapped(self._enforced(source), self._schema)
        if "$ref" in node:
            self._refer(node, self._graph.target(given))
        if "pattern" in node:
            patterns, exact = _without_look_around(node.pop("pattern"))
            if not exact:
                self._unsupported("pattern", "has look-around, a word boundary or a back-reference")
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
                self._unsupported(keyword, "is not valid")
        return node

    def _refer(self, node: Schema, target: object) -> None:
        if target is None:
            self._unsupported("$ref", f"leads nowhere: {node.pop('$ref')[:200]}")
            return
        if id(target) not in self._names:
            self._names[id(target)] = len(self._referred)
            self._referred.append(target)
        node["$ref"] = f"#/$defs/{self._names[id(target)]}"

    def _name_keys(self, node: Schema, names: object) -> None:
        """Says what `propertyNames` does with `properties` or `patternProperties`."""
        variants = [
            variant for variant in self._graph.variants(names) if "string" in types(variant)
        ]
        conditions = [_key_patterns(variant) for variant in variants]
        if any("oneOf" in each for variant in variants for each in variant):
            self._unsupported("propertyNames", "has a oneOf. Use anyOf")
        if any(
            not enums(variant) and each == []
            for variant, each in zip(variants, conditions, strict=True)
        ):
            return
        values = node.get("additionalProperties", True)
        if None in conditions or "patternProperties" in node:
            self._unsupported("propertyNames")
        elif all(map(enums, variants)) and not any(conditions):
            allowed = dict.fromkeys(key for variant in variants for key in _strings(variant))
            listed = node.get("properties", {})
            node["properties"] = {key: listed[key] for key in listed if key in allowed}
            # Each key gets a copy in the grammar, and nested copies multiply.
            self._graph.spend(len(allowed) * len(walk({"items": values})))
            node["properties"] |= {key: values for key in allowed if key not in listed}
            node["additionalProperties"] = False
        elif node.get("properties") or any(map(enums, variants)):
            self._unsupported("propertyNames")
        else:
            if any(len(each) > 1 for each in conditions if each):
                self._unsupported("propertyNames", "makes more than one demand of a key")
            pattern = "|".join(each[0] for each in conditions if each)
            node |= {"patternProperties": {pattern: values}, "additionalProperties": False}


def _add(node: Schema, condition: Schema) -> None:
    if node.keys() & condition.keys():
        node.setdefault("allOf", []).append(condition)
    else:
        node |= condition


def _modern(given: Schema) -> Schema:
    """Translates older drafts' keywords, and drops those that have no effect."""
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


def _strings(variant: Variant) -> list[str]:
    first, *others = ([each for each in enum if isinstance(each, str)] for enum in enums(variant))
    common = set(first).intersection(*others)
    return [each for each in first if each in common]


def _key_patterns(variant: Variant) -> list[str] | None:
    """All that it demands of a string, but for its enums. None if patterns can't say it."""
    if any(node.keys() & {"not", "if", "$dynamicRef", "$recursiveRef"} for node in variant):
        return None
    patterns = []
    for pattern in stated(variant, "pattern"):
        plain, exact = _without_look_around(pattern)
        if not exact:
            return None
        patterns += [each for each in plain if each not in ("", ".*")]
    patterns += [f"^{FORMATS[name]}$" for name in stated(variant, "format") if name in FORMATS]
    least, most = (
        max([0, *stated(variant, "minLength")]),
        min(stated(variant, "maxLength"), default=""),
    )
    return patterns + ([rf"^[\s\S]{{{least},{most}}}$"] if least or most != "" else [])


class _Merger:
    """Merges all that a rewritten schema says about each value, so that objects can be closed.

    Closing each part of an `allOf` alone would forbid the keys of the others. With `close`, an
    object that lists its keys, and is silent on others, gets no others.
    """

    def __init__(self, root: Schema, close: bool) -> None:
        self._root, self._graph, self._close = root, SchemaGraph(root), close
        self._names: dict[frozenset[object], int] = {}
        self._referred: list[list[Any]] = []

    def finish(self) -> Schema:
        top = self._inline([self._root])
        # The list grows as it is read, which keeps a chain of references off the stack.
        definitions = {str(n): self._inline(parts) for n, parts in enumerate(self._referred)}
        return (top if isinstance(top, dict) else {"allOf": [top]}) | {"$defs": definitions}

    def _all(self, parts: list[Any]) -> Any:
        parts = [part for part in parts if part not in (True, {})]
        if any(part is False for part in parts):
            return False
        if len(parts) == 1 and parts[0].keys() == {"anyOf"}:
            return {"anyOf": [self._all([option]) for option in parts[0]["anyOf"]]}
        if not any(part.keys() & IN_PLACE for part in parts):
            return self._variant(parts)
        # It may lead back to itself, so it is made once and referred to.
        named = {part["$ref"] if part.keys() == {"$ref"} else id(part): part for part in parts}
        if (key := frozenset(named)) not in self._names:
            self._names[key] = len(self._referred)
            self._referred.append(list(named.values()))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _inline(self, parts: list[Any]) -> Any:
        options = [self._variant(variant) for variant in self._graph.variants({"allOf": parts})]
        return {"anyOf": options} if len(options) > 1 else options[0] if options else False

    def _variant(self, variant: Variant) -> Schema:
        self._graph.spend((1 + len(variant)) * (1 + len(keys(variant))))
        parts = [{word: node[word] for word in node if word not in _MERGED} for node in variant]
        parts += [*self._object(variant), self._array(variant)]
        whole: Schema = {}
        for part in parts:
            if whole.keys() & part.keys() or (whole.keys() & _OBJECT and part.keys() & _OBJECT):
                whole.setdefault("allOf", []).append(part)
            else:
                whole |= part
        return whole

    def _object(self, variant: Variant) -> list[Schema]:
        needed = {"required": list(required(variant))} if required(variant) else {}
        if stated(variant, "patternProperties"):  # only llguidance can tell which keys they match
            parts = ({word: node[word] for word in _OBJECT if word in node} for node in variant)
            return [needed, *(mapped(part, lambda each: self._all([each])) for part in parts)]
        whole: Schema = {}
        if names := keys(variant):
            whole["properties"] = {key: self._all(member(variant, key)["allOf"]) for key in names}
        if others := stated(variant, "additionalProperties"):
            whole["additionalProperties"] = self._all(others)
        elif self._close and stated(variant, "properties"):
            whole["additionalProperties"] = False
        return [needed, whole]

    def _array(self, variant: Variant) -> Schema:
        whole: Schema = {}
        if length := max(map(len, stated(variant, "prefixItems")), default=0):
            self._graph.spend(length * len(variant))
            whole["prefixItems"] = [
                self._all([_item(n, i) for n in variant]) for i in range(length)
            ]
        if items := stated(variant, "items"):
            whole["items"] = self._all(items)
        return whole


def _item(node: Schema, index: int) -> Any:
    prefix = node.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else node.get("items", True)


def _without_look_around(pattern: str) -> tuple[list[str], bool]:
    """Patterns that all match whatever this one does, and whether together they match no more."""
    pieces = [_RESPELLED.get(piece, piece) for piece in _PIECE.findall(pattern)]
    if any(map(_BACK_REFERENCE.fullmatch, pieces)):
        return [], False
    kept: list[str] = []
    looks: list[tuple[bool, list[str]]] = []  # whether each stands at the start, and its pieces
    depth, outside, forked, exact = 0, None, False, True
    for piece in pieces:
        if outside is None and piece in _LOOKS:
            outside = depth
            looks.append((kept == ["^"], []))
        depth += piece.startswith("(") - (piece == ")")
        if outside is not None:
            looks[-1][1].append(piece)
            outside = None if depth == outside else outside
        elif piece in (r"\b", r"\B"):
            exact = False
        else:
            forked |= piece == "|" and not depth
            kept.append(piece)
    patterns = ["".join(kept)]
    if pattern == _ZOD_DURATION:  # all that its look-aheads rule out is an empty part
        return [*patterns, "[^PT]$"], True
    for leads, look in looks:
        same = _as_pattern(look) if leads and not forked and outside is None else None
        exact &= same is not None
        patterns += [same] if same else []
    return patterns, exact


def _as_pattern(look: list[str]) -> str | None:
    """A look-ahead at the start is one more pattern to match."""
    opening, *inner = look[:-1] or look
    if any(piece in (*_LOOKS, r"\b", r"\B") for piece in inner):
        return None
    if opening == "(?!":
        return _COMPLEMENTS.get("".join(inner))
    if opening != "(?=":
        return None
    return f"^(?:{''.join(inner)})" if "|" in inner else "^" + "".join(inner)
