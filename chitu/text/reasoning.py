"""Parts a reply's reasoning from its answer, as it arrives."""

from chitu.text.calls import CallReader
from chitu.text.events import Piece
from chitu.text.formats import Layout
from chitu.text.reader import Reader, Reading


class ReasoningSplitter:
    """The tags, and the newlines around them, belong to neither part."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._reader = Reader()
        self._reasoning: list[str] = []
        self._reading = self._read()
        self._answering = False

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """What is now known to be reasoning, and answer. None of the answer is held once begun."""
        if self._answering:
            return "", text
        reader = self._reader
        reader.unread += text
        reader.ended = last
        next(self._reading, None)
        reasoning = "".join(self._reasoning)
        self._reasoning.clear()
        return reasoning, reader.unread if self._answering else ""

    def _read(self) -> Reading[None]:
        reader, layout, keep = self._reader, self._layout, self._reasoning.append
        form = layout.reasoning
        if form and ((yield from reader.take(form.open, whole=True)) or layout.reasoning_open):
            yield from reader.span("\n".__eq__)
            while end := (yield from reader.until(layout.reasoning_ends, keep, trim="\n")):
                if end == form.close or (yield from self._call_follows(end)):
                    break
                keep(reader.pop(reader.unread.index(end) + len(end)))
            yield from reader.take(form.close)
            yield from reader.span("\n".__eq__)
        self._answering = True

    def _call_follows(self, trigger: str) -> Reading[bool]:
        """Tries a copy of the text, as far as a call's name."""
        form, toolbox = self._layout.calls, self._layout.toolbox
        assert form
        pieces: list[Piece] = []
        reader, copy, copied = self._reader, Reader(), 0
        calls = CallReader(copy, form, toolbox, pieces.append)
        reading = calls.read(trigger)
        while True:
            copy.unread += reader.unread[copied:]
            copy.ended, copied = reader.ended, len(reader.unread)
            if next(reading, "done") or pieces:
                break
            yield
        if pieces and not form.frame("")[0].strip():  # with no markup, any word passes for a name
            return any(tool.name == pieces[0].name for tool in toolbox.tools)
        return bool(pieces)
