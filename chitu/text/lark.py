"""A grammar under construction, in llguidance's dialect of Lark."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from chitu.errors import ChituError
from chitu.text.forcing import MOST_FORCED, Gauge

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
