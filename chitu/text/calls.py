"""Reads tool calls in any format, and passes their arguments on as JSON while they arrive."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from chitu.text.conversation import Toolbox
from chitu.text.events import Piece
from chitu.text.formats import NAME, ToolFormat
from chitu.text.json_value import json_value
from chitu.text.markup import Markup, tags_in
from chitu.text.reader import Reader, Reading, Sink
from chitu.text.tagged import TaggedArguments

_ARGUMENTS = ("arguments", "parameters")
_LABELS = ("name", "id", "type")  # members of a call that can't be its arguments
_UNCLOSED = "{"  # arguments that can't be read: clients take an empty string for none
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
        self._markup = Markup(reader, form, [tool.name for tool in toolbox.tools])
        self._borders = self._markup.borders + (['{"name"'] if form.after_name is None else [])
        # A grammar takes hold at the opener, so a call without one has not been held to it.
        self._unenforced = {t.name for t in toolbox.allowed or toolbox.tools if not t.strict}
        self.count = 0
        self.inside = False  # a call has been announced, and has not ended

    def bare_starts(self) -> list[str]:
        """How a call may begin that lacks its opener."""
        form = self._form
        if not self._unenforced:
            return []
        if form.after_name is None:
            return [form.open.removeprefix(form.trigger) or "{"]
        tags = tags_in(form.call_open.removeprefix(form.trigger))
        return tags[:1] or [f"{name}{form.after_name}<" for name in self._unenforced]

    def read(self, trigger: str) -> Reading[bool]:
        """Reads a run of calls, or nothing if no call comes next."""
        self._reader.mark()
        if not (yield from self._reader.take(trigger, whole=True)):
            return False
        yield from self._reader.take(trigger, whole=True)  # doubled
        return (yield from self._run(bare=False))

    def read_bare(self, say: Sink) -> Reading[bool]:
        """As `read`, for a call to an offered tool that lacks its opener.

        JSON that proves to be no call is passed to `say`, so that its parts are not tried too.
        """
        reader = self._reader
        reader.mark()
        if self._form.after_name is None:
            may_be = yield from self._begins_like_a_call()
            reader.rewind()
            if not may_be:
                return False
            if not (yield from self._is_a_call((yield from self._json()))):
                say(reader.since_mark())
                return False
        elif not (yield from self._ends_like_a_call()):
            reader.rewind()
            return False
        reader.rewind()
        return (yield from self._run(bare=True))

    def _run(self, *, bare: bool) -> Reading[bool]:
        reader, form, before = self._reader, self._form, self.count
        yield from reader.skip(form.open.removeprefix(form.trigger))
        opening = form.call_open.removeprefix(form.trigger)
        while (yield from reader.take(opening)) and (yield from self._call(bare=bare)):
            self.inside = False
            if not self._toolbox.parallel:
                return True
            yield from self._markup.skip_closers()
            reader.mark()
            yield from reader.skip(form.separator)
            opening, bare = form.call_open, bare and bool(form.open)
        broke_off = reader.ran_out
        reader.rewind()
        if self.count == before:
            return False
        yield from reader.skip(form.close)
        if broke_off or (yield from reader.sees(form.close or form.call_close)):
            reader.pop(len(reader.unread))  # the end broke off a tag or one more call
        return True

    def _call(self, *, bare: bool) -> Reading[bool]:
        reader, form = self._reader, self._form
        if form.after_name is None:
            called = yield from self._object()
        else:
            yield from reader.span(str.isspace)
            name = yield from reader.span(_is_name)
            if not name or (bare and name not in self._unenforced):
                return False
            if form.bare_close and (yield from reader.take(form.bare_close, whole=True)):
                self._announce(name)
                self._arguments("{}")
                return True
            called = yield from self._after_name(name, form.after_name)
        if called and not (form.call_close and (yield from reader.take(form.call_close))):
            yield from reader.skip("}")
            yield from reader.skip(form.call_close.partition("<")[0])  # a code fence
        return called

    def _object(self) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`, in either order."""
        reader = self._reader
        name, has_arguments, only_labels = None, False, True
        early: list[str] = []  # arguments that came before the name
        more = yield from reader.take("{")
        while more and (yield from reader.sees('"', whole=True)):
            key = yield from self._json()
            only_labels &= key in _LABELS
            if not (yield from reader.take(":")):
                break
            if key in _ARGUMENTS and not has_arguments:
                has_arguments = True
                yield from self._json_arguments(self._arguments if name else early.append)
            elif _names(value := (yield from self._json())) and key == "name" and not name:
                name = str(value)
                self._announce(name)
                self._arguments("".join(early))
            more = yield from reader.take(",")
        closed = yield from reader.take("}")
        if name and not has_arguments:
            sound = only_labels and (closed or (yield from reader.sees("<")))
            self._arguments("{}" if sound else _UNCLOSED)
        return name is not None

    def _after_name(self, name: str, after_name: str) -> Reading[bool]:
        """Arguments as JSON or in tags."""
        reader, form = self._reader, self._form
        if not (yield from reader.take(after_name, whole=True)):
            return False
        if not form.tags:
            self._announce(name)
            yield from reader.skip(after_name)
            yield from self._json_arguments(self._arguments)
            return True
        # A format may have nothing after the name, and then any word would pass for one.
        for following in (form.tags.open, *self._markup.closers):
            if (yield from reader.sees(following, whole=True)):
                break
        else:
            return False
        self._announce(name)
        schemas = (tool.parameters for tool in self._toolbox.tools if tool.name == name)
        parameters = next(schemas, None) or {}
        arguments = TaggedArguments(reader, self._markup, form, parameters, self._arguments)
        if not (yield from arguments.read()):
            yield from self._skip_the_rest()
        return True

    def _begins_like_a_call(self) -> Reading[bool]:
        """A few characters tell nearly every answer in JSON from a call, so it keeps streaming."""
        reader, form = self._reader, self._form
        yield from reader.take(form.open.removeprefix(form.trigger))
        if (yield from reader.take('{"name": "', whole=True)):
            return (yield from reader.span(_is_name)) in self._unenforced
        return (yield from reader.sees('{"arguments"', whole=True))

    def _ends_like_a_call(self) -> Reading[bool]:
        """Prose may quote a call, so the closer must follow, or the reply end with its last tag."""
        reader, form, closers = self._reader, self._form, self._markup.closers
        trial = CallReader(reader, form, self._toolbox, lambda _: None)
        opening = form.call_open.removeprefix(form.trigger)
        while (yield from reader.take(opening)) and (yield from trial._call(bare=True)):
            yield from self._markup.skip_closers()
            written = reader.since_mark().rstrip()
            if written.endswith(closers[-1]):
                return True
            if not (yield from reader.peek((yield from reader.past_space()))):
                inner = [form.tags.close.strip(), form.bare_close] if form.tags else ["}", "```"]
                return not reader.cut and written.endswith((*closers, *filter(None, inner)))
            if not form.open:  # or else one closer serves all the calls
                break
        return False

    def _is_a_call(self, value: object) -> Reading[bool]:
        """The closing tag shows it. Where the format has none, the reply must end here."""
        reader, form = self._reader, self._form
        calls: list[Any] = value if isinstance(value, list) else [value]
        names = [call.get("name") if isinstance(call, dict) else None for call in calls]
        if not all(_names(name) and name in self._unenforced for name in names):
            return False
        if form.call_close:
            return (yield from reader.sees(form.call_close, whole=True))
        following = yield from reader.peek((yield from reader.past_space()))
        return not following and all("arguments" in call for call in calls)

    def _json(self) -> Reading[object]:
        """A whole value, or None if it is not JSON."""
        parts: list[str] = []
        yield from json_value(self._reader, parts.append, self._borders)
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode("".join(parts))
        return None

    def _json_arguments(self, sink: Sink) -> Reading[None]:
        reader = self._reader
        if (yield from reader.sees("{", whole=True)):
            yield from json_value(reader, sink, self._borders)
            return
        for nothing in ("null", "[]", '""'):
            if (yield from reader.take(nothing, whole=True)):
                sink("{}")
                return
        if (yield from reader.sees(self._form.frame("")[1])):
            sink("{}")
        elif isinstance(quoted := (yield from self._json()), str):
            sink(quoted)  # some models quote the object, as OpenAI's API does
        else:
            sink(_UNCLOSED)
            yield from self._skip_the_rest()

    def _skip_the_rest(self) -> Reading[None]:
        reader, openings = self._reader, self._markup.openings
        while end := (yield from reader.until([*self._borders, *openings], lambda _: None)):
            if end in self._borders or not _is_name(reader.since_mark()[-1:]):
                break
            reader.pop(1)  # `sh` at the end of `bash`

    def _announce(self, name: str) -> None:
        self._emit(Piece("call", "", self.count, name))
        self.count += 1
        self.inside = True

    def _arguments(self, text: str) -> None:
        if text:
            self._emit(Piece("call", text, self.count - 1))


def _names(value: object) -> bool:
    return isinstance(value, str) and _is_name(value) is not None
