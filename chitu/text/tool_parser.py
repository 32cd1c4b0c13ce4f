"""The tool parser: reads calls in any `ToolFormat`, and streams their arguments as JSON.

Models make small mistakes in markup. A damaged call is either recovered exactly or left with
unclosed JSON, which no client will run. Either way, the calls around it are unharmed.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from chitu.text.conversation import OutputPiece, ToolConfig
from chitu.text.formats import ARGUMENT_KEYS, LABEL_KEYS, NAME, UNMARKED_STARTS, ToolFormat
from chitu.text.literals import LiteralParser
from chitu.text.reader import (
    Reading,
    Sink,
    StreamReader,
    TagMatcher,
    read_json_value,
    tags_in,
)
from chitu.text.tagged_arguments import TaggedArgumentParser

_UNCLOSED = "{"  # arguments that can't be read: clients take an empty string for none
_is_name = re.compile(NAME).fullmatch


class ToolParser:
    """Emits a call as soon as its name is known. Until then it may turn out to be text."""

    def __init__(
        self,
        reader: StreamReader,
        fmt: ToolFormat,
        tool_config: ToolConfig,
        emit: Callable[[OutputPiece], None],
    ) -> None:
        self._reader = reader
        self._format = fmt
        self._tool_config = tool_config
        self._emit = emit
        self._matcher = TagMatcher(reader, fmt, [tool.name for tool in tool_config.tools])
        self._boundaries = self._matcher.boundaries + (
            ['{"name"'] if fmt.after_name is None else []
        )
        # A grammar starts at the opener, so a call without one is not safe for a strict tool.
        self._unenforced = {
            t.name for t in tool_config.allowed or tool_config.tools if not t.strict
        }
        self.count = 0
        self.inside = False  # a call has been started, and has not ended

    def bare_starts(self) -> list[str]:
        """How a call may begin that lacks its opener."""
        fmt = self._format
        if not self._unenforced:
            return []
        if fmt.after_name is None:
            return [fmt.open_rest or "{"]
        if tags := tags_in(fmt.call_open_rest):
            return tags[:1]
        opening = fmt.open_rest + fmt.call_open_rest
        return [opening + name + fmt.after_name + fmt.first_mark for name in self._unenforced]

    def read(self, trigger: str) -> Reading[bool]:
        """Reads a run of calls, or nothing if no call comes next."""
        self._reader.mark()
        if not (yield from self._reader.take(trigger, whole=True)):
            return False
        yield from self._reader.take(trigger, whole=True)  # doubled
        return (yield from self._run(bare=False))

    def read_unmarked(self) -> Reading[bool]:
        """As `read`, at the start of a reply in a format that needs no trigger there."""
        reader, name = self._reader, ""
        reader.mark()
        for start in UNMARKED_STARTS:
            if (yield from reader.take(start + '"name": "', whole=True)):
                name = yield from reader.span(_is_name)
                break
        is_call = any(tool.name == name for tool in self._tool_config.tools) and (
            yield from reader.sees_any((f'", "{key}"' for key in ARGUMENT_KEYS), whole=True)
        )
        reader.rewind()
        return is_call and (yield from self._run(bare=False))

    def read_bare(self, emit_text: Sink) -> Reading[bool]:
        """As `read`, for a call to an offered tool that lacks its opener.

        JSON that proves to be no call goes to `emit_text`, so that its parts are not tried too.
        """
        reader = self._reader
        reader.mark()
        if self._format.after_name is None:
            may_be = yield from self._begins_like_a_call()
            reader.rewind()
            if not may_be:
                return False
            if not (yield from self._is_a_call((yield from self._json()))):
                emit_text(reader.since_mark())
                return False
        elif not (yield from self._ends_like_a_call()):
            reader.rewind()
            return False
        reader.rewind()
        return (yield from self._run(bare=True))

    def _run(self, *, bare: bool) -> Reading[bool]:
        reader, fmt, before = self._reader, self._format, self.count
        yield from reader.skip(fmt.open_rest)
        opening = fmt.call_open_rest
        while (yield from reader.take(opening)) and (yield from self._call(bare=bare)):
            self.inside = False
            if not self._tool_config.parallel:
                return True
            closed = yield from self._matcher.skip_closers()
            reader.mark()
            if closed and not fmt.call_open:  # or else any word might begin one more call
                return True
            yield from reader.skip(fmt.separator)
            opening, bare = fmt.call_open, bare and bool(fmt.open)
        broke_off = reader.ran_out
        reader.rewind()
        if self.count == before:
            return False
        yield from reader.skip(fmt.close)
        if fmt.close.startswith("]<") and not (yield from reader.sees(fmt.close)):
            yield from reader.skip("]")
            yield from self._matcher.skip_closers()
        closer = fmt.close or fmt.call_close
        if broke_off or (closer and (yield from reader.sees(closer))):
            reader.pop(len(reader.unread))  # the end broke off a tag or one more call
        return True

    def _call(self, *, bare: bool) -> Reading[bool]:
        reader, fmt = self._reader, self._format
        if fmt.after_name is None:
            called = yield from self._object()
        else:
            yield from reader.span(str.isspace)
            name = (yield from reader.span(_is_name)).removeprefix(fmt.namespace)
            name = re.sub(r":\d+\Z", "", name) if fmt.numbered else name
            if fmt.before_id and (yield from reader.take(fmt.before_id, whole=True)):
                yield from reader.span(_is_name)
            if not name or (bare and name not in self._unenforced):
                return False
            if fmt.bare_close and (yield from reader.take(fmt.bare_close, whole=True)):
                self._start_call(name)
                self._arguments("{}")
                return True
            called = yield from self._after_name(name, fmt.after_name)
        self.inside &= bool(fmt.call_close or fmt.close)  # or else its arguments end it
        if called and not (fmt.call_close and (yield from reader.take(fmt.call_close))):
            yield from reader.skip("}")
            yield from reader.skip(fmt.call_close.partition("<")[0])  # a code fence
        return called

    def _object(self) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`, in either order."""
        reader = self._reader
        name, has_arguments, only_labels = None, False, True
        early: list[str] = []  # arguments that came before the name
        more = yield from reader.take("{")
        while more and (yield from reader.sees('"', whole=True)):
            key = yield from self._json()
            only_labels &= key in LABEL_KEYS
            if not (yield from reader.take(":")):
                break
            if key in ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                yield from self._json_arguments(self._arguments if name else early.append)
            elif _is_name_string(value := (yield from self._json())) and key == "name" and not name:
                name = str(value)
                self._start_call(name)
                self._arguments("".join(early))
            more = yield from reader.take(",")
        closed = yield from reader.take("}")
        if name and not has_arguments:
            valid = only_labels and (closed or (yield from reader.sees("<")))
            self._arguments("{}" if valid else _UNCLOSED)
        return name is not None

    def _after_name(self, name: str, after_name: str) -> Reading[bool]:
        """Arguments as JSON, as literals or in tags."""
        reader, fmt = self._reader, self._format
        if not (yield from reader.take(after_name, whole=True)):
            return False
        if fmt.literals:
            if not (yield from reader.spells(fmt.literals.open)):
                return False
            self._start_call(name)
            literals = LiteralParser(reader, fmt.literals, self._boundaries, self._arguments)
            if not (yield from literals.read()):
                yield from self._skip_the_rest()
            return True
        if not fmt.tags:
            self._start_call(name)
            yield from reader.skip(after_name)
            yield from self._json_arguments(self._arguments)
            return True
        # A format may have nothing after the name, and then any word would pass for one.
        if not (yield from reader.sees_any([fmt.tags.open, *self._matcher.closers], whole=True)):
            return False
        self._start_call(name)
        schemas = (tool.parameters for tool in self._tool_config.tools if tool.name == name)
        parameters = next(schemas, None) or {}
        arguments = TaggedArgumentParser(reader, self._matcher, fmt, parameters, self._arguments)
        if not (yield from arguments.read()):
            yield from self._skip_the_rest()
        return True

    def _begins_like_a_call(self) -> Reading[bool]:
        """A few characters tell nearly every answer in JSON from a call, so it keeps streaming."""
        reader, fmt = self._reader, self._format
        yield from reader.take(fmt.open_rest)
        if (yield from reader.take('{"name": "', whole=True)):
            return (yield from reader.span(_is_name)) in self._unenforced
        return (yield from reader.sees('{"arguments"', whole=True))

    def _ends_like_a_call(self) -> Reading[bool]:
        """Prose may quote a call, so the closer must follow, or the reply end with its last tag."""
        reader, fmt, closers = self._reader, self._format, self._matcher.closers
        trial = ToolParser(reader, fmt, self._tool_config, lambda _: None)
        opening = fmt.call_open_rest
        yield from reader.skip(fmt.open_rest)
        while (yield from reader.take(opening)) and (yield from trial._call(bare=True)):
            yield from reader.skip(fmt.close.partition("<")[0])  # the end of a list
            yield from self._matcher.skip_closers()
            written = reader.since_mark().rstrip()
            if written.endswith(tuple(closers[-1:])):
                return True
            if not (yield from reader.peek((yield from reader.past_space()))):
                # Prose may well end in `f()`, so that alone is no call.
                inner = [fmt.tags.close.strip(), fmt.bare_close] if fmt.tags else ["}", "```", ")]"]
                return not reader.cut and written.endswith((*closers, *filter(None, inner)))
            if not fmt.open:  # or else one closer serves all the calls
                break
            yield from reader.skip(fmt.separator)
        return False

    def _is_a_call(self, value: object) -> Reading[bool]:
        """The closing tag shows it. Where the format has none, the reply must end here."""
        reader, fmt = self._reader, self._format
        calls: list[Any] = value if isinstance(value, list) else [value]
        names = [call.get("name") if isinstance(call, dict) else None for call in calls]
        if not all(_is_name_string(name) and name in self._unenforced for name in names):
            return False
        if fmt.call_close:
            return (yield from reader.sees(fmt.call_close, whole=True))
        if (yield from reader.sees_any(self._matcher.closers, whole=True)):
            return True
        following = yield from reader.peek((yield from reader.past_space()))
        may_end = not following or (fmt.unmarked and (yield from reader.sees(fmt.separator + "{")))
        return may_end and all(fmt.arguments_key in call for call in calls)

    def _json(self) -> Reading[object]:
        """A whole value, or None if it is not JSON."""
        parts: list[str] = []
        yield from read_json_value(self._reader, parts.append, self._boundaries)
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode("".join(parts))
        return None

    def _json_arguments(self, sink: Sink) -> Reading[None]:
        reader = self._reader
        if (yield from reader.sees("{", whole=True)):
            yield from read_json_value(reader, sink, self._boundaries)
            return
        for nothing in ("null", "[]", '""'):
            if (yield from reader.take(nothing, whole=True)):
                sink("{}")
                return
        if (yield from reader.sees(self._format.frame("")[1] or self._boundaries[-1])):
            sink("{}")
        elif isinstance(quoted := (yield from self._json()), str):
            sink(quoted)  # some models quote the object, as OpenAI's API does
        else:
            sink(_UNCLOSED)
            yield from self._skip_the_rest()

    def _skip_the_rest(self) -> Reading[None]:
        reader, openings = self._reader, self._matcher.openings
        while end := (yield from reader.until([*self._boundaries, *openings], lambda _: None)):
            if end in self._boundaries or not _is_name(reader.since_mark()[-1:]):
                break
            reader.pop(1)  # `sh` at the end of `bash`

    def _start_call(self, name: str) -> None:
        self._emit(OutputPiece("call", "", self.count, name))
        self.count += 1
        self.inside = True

    def _arguments(self, text: str) -> None:
        if text:
            self._emit(OutputPiece("call", text, self.count - 1))


def _is_name_string(value: object) -> bool:
    return isinstance(value, str) and _is_name(value) is not None
