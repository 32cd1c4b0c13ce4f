"""Splits a reply into reasoning, text and tool calls, as it arrives."""

from functools import partial
from string import whitespace

from chitu.text.calls import CallReader
from chitu.text.events import Kind, Piece
from chitu.text.formats import Layout, ReasoningFormat, ToolFormat
from chitu.text.reader import Reader, Reading


class Parser:
    """The last stage of the pipeline. Markup, and the space around it, reach no piece."""

    def __init__(self, layout: Layout) -> None:
        self.called = False
        self.complete = False  # the reply has made the one call that it may
        self._layout = layout
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._calls: CallReader | None = None
        self._reading = self._reply()

    def breaks_a_call(self, stop: str) -> bool:
        """Whether ending here would. A stop string such as `</tool_call>` is a call's own end."""
        if not (self._calls and self._calls.inside and (form := self._layout.calls)):
            return False
        return not (stop.strip() and stop.strip() in form.call_close + form.close)

    def feed(self, text: str) -> list[Piece]:
        self._reader.unread += text
        next(self._reading, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def flush(self, *, cut: bool) -> list[Piece]:
        """Arguments that a limit has `cut` stay unclosed, so that they can't pass for whole."""
        self._reader.ended = True
        pieces = self.feed("")
        return [piece for piece in pieces if not cut or piece.kind != "call" or piece.name]

    def _reply(self) -> Reading[None]:
        layout = self._layout
        if layout.reasoning:
            yield from self._reasoning(layout.reasoning)
        if layout.calls:
            yield from self._text_and_calls(layout.calls)
        if not self.called:
            yield from self._reader.until([], partial(self._say, "text"))

    def _reasoning(self, form: ReasoningFormat) -> Reading[None]:
        reader = self._reader
        if (yield from reader.take(form.open, whole=True)) or self._layout.reasoning_open:
            yield from reader.span("\n".__eq__)
            ends = self._layout.reasoning_ends
            yield from reader.until(ends, partial(self._say, "reasoning"), trim="\n")
            yield from reader.take(form.close)
            yield from reader.span("\n".__eq__)

    def _text_and_calls(self, form: ToolFormat) -> Reading[None]:
        reader, toolbox, say = self._reader, self._layout.toolbox, partial(self._say, "text")
        self._calls = calls = CallReader(reader, form, toolbox, self._add_call)
        if self._layout.structured:  # a tag inside such text is just part of it
            for each in form.triggers:
                if (yield from calls.read(each)):
                    break
            return
        while trigger := (yield from reader.until(form.triggers, say, trim=whitespace)):
            if not (yield from calls.read(trigger)):
                say(reader.pop(reader.unread.index(trigger) + len(trigger)))
            elif not toolbox.parallel:
                self.complete = True
                return

    def _say(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))

    def _add_call(self, piece: Piece) -> None:
        self.called = True
        self._pieces.append(piece)
