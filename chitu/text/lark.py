"""A grammar under construction, in llguidance's dialect of Lark."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from chitu.errors import ChituError

# MERGED chitu.text.forcing
# Overestimates how much text a regex or a schema can force at once.
#
# llguidance writes out all forced text in one call, with no limit. That text is no longer than the
# shortest way to finish from where it begins, so a bound on that way will do.

MOST_FORCED = 2**15  # characters

_WORK = 500_000  # for all of one grammar, in about a microsecond each
_PUNCTUATION = 8  # around a value or a key; also enough for `false`
_FORMAT = 64  # a UUID or a time
_LITERALS = ("const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Complements and conditions, whose shortest text can be far longer than anything that they state.
_OPAQUE = frozenset(("patternProperties", "propertyNames", "not", "if", "contains", "$dynamicRef"))
_FLAGS = frozenset(("whitespace_flexible", "coerce_one_of", "lenient"))
_PIECE = re.compile(
    r"""\{(?P<least>\d+)(?:,(?P<most>\d*))?\}
    | (?P<open>\((?:\?[imsuUR-]*:|\?P?<\w+>|(?!\?)))
    | \(\?[imsuUR-]+\)
    | \[\^?+\]?+(?:\\.|\[:\^?[a-z]+:\]|[^][\\])*+\]
    | \\[pPxuU]\{[\w=]*\} | \\.
    | (?P<unknown>[{(\[\\]) | .""",
    re.VERBOSE | re.DOTALL,
)

_Node = dict[str, Any]


class _UnboundedError(Exception):
    pass


class Gauge:
    """For the parts of one grammar. What it can't read, or not quickly, is infinite."""

    def __init__(self) -> None:
        self._work = 0

    def regex(self, pattern: str) -> float:
        try:
            self.spend(len(pattern))
            return _regex_size(pattern, states=False)
        except _UnboundedError:
            return math.inf

    def schema(self, schema: _Node) -> float:
        try:
            return _Schema(schema, self).longest()
        except (_UnboundedError, RecursionError):
            return math.inf
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
            return math.inf  # llguidance has better words for a broken schema

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > _WORK:
            raise _UnboundedError


class _Schema:
    """All that may apply to one value is pooled, as a count in one branch multiplies another."""

    def __init__(self, root: _Node, gauge: Gauge) -> None:
        self._root, self._spend = root, gauge.spend
        self._sizes: dict[frozenset[int], float] = {}
        self._apart = [[root]]  # values with a choice on each side
        self._refers = self._rebased = False

    def longest(self) -> float:
        # Other options hold regexes, and a greedy one can be forced for ever.
        for option, value in self._root.get("x-guidance", {}).items():
            if option not in _FLAGS and value not in (",", ", ", ":", ": "):
                raise _UnboundedError
        longest = 0.0
        while self._apart:
            longest = max(longest, self._size(self._apart.pop()))
        return math.inf if self._refers and self._rebased else longest

    def _size(self, schemas: Iterable[Any]) -> float:
        pool = self._pool(schemas)
        if (key := frozenset(pool)) not in self._sizes:
            self._sizes[key] = math.inf  # for a cycle, which can pile up a forced tail
            nodes = list(pool.values())
            parts = self._scalar(nodes) + self._array(nodes) + self._object(nodes)
            self._sizes[key] = _PUNCTUATION + parts
        return self._sizes[key]

    def _pool(self, schemas: Iterable[Any]) -> dict[int, _Node]:
        pool: dict[int, _Node] = {}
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

    def _entered(self, node: _Node) -> _Node:
        """An inner id changes what references mean."""
        if node is not self._root:
            self._rebased |= any(isinstance(node.get(key), str) for key in ("$id", "id"))
        return node

    def _scalar(self, nodes: Sequence[_Node]) -> float:
        values = [value for keyword in _LITERALS for value in _stated(nodes, keyword)]
        values += [value for enum in _stated(nodes, "enum") for value in enum]
        size = max(map(self._written, values), default=0) + _greatest(nodes, "minLength")
        size += _FORMAT * bool(_stated(nodes, "format"))
        if patterns := set(_stated(nodes, "pattern")):
            self._spend(sum(map(len, patterns)))
            # To match several at once can take a step for each combination of their states.
            size += math.prod(2 + _regex_size(each, states=len(patterns) > 1) for each in patterns)
        return size

    def _written(self, value: object) -> int:
        text = json.dumps(value, ensure_ascii=False)
        self._spend(4 + len(text) // 16)
        return len(text) + sum(map(int, re.findall(r"\de[+-](\d{1,3})", text)))  # in full digits

    def _array(self, nodes: Sequence[_Node]) -> float:
        stated = [
            each
            for keyword in ("items", "prefixItems", "additionalItems")
            for each in _stated(nodes, keyword)
        ]
        tuples = [each for each in stated if isinstance(each, list | tuple)]
        items = [each for each in stated if isinstance(each, dict)]
        least = _greatest(nodes, "minItems")
        if least or tuples or _stated(nodes, "maxItems"):
            return max(least, 1) * self._size(items + [item for each in tuples for item in each])
        if items:
            self._apart.append(items)
        return 0

    def _object(self, nodes: Sequence[_Node]) -> float:
        required = [key for keys in _stated(nodes, "required") for key in keys]
        self._spend(len(required))
        listed: dict[str, list[Any]] = {key: [] for key in required}
        for properties in _stated(nodes, "properties"):
            for key, schema in properties.items():
                listed.setdefault(key, []).append(schema)
        others = [each for each in _stated(nodes, "additionalProperties") if isinstance(each, dict)]
        sizes = {
            key: self._written(key) + self._size(each + others) for key, each in listed.items()
        }
        needed = sum(sizes.pop(key, 0) for key in required)
        optional = max([self._size(others) if others else 0, *sizes.values()])
        return needed + optional * max(_greatest(nodes, "minProperties"), 1)


def _stated(nodes: Sequence[_Node], keyword: str) -> list[Any]:
    return [node[keyword] for node in nodes if keyword in node]


def _greatest(nodes: Sequence[_Node], keyword: str) -> float:
    return max([0.0, *map(float, _stated(nodes, keyword))])


def _regex_size(pattern: str, *, states: bool) -> float:
    """The longest that a shortest way to finish can be, or else the states of its automaton."""
    outer: list[tuple[float, float]] = []
    branches = before = last = 0.0  # the earlier alternatives, and this one up to its last atom

    def group() -> float:
        return branches + before + last if states else max(branches, before + last)

    for piece in _PIECE.finditer(pattern):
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


# MERGED chitu.text.lark
# A grammar under construction, in llguidance's dialect of Lark.

ANY_TEXT = "/(?s:.*)/"
# JSON is spaced in one way only. A model can't loop on whitespace, and more tokens are forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Each method returns an expression, and keeps the definitions that it needs.

    `special` has the tokens that no text in a grammar can match, so that markup must name them.
    It also adds up the text that could be forced at once. With too much, none is forced.
    """

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special = special
        self._lines: list[str] = []
        self._inner: list[dict[str, Any]] = []
        self._gauge, self._forced = Gauge(), 0.0

    def finish(self, start: str, comment: str) -> str:
        # The option holds for the inner grammars too, and they can't unset it.
        options = [] if self._forced <= MOST_FORCED else ['%llguidance {"no_forcing": true}']
        outer = {
            "lark_grammar": "\n".join([*options, f"start: {start}", *self._lines, f"// {comment}"])
        }
        return json.dumps({"grammars": [outer, *self._inner]})

    def rule(self, *alternatives: str) -> str:
        return self._define("rule", " | ".join(alternatives))

    def one_of(self, alternatives: Iterable[str]) -> str:
        """A rule whose alternatives are made as they are taken, so that only the longest counts."""
        made, before, longest = [], self._forced, self._forced
        for alternative in alternatives:
            made.append(alternative)
            longest, self._forced = max(longest, self._forced), before
        self._forced = longest
        return self.rule(*made)

    def terminal(self, *alternatives: str) -> str:
        return self._define("TEXT", " | ".join(alternatives))

    def matching(self, pattern: str) -> str:
        self._forced += self._gauge.regex(pattern)
        return self.terminal(regex(pattern))

    def choice(self, texts: Sequence[str]) -> str:
        self._forced += max(map(len, texts), default=0)
        return self.terminal(*map(quote, texts))

    def count(self, schema: dict[str, Any]) -> None:
        """Counts what a value of the schema could force, however it is written."""
        self._forced += self._gauge.schema(schema)

    def embed(self, source: str) -> str:
        """A Lark grammar of the caller's, which can't see or disturb the rules around it."""
        self._forced = math.inf  # the lexer is greedy, so even `/a+/ "a"` forces text without end
        return self._nest({"lark_grammar": source})

    def json(self, schema: dict[str, Any]) -> str:
        options = schema.get("x-guidance", {})
        if not isinstance(options, dict):
            raise ChituError("x-guidance must be an object.")
        self.count(schema)
        return self._nest({"json_schema": schema | {"x-guidance": _SPACING | options}})

    def markup(self, text: str) -> str:
        self._forced += len(text)
        return " ".join(map(self._symbol, self._split(text)))

    def without(self, markers: Sequence[str], text: str = ANY_TEXT) -> str:
        """A terminal for the text that spells none of the markers."""
        spelled = " | ".join(map(quote, markers))
        return self.terminal(f"({text}) & ~({ANY_TEXT} ({spelled}) {ANY_TEXT})")

    def closed(self, terminal: str, markup: str) -> str:
        """A terminal, then markup. The lexer never backs up, so it must match the two as one."""
        head, *rest = parts = self._split(markup)
        if head in self._special:
            return " ".join([terminal, *map(self._symbol, parts)])
        return " ".join([self.terminal(f"{terminal} {quote(head)}"), *map(self._symbol, rest)])

    def _split(self, text: str) -> list[str]:
        names = sorted((name for name in self._special if name in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        return [part for part in parts if part]

    def _symbol(self, part: str) -> str:
        return f"<[{self._special[part]}]>" if part in self._special else quote(part)

    def _define(self, prefix: str, body: str) -> str:
        name = f"{prefix}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _nest(self, grammar: dict[str, Any]) -> str:
        name = f"inner_{len(self._inner)}"
        self._inner.append({"name": name, **grammar})
        return f"@{name}"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """`\\d` and `\\w` are ASCII, as in JSON schemas."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'
