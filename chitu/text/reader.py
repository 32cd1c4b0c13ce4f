"""Text that arrives in pieces, for a parser that is written as if it had the whole.

Each method that needs text is a generator, which yields while the text so far can't settle its
answer. So no answer depends on where the pieces were cut.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self._since_mark: list[str] = []

    def mark(self) -> None:
        self._since_mark.clear()

    def rewind(self) -> None:
        """Goes back to the mark."""
        self.unread = "".join(self._since_mark) + self.unread
        self.mark()

    def pop(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        self._since_mark.append(text)
        return text

    def peek(self, ahead: int = 0) -> Reading[str]:
        """A character, or nothing at the end of the text."""
        while ahead >= len(self.unread) and not self.ended:
            yield
        return self.unread[ahead : ahead + 1]

    def span(self, belongs: Callable[[str], object]) -> Reading[str]:
        """Reads for as long as characters belong."""
        count = 0
        while (character := (yield from self.peek(count))) and belongs(character):
            count += 1
        return self.pop(count)

    def sees(self, markup: str, *, whole: bool = False) -> Reading[bool]:
        """Whether markup comes next, however spaced. Unless `whole`, the end may break it off."""
        return (yield from self._length(markup, whole)) is not None

    def take(self, markup: str, *, whole: bool = False) -> Reading[bool]:
        """Reads the markup if it `sees` it."""
        length = yield from self._length(markup, whole)
        self.pop(length or 0)
        return length is not None

    def until(self, markers: Sequence[str], sink: Sink, *, trim: str = "") -> Reading[str | None]:
        """Passes text on up to a marker, which it returns and leaves unread, or up to the end.

        Characters in `trim` that come just before either are left unread too.
        """
        initials = {marker[0] for marker in markers}
        while True:
            text = self.unread
            clear = initials.isdisjoint(text)  # as nearly every token is
            at, found = (len(text), None) if clear else self._first(markers)
            sink(self.pop(len(text[:at].rstrip(trim))))
            if found or self.ended:
                return found
            yield

    def json_value(self, sink: Sink) -> Reading[None]:
        """Passes one JSON value on. It finds the value's end, and checks nothing else."""
        yield from self.span(str.isspace)
        depth, quoted, escaped = 0, False, False
        while (yield from self.peek()):
            for at, character in enumerate(self.unread):
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character in "<`" or (character in ",]}" and not depth):
                    sink(self.pop(at))  # markup after an unclosed value, or the end of a number
                    return
                else:
                    quoted = character == '"'
                    depth += (character in "[{") - (character in "]}")
                if character in '"]}' and not quoted and not depth:
                    sink(self.pop(at + 1))
                    return
            sink(self.pop(len(self.unread)))

    def _length(self, markup: str, whole: bool) -> Reading[int | None]:
        length = 0
        for expected in "".join(markup.split()):
            while (character := (yield from self.peek(length))).isspace():
                length += 1
            if character != expected:
                return None if character or whole else length
            length += 1
        return length

    def _first(self, markers: Sequence[str]) -> tuple[int, str | None]:
        """The first marker and its place, or the first place where one may yet turn out to be."""
        text = self.unread
        for at in range(len(text)):
            for marker in markers:
                ahead = text[at : at + len(marker)]
                if ahead == marker:
                    return at, marker
                if marker.startswith(ahead) and not self.ended:
                    return at, None
        return len(text), None
