"""Text that arrives in pieces, for a parser that is written as if it had the whole.

Each method that needs text is a generator, which yields while the text so far can't settle its
answer. So no answer depends on where the pieces were cut."""

import re
from collections.abc import Callable, Generator, Sequence
from difflib import SequenceMatcher, get_close_matches
from typing import TypeVar

from msgspec import Struct

from chitu.text.formats import ToolFormat

# MERGED chitu.text.reader
# Text that arrives in pieces, for a parser that is written as if it had the whole.
#
# Each method that needs text is a generator, which yields while the text so far can't settle its
# answer. So no answer depends on where the pieces were cut.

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


# MERGED chitu.text.json_value
# Finds the end of a JSON value as it arrives, even of one that its writer failed to close.


def json_value(reader: Reader, sink: Sink, borders: Sequence[str]) -> Reading[None]:
    """Passes one value on, unchecked. A string that never closes ends at one of the `borders`."""
    yield from reader.span(str.isspace)
    brackets: list[str] = []
    last = ""
    while character := (yield from reader.peek()):
        if character in "<`" or (character in ",]}" and not brackets):
            return  # markup after an unclosed value, or the end of a number
        if character == "{" and last == "," and brackets[-1] == "{":
            return  # no key begins so: it is the next call of a list
        sink(reader.pop(1))
        if character == '"' and not (yield from _string(reader, sink, borders)):
            return
        if character in "[{":
            brackets.append(character)
        elif character in "]}":
            brackets.pop()
        if character in '"]}' and not brackets:
            return
        last = character.strip() or last


def _string(reader: Reader, sink: Sink, borders: Sequence[str]) -> Reading[bool]:
    """Passes the rest of a string on, and tells whether it closed."""
    while found := (yield from reader.until(['"', "\\", *borders], sink)):
        if found == '"':
            sink(reader.pop(1))
            return True
        if found == "\\":
            yield from reader.peek(1)
            sink(reader.pop(2))
        elif (yield from _closes(reader)):
            borders = ()
        else:
            break
    return False


def _closes(reader: Reader) -> Reading[bool]:
    """Whether the next quote ends this string. If a word follows it, it begins another."""
    at = 0
    while (character := (yield from reader.peek(at))) != '"':
        if not character:
            return reader.cut
        at += 2 if character == "\\" else 1
    following = yield from reader.peek((yield from reader.past_space(at + 1)))
    return following in ",:]}<`"


# MERGED chitu.text.markup
# The tags of a tool format, recognised even when a model misspells them.

_TAG = re.compile(r"<[^<>=\s]+[>=]?")
_LONGEST = 32  # no tag comes near it, so other text is not held back for longer
_ALIKE = 0.75  # `</param>` passes for `</parameter>`, and `</span>` does not


class Tag(Struct, frozen=True):
    meant: str  # as the format spells it
    exact: bool
    end: int  # in the unread text


class Markup:
    """Looks ahead in a reader's text for the tags of one format."""

    def __init__(self, reader: Reader, form: ToolFormat, names: Sequence[str]) -> None:
        self._reader = reader
        self.openers = tags_in(form.open + form.call_open) + form.triggers[1:]
        self.closers = tags_in(form.call_close + form.close)
        self.borders = self.openers + self.closers
        inner = form.tags.open + form.tags.string + form.tags.close if form.tags else ""
        self._known = self.borders + tags_in(inner + " " + (form.after_name or ""))
        # How a call in tags to one of `names` begins without its opener, and up to its first key.
        start = form.call_open.removeprefix(form.trigger).lstrip()
        self.heads = [start + form.frame(name)[0] for name in names if form.tags]
        self.openings = tuple(head + form.tags.open for head in self.heads if form.tags)

    def tag(self, at: int = 0) -> Reading[Tag | None]:
        """The tag that comes after any white space at `at`, which stays unread."""
        reader = self._reader
        start = yield from reader.past_space(at)
        if (yield from reader.peek(start)) != "<":
            return None
        end = start + 1
        while end - start < _LONGEST and (character := (yield from reader.peek(end))):
            if character == "<" or character.isspace():
                break
            end += 1
            if character in ">=":
                break
        written = reader.unread[start:end]
        if written in self._known:
            return Tag(written, True, end)
        alike = get_close_matches(written, self._known, 1, _ALIKE)
        return Tag(alike[0], False, end) if alike else None

    def skip_closers(self) -> Reading[None]:
        while (tag := (yield from self.tag())) and tag.meant in self.closers:
            self._reader.pop(tag.end)


def tags_in(markup: str) -> list[str]:
    """Of a tag that holds a name, only the start."""
    return _TAG.findall(markup)


def left_open(text: str, closing: str) -> int:
    """How many more elements the text opens than it closes, of the kind that a tag closes."""
    name = re.split(r"[\s=>]", closing.removeprefix("</"))[0]
    slashes = re.findall(rf"<(/?){re.escape(name)}(?![\w-])", text)
    return slashes.count("") - slashes.count("/")


def resembles(text: str, markup: str) -> bool:
    matcher = SequenceMatcher(None, text, markup)
    return matcher.real_quick_ratio() >= _ALIKE and matcher.ratio() >= _ALIKE
