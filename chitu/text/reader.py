"""Lets a streaming parser be written as if it had the whole text.

Each method that needs text is a generator, which yields until enough has arrived to settle its
result. So no result depends on how the text was split into tokens.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from difflib import SequenceMatcher, get_close_matches
from typing import TypeVar

from msgspec import Struct

from chitu.text.formats import ToolFormat

_T = TypeVar("_T")
Reading = Generator[None, None, _T]  # yields while it waits for text, then returns a _T
Sink = Callable[[str], object]

_TAG = re.compile(r"<[^<>=\s]+[>=]?")
_MAX_TAG_LENGTH = 32  # no tag comes near it, so other text is not held back for longer
_MIN_SIMILARITY = 0.75  # `</param>` passes for `</parameter>`, and `</span>` does not


class StreamReader:
    """The caller appends to `unread` as text arrives, and sets `ended` after the last of it."""

    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.cut = False  # a limit ended the text, and not the model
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

    def spells(self, text: str, at: int = 0) -> Reading[bool]:
        """Whether exactly this text stands at `at`."""
        for offset, expected in enumerate(text, at):
            if (yield from self.peek(offset)) != expected:
                return False
        return True

    def sees(self, markup: str, *, at: int = 0, whole: bool = False) -> Reading[bool]:
        """Whether markup comes next, however spaced. Unless `whole`, the end may break it off."""
        return (yield from self._length(markup, whole, at)) is not None

    def sees_any(
        self, markups: Iterable[str], *, at: int = 0, whole: bool = False
    ) -> Reading[bool]:
        for markup in markups:
            if (yield from self.sees(markup, at=at, whole=whole)):
                return True
        return False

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


class TagMatch(Struct, frozen=True):
    meant: str  # as the format spells it
    exact: bool
    end: int  # in the unread text


class TagMatcher:
    """Looks ahead in a reader's text for the tags of one format, even misspelt ones."""

    def __init__(self, reader: StreamReader, fmt: ToolFormat, names: Sequence[str]) -> None:
        self._reader = reader
        self.openers = (tags_in(fmt.open + fmt.call_open) or [fmt.trigger]) + fmt.triggers[1:]
        self.closers = tags_in(fmt.call_close + fmt.close)
        self.boundaries = self.openers + self.closers + ([fmt.end] if fmt.end else [])
        inner = fmt.tags.open + fmt.tags.string + fmt.tags.close if fmt.tags else ""
        self._known = self.boundaries + tags_in(inner + " " + (fmt.after_name or ""))
        # How a call in tags to one of `names` begins without its opener, and up to its first key.
        start = fmt.call_open_rest.lstrip()
        self.heads = [start + fmt.frame(name)[0] for name in names if fmt.tags]
        self.openings = tuple(head + fmt.tags.open for head in self.heads if fmt.tags)

    def tag(self, at: int = 0) -> Reading[TagMatch | None]:
        """The tag that comes after any white space at `at`, which stays unread."""
        reader = self._reader
        start = yield from reader.past_space(at)
        if (yield from reader.peek(start)) != "<":
            return None
        end = start + 1
        while end - start < _MAX_TAG_LENGTH and (character := (yield from reader.peek(end))):
            if character == "<" or character.isspace():
                break
            end += 1
            if character in ">=":
                break
        written = reader.unread[start:end]
        if written in self._known:
            return TagMatch(written, True, end)
        alike = get_close_matches(written, self._known, 1, _MIN_SIMILARITY)
        return TagMatch(alike[0], False, end) if alike else None

    def skip_closers(self) -> Reading[bool]:
        """Tells whether there were any."""
        skipped = False
        while (tag := (yield from self.tag())) and tag.meant in self.closers:
            skipped = bool(self._reader.pop(tag.end))
        return skipped


def tags_in(markup: str) -> list[str]:
    """The tags in some markup. For one like `<function=name>`, only the part before the name."""
    return _TAG.findall(markup)


def left_open(text: str, closing: str) -> int:
    """How many more elements the text opens than it closes, of the kind that a tag closes."""
    name = re.split(r"[\s=>]", closing.removeprefix("</"))[0]
    slashes = re.findall(rf"<(/?){re.escape(name)}(?![\w-])", text)
    return slashes.count("") - slashes.count("/")


def resembles(text: str, markup: str) -> bool:
    matcher = SequenceMatcher(None, text, markup)
    return matcher.real_quick_ratio() >= _MIN_SIMILARITY and matcher.ratio() >= _MIN_SIMILARITY


def read_json_value(reader: StreamReader, sink: Sink, boundaries: Sequence[str]) -> Reading[None]:
    """Passes one value on, unchecked. A string that never closes ends at one of the `borders`."""
    yield from reader.span(str.isspace)
    brackets: list[str] = []
    last, tags = "", [boundary for boundary in boundaries if boundary[0] == "["]
    while character := (yield from reader.peek()):
        if character == "[" and (yield from reader.sees_any(tags, whole=True)):
            return
        if character in "<`" or (character in ",]}" and not brackets):
            return  # markup after an unclosed value, or the end of a number
        if character == "{" and last == "," and brackets[-1] == "{":
            return  # no key begins so: it is the next call of a list
        sink(reader.pop(1))
        if character == '"' and not (yield from _string(reader, sink, boundaries)):
            return
        if character in "[{":
            brackets.append(character)
        elif character in "]}":
            brackets.pop()
        if character in '"]}' and not brackets:
            return
        last = character.strip() or last


def _string(reader: StreamReader, sink: Sink, boundaries: Sequence[str]) -> Reading[bool]:
    """Passes the rest of a string on, and tells whether it closed."""
    while found := (yield from reader.until(['"', "\\", *boundaries], sink)):
        if found == '"':
            sink(reader.pop(1))
            return True
        if found == "\\":
            yield from reader.peek(1)
            sink(reader.pop(2))
        elif (yield from _closes(reader)):
            boundaries = ()
        else:
            break
    return False


def _closes(reader: StreamReader) -> Reading[bool]:
    """Whether the next quote ends this string. If a word follows it, it begins another."""
    at = 0
    while (character := (yield from reader.peek(at))) != '"':
        if not character:
            return reader.cut
        at += 2 if character == "\\" else 1
    following = yield from reader.peek((yield from reader.past_space(at + 1)))
    return following in ",:]}<`"
