"""Arguments that are written in tags, as in `<parameter=city>`, and read as streaming JSON."""

import re

from chitu.text.formats import NAME, ToolFormat, to_json
from chitu.text.reader import Reading, Sink, StreamReader, TagMatcher, left_open, resembles, tags_in
from chitu.text.schemas import NOT_STRING, Schema, argument_types, read_value

_LAST_CLOSING_TAG = re.compile(r"</[^<>]+>\s*\Z")


class TaggedArgumentParser:
    """Reads the arguments of one call in a format with `ArgumentTags`.

    Nothing in a value is escaped, so only what follows a tag tells whether it is part of the
    value. Where that can't be told, the JSON stays unclosed, and no client runs it.
    """

    def __init__(
        self,
        reader: StreamReader,
        matcher: TagMatcher,
        fmt: ToolFormat,
        parameters: Schema,
        sink: Sink,
    ) -> None:
        assert fmt.tags
        self._reader = reader
        self._matcher = matcher
        self._format = fmt
        self._tags = tags = fmt.tags
        self._parameters = parameters
        self._sink = sink
        self._close = tags.close.strip()
        self._after_argument = (tags.open, fmt.call_close)  # another one, or the call's end
        self._key_end = tags.string.split()[0]
        self._given: set[str] = set()
        self._holds_close = False  # some value has its closing tag in it
        self._close_ahead = False  # looking ahead has found one, so other tags before it are text

    def read(self) -> Reading[bool]:
        """Whether the arguments were valid. If not, the rest of them is still unread."""
        reader = self._reader
        self._sink("{")
        while (yield from reader.take(self._tags.open, whole=True)):
            if not (yield from self._argument()):
                return False
        # After a lost opening tag, an argument looks like more of the value before it.
        if self._holds_close and self._missing("required"):
            return False
        if not (yield from self._at_end()):
            return False
        self._sink("}")
        return True

    def _at_end(self) -> Reading[bool]:
        reader = self._reader
        if (yield from reader.take(self._tags.open)):  # all that the end left of the tag
            return True
        if (yield from reader.sees(self._format.call_close)):
            return True
        next_calls = (head + each for head in self._matcher.heads for each in self._after_argument)
        if (yield from reader.sees_any(next_calls, whole=True)):
            return True
        tag = yield from self._matcher.tag()
        return tag is not None and tag.meant in self._matcher.boundaries

    def _argument(self) -> Reading[bool]:
        reader, tags = self._reader, self._tags
        parts: list[str] = []
        others = ["\n", *tags_in(tags.open + tags.string + tags.close), *self._matcher.boundaries]
        yield from reader.until([self._key_end, *others], parts.append)
        key = "".join(parts)
        if (yield from reader.take(tags.string, whole=True)):
            between, types = tags.string, frozenset(["string"])
            if tags.string == tags.json:
                types = argument_types(self._parameters, key)
        elif (yield from reader.take(tags.json, whole=True)):
            between, types = tags.json, NOT_STRING
        else:
            return False
        yield from reader.skip(
            tags_in(between)[-1] if "<" in between else tags.open + key + between
        )
        self._sink(f"{', ' if self._given else ''}{to_json(key)}: ")
        self._given.add(key)
        return (yield from self._value(types))

    def _value(self, types: frozenset[str]) -> Reading[bool]:
        reader, streams = self._reader, types == {"string"}
        parts: list[str] = []

        def keep(text: str) -> None:
            parts.append(text)
            if streams:
                self._sink(to_json(text)[1:-1])

        self._close_ahead = False
        if streams:
            self._sink('"')
        if self._tags.string.endswith("\n") and (yield from reader.peek()) == "\n":
            reader.pop(1)
        while start := (yield from reader.until(["\n<", "<"], keep)):
            # Unless the format puts a newline before the closing tag, it is the value's own.
            own = start != "<" and self._tags.close[0] != "\n" and (yield from self._sees_close())
            if not own and (yield from self._ends_here(parts)):
                break
            keep(reader.pop(1))

        value, closed = "".join(parts), (yield from self._take_close())
        self._holds_close |= self._close in value
        if not closed and (self._close in value or self._ends_like_close(value)):
            return False
        self._sink('"' if streams else to_json(read_value(value, types)))
        return closed or not (yield from self._sees_opener())

    def _ends_here(self, value: list[str]) -> Reading[bool]:
        """Whether the `<` that comes next is markup."""
        reader, tags = self._reader, self._tags
        if (yield from self._sees_close()):
            return (yield from self._closes_here(value))
        if not (tag := (yield from self._matcher.tag())):
            return False
        misspelt = tag.meant == self._close
        at = tag.end if misspelt else 0
        following = [
            tags.open + key + between
            for key in self._missing("properties")
            for between in (tags.string, tags.json)
        ]
        if tags.close_optional and (misspelt or reader.unread[0] == "\n"):
            following = [*self._after_argument, *following]
        if (yield from reader.sees_any(following, at=at, whole=True)):
            return True
        boundary = yield from self._matcher.tag(at)
        if self._close_ahead or not (boundary and boundary.exact):
            return False
        return (
            boundary.meant in self._matcher.boundaries
            and (yield from self._up_to_close(at)) is None
        )

    def _closes_here(self, value: list[str]) -> Reading[bool]:
        """Whether the closing tag that comes next is this value's."""
        reader, tags = self._reader, self._tags
        at = reader.unread.index(self._close) + len(self._close)
        self._close_ahead = False
        if (yield from reader.sees_any(self._after_argument, at=at)):
            return True
        text = "".join(value)
        if (again := (yield from self._matcher.tag(at))) and again.meant == self._close:
            as_written = again.exact and reader.unread.startswith(tags.close.rstrip())
            if as_written and (yield from reader.sees_any(self._after_argument, at=again.end)):
                # It is doubled, unless it is the whole value, or closes an element of the value.
                opened = text.count(self._close.replace("/", "")[:-1])
                return bool(text) and opened <= text.count(self._close)
        rest = yield from self._up_to_close(at)
        return rest is None or self._is_damaged_argument(rest, text)

    def _up_to_close(self, at: int) -> Reading[str | None]:
        """The text from `at` to a closing tag, unless another call or the end comes first."""
        reader, fmt, start, searched = self._reader, self._format, at, at
        before, after = ("".join(part.split()) for part in (fmt.call_open, fmt.after_name or ""))
        opening = re.compile(f"{re.escape(before)}{NAME}{re.escape(after)}$")
        while (at := (yield from reader.find([self._close, self._tags.open], at))) >= 0:
            if reader.unread.startswith(self._close, at):
                if (yield from self._may_close(start, at)):
                    self._close_ahead = True
                    return reader.unread[start:at]
            elif reader.unread.endswith(
                self._matcher.openings, start, at + len(self._tags.open)
            ) or opening.search("".join(reader.unread[searched:at].split())):
                return None
            searched = at = at + 1
        self._close_ahead = reader.cut  # it may have been yet to come
        return reader.unread[start:] if reader.cut else None

    def _may_close(self, start: int, at: int) -> Reading[bool]:
        """Past the call's closer, prose may mention the tag at `at`, so markup must follow it."""
        if self._reader.unread.find(self._matcher.closers[-1], start, at) < 0:
            return True
        tag = yield from self._matcher.tag(at + len(self._close))
        return tag is not None and tag.meant not in self._matcher.openers

    def _is_damaged_argument(self, text: str, value: str) -> bool:
        """Whether it begins with a key that is yet to come, after a wrong opening tag or none."""
        for key in self._missing("properties"):
            before, found, _ = text.partition(key + self._key_end)
            if found and (not before.strip() or resembles(before.strip(), self._tags.open)):
                return True
            word = re.escape(key)
            in_a_tag = re.match(
                rf"\s*<(?!/)[^<>]{{0,32}}(\b{word}[\"' ]*>|>{word}<|\"{word}\")", text
            )
            if in_a_tag and left_open(value, self._close) <= 0:  # or else the value is XML
                return True
        return False

    def _take_close(self) -> Reading[bool]:
        """Reads the closing tag however it is spelled, and tells whether there was one."""
        tag = yield from self._matcher.tag()
        if not tag or tag.meant != self._close:
            return False
        self._reader.pop(tag.end)
        yield from self._reader.skip(self._close)
        return True

    def _sees_close(self) -> Reading[bool]:
        return (yield from self._reader.spells(self._close, int(self._reader.unread[0] == "\n")))

    def _sees_opener(self) -> Reading[bool]:
        tag = yield from self._matcher.tag()
        return tag is not None and tag.meant in self._matcher.openers

    def _ends_like_close(self, value: str) -> bool:
        """Whether it ends in a misspelt closing tag, or in one that closes nothing in the value."""
        if (last := _LAST_CLOSING_TAG.search(value)) and left_open(value, last[0]) < 0:
            return True
        return resembles(value.rstrip()[-len(self._close) :], self._close)

    def _missing(self, keyword: str) -> list[str]:
        """The keys under a keyword of the schema that the call has not given yet."""
        keys = self._parameters.get(keyword)
        listed = keys if isinstance(keys, dict | list) else []
        return [key for key in listed if isinstance(key, str) and key not in self._given]
