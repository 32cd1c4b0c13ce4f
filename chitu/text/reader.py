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
        self.cut = False  # it was a limit that ended the text, and not its writer
        self.ran_out = False  # since the mark, something has looked past the end
        self._since_mark: list[str] = []

    def mark(self) -> None:
        self._since_mark.clear()
        self.ran_out = False

    def since_mark(self) -> str:
        return "".join(self._since_mark)

    def rewind(self) -> None:
        """Goes back to the mark."""
        self.unread = self.since_mark() + self.unread
        self.mark()

    def pop(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        self._since_mark.append(text)
        return text

    def peek(self, ahead: int = 0) -> Reading[str]:
        """A character, or nothing at the end of the text."""
        while ahead >= len(self.unread) and not self.ended:
            yield
        self.ran_out |= ahead >= len(self.unread)
        return self.unread[ahead : ahead + 1]

    def past_space(self, at: int = 0) -> Reading[int]:
        """The first place from `at` on that is not white space."""
        while (yield from self.peek(at)).isspace():
            at += 1
        return at

    def find(self, markers: Sequence[str], at: int) -> Reading[int]:
        """The place of the first marker from `at` on, or -1. It reads nothing."""
        while True:
            at, found = self._first(markers, at)
            if found or self.ended:
                return at if found else -1
            yield

    def span(self, belongs: Callable[[str], object]) -> Reading[str]:
        """Reads for as long as characters belong."""
        count = 0
        while (character := (yield from self.peek(count))) and belongs(character):
            count += 1
        return self.pop(count)

    def sees(self, markup: str, *, at: int = 0, whole: bool = False) -> Reading[bool]:
        """Whether markup comes next, however spaced. Unless `whole`, the end may break it off."""
        return (yield from self._length(markup, whole, at)) is not None

    def take(self, markup: str, *, whole: bool = False) -> Reading[bool]:
        """Reads the markup if it `sees` it."""
        length = yield from self._length(markup, whole)
        self.pop(length or 0)
        return length is not None

    def skip(self, markup: str) -> Reading[None]:
        """Reads the markup as often as it comes."""
        while length := (yield from self._length(markup, True)):
            self.pop(length)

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

    def _length(self, markup: str, whole: bool, length: int = 0) -> Reading[int | None]:
        for expected in "".join(markup.split()):
            while (character := (yield from self.peek(length))).isspace():
                length += 1
            if character != expected:
                return None if character or whole else length
            length += 1
        return length

    def _first(self, markers: Sequence[str], start: int = 0) -> tuple[int, str | None]:
        """The first marker and its place, or the first place where one may yet turn out to be."""
        text = self.unread
        for at in range(start, len(text)):
            character = text[at]
            for marker in markers:
                if marker[0] != character:
                    continue
                ahead = text[at : at + len(marker)]
                if ahead == marker:
                    return at, marker
                if marker.startswith(ahead) and not self.ended:
                    return at, None
        return len(text), None
