"""Arguments that are written as literals, as in `f(city="Oslo")`, and read as streaming JSON."""

import re
from collections.abc import Sequence

from chitu.text.formats import Literals, to_json
from chitu.text.reader import Reading, Sink, StreamReader

_MAX_DEPTH = 64  # each level is a few frames of the stack
_PYTHON_QUOTES = ('"""', "'''", '"', "'")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_WORDS = {"True": "true", "False": "false", "None": "null"}
_is_scalar = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?").fullmatch
_in_scalar = re.compile(r"[\w.+-]").fullmatch
_ESCAPES = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_is_hex = re.compile("[0-9a-fA-F]+").fullmatch


class LiteralParser:
    """Reads the arguments of one call. Each method tells whether what it read was valid.

    After anything invalid the JSON stays unclosed, so that no client runs it.
    """

    def __init__(
        self, reader: StreamReader, literals: Literals, boundaries: Sequence[str], sink: Sink
    ) -> None:
        self._reader, self._literals, self._sink = reader, literals, sink
        self._boundaries = boundaries
        self._quotes = (*filter(None, [literals.quote]), *_PYTHON_QUOTES)

    def read(self) -> Reading[bool]:
        reader, literals = self._reader, self._literals
        yield from reader.take(literals.open)
        self._sink("{")
        if not (yield from self._items(literals.close, literals.assign, 0)):
            return False
        # A quote that the model failed to escape can make a bracket in a string look like the end.
        if (following := (yield from reader.peek())) and following in "'\")":
            return False
        self._sink("}")
        return True

    def _items(self, close: str, assign: str, depth: int) -> Reading[bool]:
        """Reads up to and including `close`. With `assign`, each item has a key."""
        reader, separator = self._reader, ""
        while not (yield from reader.take(close, whole=True)):
            self._sink(separator)
            if assign and not (yield from self._key(assign)):
                return False
            if not (yield from self._value(depth)):
                return False
            if not (yield from reader.take(",", whole=True)):
                return (yield from reader.take(close, whole=True))
            separator = ", "
        return True

    def _key(self, assign: str) -> Reading[bool]:
        reader = self._reader
        if quote := (yield from self._quote()):
            if not (yield from self._string(quote)):
                return False
        elif key := (yield from reader.span(lambda c: c not in f"{assign},<\n\"'()[]{{}}")).strip():
            self._sink(to_json(key))
        else:
            return False
        self._sink(": ")
        return (yield from reader.take(assign, whole=True))

    def _value(self, depth: int) -> Reading[bool]:
        reader = self._reader
        if quote := (yield from self._quote()):
            return (yield from self._string(quote))
        if close := _BRACKETS.get((yield from reader.peek())):
            brackets, assign = ("{}", ":") if reader.pop(1) == "{" else ("[]", "")
            self._sink(brackets[0])
            if depth == _MAX_DEPTH or not (yield from self._items(close, assign, depth + 1)):
                return False
            self._sink(brackets[1])
            return True
        word = yield from reader.span(_in_scalar)
        if not _is_scalar(word := _WORDS.get(word, word)):
            return False
        self._sink(word)
        return True

    def _quote(self) -> Reading[str]:
        """Reads any white space, and then a quote if one comes."""
        reader = self._reader
        yield from reader.span(str.isspace)
        for quote in self._quotes:
            if (yield from reader.spells(quote)):
                return reader.pop(len(quote))
        return ""

    def _string(self, quote: str) -> Reading[bool]:
        reader, boundaries, last = self._reader, self._boundaries, ""
        escape = ["\\"] if quote in _PYTHON_QUOTES else []

        def keep(text: str) -> None:
            nonlocal last
            last = text[-1:] or last
            self._sink(to_json(text)[1:-1])

        self._sink('"')
        while found := (yield from reader.until([quote, *escape, *boundaries], keep)):
            if found == "\\":
                self._sink((yield from self._escape()))
                last = ""
            elif found != quote:
                if not (yield from self._closes(quote)):
                    break
                boundaries = ()
            # Some templates leave apostrophes unescaped, and so do their models.
            elif quote == "'" and last.isalnum() and (yield from reader.peek(1)).isalnum():
                keep(reader.pop(1))
            else:
                reader.pop(len(quote))
                self._sink('"')
                return True
        return False

    def _escape(self) -> Reading[str]:
        """One of Python's or JSON's escapes, as JSON. An unknown one keeps its backslash."""
        reader = self._reader
        if (letter := (yield from reader.peek(1))) in _ESCAPES:
            reader.pop(2)
            return to_json(_ESCAPES[letter])[1:-1]
        if size := _HEX_DIGITS.get(letter):
            yield from reader.peek(1 + size)
            digits = reader.unread[2 : 2 + size]
            if len(digits) == size and _is_hex(digits) and (code := int(digits, 16)) < 0x110000:
                reader.pop(2 + size)
                return f"\\u{code:04x}" if code < 0x10000 else chr(code)  # it may be half a pair
        return to_json(reader.pop(1))[1:-1]

    def _closes(self, quote: str) -> Reading[bool]:
        """Whether the next quote ends this string. If a word follows it, it begins another."""
        reader, at = self._reader, 0
        markers = [quote, "\\"] if quote in _PYTHON_QUOTES else [quote]
        while (at := (yield from reader.find(markers, at))) >= 0 and reader.unread[at] == "\\":
            yield from reader.peek(at + 1)
            at += 2
        if at < 0:
            return reader.cut
        return (yield from reader.peek((yield from reader.past_space(at + len(quote))))) in ",:)]}"
