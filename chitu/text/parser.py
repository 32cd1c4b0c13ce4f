"""Splits a reply into reasoning, text and tool calls, as it arrives."""

from string import ascii_letters, digits, whitespace

from chitu.text.calls import CallReader
from chitu.text.events import Piece
from chitu.text.formats import Layout, ToolFormat
from chitu.text.reader import Reader, Reading
from chitu.text.reasoning import ReasoningSplitter

_WORD = frozenset(ascii_letters + digits + "_-")


class Parser:
    """The last stage of the pipeline. Markup, and the space around it, reach no piece.

    `feed` is `split` and then `read`, for a caller that has no stop strings to put between them.
    """

    def __init__(self, layout: Layout) -> None:
        self.called = False
        self.complete = False  # the reply has made the one call that it may
        self._layout = layout
        self._splitter = ReasoningSplitter(layout)
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._calls: CallReader | None = None
        self._said = 0  # characters of text
        self._in_word = False  # the text so far ends inside one
        self._reading = self._answer()

    def breaks_a_call(self, stop: str) -> bool:
        """Whether ending here would. A stop string such as `</tool_call>` is a call's own end."""
        if not (self._calls and self._calls.inside and (form := self._layout.calls)):
            return False
        return not (stop.strip() and stop.strip() in form.call_close + form.close)

    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        reasoning, answer = self.split(text, last=last)
        return reasoning + self.read(answer)

    def split(self, text: str, *, last: bool = False) -> tuple[list[Piece], str]:
        """The reasoning, and the text to `read`."""
        reasoning, answer = self._splitter.feed(text, last=last)
        return [Piece("reasoning", reasoning)] if reasoning else [], answer

    def read(self, answer: str) -> list[Piece]:
        self._reader.unread += answer
        next(self._reading, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def flush(self, *, cut: bool) -> list[Piece]:
        """Arguments that a limit has `cut` stay unclosed, so that they can't pass for whole."""
        pieces = self.feed("", last=True)
        self._reader.ended, self._reader.cut = True, cut
        return pieces + [p for p in self.read("") if not cut or p.kind != "call" or p.name]

    def _answer(self) -> Reading[None]:
        if self._layout.calls:
            yield from self._text_and_calls(self._layout.calls)
        if not self.called:
            yield from self._reader.until([], self._say)

    def _text_and_calls(self, form: ToolFormat) -> Reading[None]:
        reader, toolbox = self._reader, self._layout.toolbox
        self._calls = calls = CallReader(reader, form, toolbox, self._add_call)
        if self._layout.structured:  # a tag inside such text is just part of it
            for each in form.triggers:
                if (yield from calls.read(each)):
                    break
            return
        starts = form.triggers + calls.bare_starts()
        while start := (yield from reader.until(starts, self._say, trim=whitespace)):
            said = self._said
            if start in form.triggers:
                called = yield from calls.read(start)
            elif self._in_word and reader.unread[0] in _WORD:  # `ls` at the end of `tools`
                called = False
            else:
                called = yield from calls.read_bare(self._say)
            if not called and self._said == said:
                self._say(reader.pop(reader.unread.index(start) + 1))
            elif called and not toolbox.parallel:
                self.complete = True
                return

    def _say(self, text: str) -> None:
        if text:
            self._said += len(text)
            self._in_word = text[-1] in _WORD
            self._pieces.append(Piece("text", text))

    def _add_call(self, piece: Piece) -> None:
        self.called, self._in_word = True, False
        self._pieces.append(piece)
