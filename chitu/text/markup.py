"""The tags of a tool format, recognised even when a model misspells them."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher, get_close_matches

from msgspec import Struct

from chitu.text.formats import ToolFormat
from chitu.text.reader import Reader, Reading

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
