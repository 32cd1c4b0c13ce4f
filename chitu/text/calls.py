"""Reads tool calls in any format, and passes their arguments on as JSON while they arrive."""

import re
from collections.abc import Callable
from contextlib import suppress

import msgspec

from chitu.text.conversation import Toolbox
from chitu.text.events import Piece
from chitu.text.formats import NAME, Tags, ToolFormat, to_json
from chitu.text.reader import Reader, Reading, Sink
from chitu.text.schemas import NOT_STRING, branches, read_value

_is_name = re.compile(NAME).fullmatch


class CallReader:
    """A call is announced as soon as its name is known. Until then it may turn out to be text."""

    def __init__(
        self, reader: Reader, form: ToolFormat, toolbox: Toolbox, emit: Callable[[Piece], None]
    ) -> None:
        self._reader = reader
        self._form = form
        self._toolbox = toolbox
        self._emit = emit
        self.count = 0
        self.inside = False  # a call has been announced, and has not ended

    def read(self, trigger: str) -> Reading[bool]:
        """Reads a run of calls, or nothing if no call comes next."""
        reader, form, before = self._reader, self._form, self.count
        reader.mark()
        more = yield from reader.take(form.open.replace(form.trigger, trigger))
        while more and (yield from self._call()):
            self.inside = False
            if not self._toolbox.parallel:
                return True
            reader.mark()
            yield from reader.take(form.separator)
        reader.rewind()
        if self.count == before:
            return False
        if reader.ended:  # it broke off the closing tag or one more call, and neither is text
            reader.pop(len(reader.unread))
        yield from reader.take(form.close)
        return True

    def _call(self) -> Reading[bool]:
        reader, form = self._reader, self._form
        if not (yield from reader.take(form.call_open)):
            return False
        if form.after_name is not None:
            return (yield from self._named(form.after_name))
        called = yield from self._object()
        if called:
            yield from reader.take(form.call_close)
        return called

    def _object(self) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`, in either order."""
        reader = self._reader
        name, has_arguments = None, False
        early: list[str] = []  # arguments that came before the name
        more = yield from reader.take("{")
        while more and (key := (yield from self._json())) and (yield from reader.take(":")):
            if key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from self._json_arguments(self._arguments if name else early.append)
            elif _names(value := (yield from self._json())) and key == "name" and not name:
                name = str(value)
                self._announce(name)
                self._arguments("".join(early))
            more = yield from reader.take(",")
        if name and not has_arguments:
            self._arguments("{}")
        yield from reader.take("}")
        return name is not None

    def _named(self, after_name: str) -> Reading[bool]:
        """A name, then arguments as JSON or in tags."""
        reader, form = self._reader, self._form
        yield from reader.span(str.isspace)
        name = yield from reader.span(_is_name)
        if not name:
            return False
        if form.bare_close and (yield from reader.take(form.bare_close, whole=True)):
            self._announce(name)
            self._arguments("{}")
            return True
        if not (yield from reader.take(after_name, whole=True)):
            return False
        # A format may have nothing after the name, and then any word would pass for one.
        if form.tags and not (yield from self._between_arguments(form.tags, "", whole=True)):
            return False
        self._announce(name)
        if form.tags:
            yield from self._tagged_arguments(form.tags, name)
        else:
            yield from self._json_arguments(self._arguments)
        yield from reader.take(form.call_close)
        return True

    def _json(self) -> Reading[object]:
        """A whole value, or None if it is not JSON."""
        parts: list[str] = []
        yield from self._reader.json_value(parts.append)
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode("".join(parts))
        return None

    def _json_arguments(self, sink: Sink) -> Reading[None]:
        if (yield from self._reader.sees("{", whole=True)):
            yield from self._reader.json_value(sink)
        else:  # some models quote the object, as OpenAI's API does
            quoted = yield from self._json()
            sink(quoted if isinstance(quoted, str) and quoted else "{}")

    def _tagged_arguments(self, tags: Tags, name: str) -> Reading[None]:
        reader = self._reader
        schemas = (tool.parameters for tool in self._toolbox.tools if tool.name == name)
        parameters = next(schemas, None) or {}
        self._arguments("{")
        comma = ""
        while (yield from reader.take(tags.open, whole=True)):
            parts: list[str] = []
            yield from reader.until([tags.string.split()[0]], parts.append)
            key = "".join(parts)
            if not (yield from reader.take(tags.string)):
                yield from reader.take(tags.json)
                types = NOT_STRING
            elif tags.string == tags.json:
                types = frozenset(branch["type"] for branch in branches(parameters, key))
            else:
                types = frozenset(["string"])
            self._arguments(f"{comma}{to_json(key)}: ")
            yield from self._tagged_value(tags, types)
            comma = ", "
        yield from reader.take(tags.open)  # all that is left of a tag that the end broke off
        self._arguments("}")

    def _tagged_value(self, tags: Tags, types: frozenset[str]) -> Reading[None]:
        if types == {"string"}:
            self._arguments('"')
            yield from self._raw(tags, lambda text: self._arguments(to_json(text)[1:-1]))
            self._arguments('"')
        else:
            parts: list[str] = []
            yield from self._raw(tags, parts.append)
            self._arguments(to_json(read_value("".join(parts), types)))

    def _raw(self, tags: Tags, sink: Sink) -> Reading[None]:
        """Nothing in a value is escaped, so a closing tag counts only if markup follows it."""
        reader = self._reader
        if tags.string.endswith("\n") and (yield from reader.peek()) == "\n":
            reader.pop(1)
        ends = {tags.close.rstrip(): tags.close, tags.close.strip(): tags.close}
        if tags.close_optional:
            ends |= {f"\n{tag.split()[0]}": "" for tag in (tags.open, self._form.call_close)}
        while end := (yield from reader.until(list(ends), sink)):
            if (yield from self._between_arguments(tags, ends[end], whole=False)):
                yield from reader.take(ends[end])
                return
            sink(reader.pop(1))

    def _between_arguments(self, tags: Tags, past: str, *, whole: bool) -> Reading[bool]:
        """Whether `past` comes next, and then another argument or the end of the call."""
        for following in (tags.open, self._form.call_close):
            if (yield from self._reader.sees(past + following, whole=whole)):
                return True
        return False

    def _announce(self, name: str) -> None:
        self._emit(Piece("call", "", self.count, name))
        self.count += 1
        self.inside = True

    def _arguments(self, text: str) -> None:
        if text:
            self._emit(Piece("call", text, self.count - 1))


def _names(value: object) -> bool:
    return isinstance(value, str) and _is_name(value) is not None
