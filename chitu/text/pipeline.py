"""The output pipeline of one choice, from the engine's tokens to events.

detokenizer -> reasoning parser -> stop strings -> tool parser
"""

from collections.abc import Sequence
from string import ascii_letters, digits, whitespace

from chitu.protocol.messages import Output
from chitu.text.conversation import Event, FinishReason, OutputPiece, merge
from chitu.text.formats import ReplyLayout, ToolFormat
from chitu.text.harmony import read_channels
from chitu.text.reader import Reading, StreamReader
from chitu.text.tokenizer import Detokenizer
from chitu.text.tool_parser import ToolParser

_WORD = frozenset(ascii_letters + digits + "_-")


class ReasoningParser:
    """Splits a reply into reasoning and answer. The tags and their newlines are in neither."""

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self._reader = StreamReader()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._reading = self._read()
        self._answering = False

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The new reasoning and the new answer. Once no more tags can come, nothing is held."""
        if self._answering:
            return "", text
        reader = self._reader
        reader.unread += text
        reader.ended = last
        next(self._reading, None)
        reasoning, answer = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return reasoning, answer + reader.unread if self._answering else answer

    def _read(self) -> Reading[None]:
        reader, layout, keep = self._reader, self._layout, self._reasoning.append
        fmt = layout.reasoning
        if fmt and fmt.channels:
            yield from read_channels(reader, layout, keep, self._answer.append)
        elif fmt and ((yield from reader.take(fmt.open, whole=True)) or layout.reasoning_open):
            is_gap = (" \n" if fmt.close.endswith(":") else "\n").__contains__  # after a tag
            yield from reader.span(is_gap)
            while end := (yield from reader.until(layout.reasoning_ends, keep, trim="\n")):
                if end == fmt.close or (yield from self._call_follows(end)):
                    break
                keep(reader.pop(reader.unread.index(end) + len(end)))
            yield from reader.take(fmt.close)
            yield from reader.span(is_gap)
            if fmt.around_answer and not layout.structured:
                yield from self._unwrap(*fmt.around_answer)
        self._answering = True

    def _unwrap(self, opening: str, closing: str) -> Reading[None]:
        """Only a closing tag that ends the reply is markup."""
        reader, keep = self._reader, self._answer.append
        if not (yield from reader.take(opening, whole=True)):
            return
        yield from reader.span("\n".__eq__)
        while (yield from reader.until([closing], keep, trim="\n")):
            end = yield from reader.past_space(reader.unread.index(closing) + len(closing))
            text = reader.pop(end)
            keep(text if reader.unread else "")

    def _call_follows(self, trigger: str) -> Reading[bool]:
        """Runs a tool parser on a copy of the text, as far as a call's name."""
        fmt, tool_config = self._layout.calls, self._layout.tool_config
        assert fmt
        pieces: list[OutputPiece] = []
        reader, copy, copied = self._reader, StreamReader(), 0
        calls = ToolParser(copy, fmt, tool_config, pieces.append)
        reading = calls.read(trigger)
        while True:
            copy.unread += reader.unread[copied:]
            copy.ended, copied = reader.ended, len(reader.unread)
            if next(reading, "done") or pieces:
                break
            yield
        if pieces and not fmt.frame("")[0].strip():  # with no markup, any word passes for a name
            return any(tool.name == pieces[0].name for tool in tool_config.tools)
        return bool(pieces)


class StopStrings:
    """Lets text through until a stop string ends, holding back whatever might begin one.

    The stop that ends first wins, so the result is the same however the text was split.
    If it is `kept`, the text ends with it, and nothing has to be held back.
    """

    def __init__(self, stops: Sequence[str], *, kept: bool = False) -> None:
        self.kept = kept
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def feed(self, piece: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. A stop that ends in an unarmed piece is ignored."""
        if not self._stops:
            return piece
        text = self._held + piece
        if armed and (match := self._first_match(text)):
            start, self.found = match
            shown, self._held = len(self._held), ""
            return text[shown : start + len(self.found)] if self.kept else text[:start]
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        self._held = text[safe:]
        return piece if self.kept else text[:safe]

    def flush(self) -> str:
        """The held text, which turned out to begin no stop string."""
        held, self._held = self._held, ""
        return "" if self.kept else held

    def _first_match(self, text: str) -> tuple[int, str] | None:
        """Where a stop starts, among those that end after the held text."""
        matches = [
            (start, stop)
            for stop in self._stops
            if (start := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        return min(matches, key=lambda match: (match[0] + len(match[1]), match[0]), default=None)

    def _begins_a_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)


class OutputParser:
    """Runs the reasoning parser and the tool parser. Markup and the space around it are dropped.

    `feed` is `split` and then `read`, for a caller that has no stop strings to put between them.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        self.called = False
        self.complete = False  # the reply has made the last call that it may
        self._layout = layout
        self._reasoning_parser = ReasoningParser(layout)
        self._reader = StreamReader()
        self._pieces: list[OutputPiece] = []
        self._tool_parser: ToolParser | None = None
        self._text_length = 0  # characters of text
        self._in_word = False  # the text so far ends inside one
        self._reading = self._answer()

    def breaks_a_call(self, stop: str) -> bool:
        """Whether stopping here cuts a call short. A stop such as `</tool_call>` does not."""
        if not (self._tool_parser and self._tool_parser.inside and (fmt := self._layout.calls)):
            return False
        return not (stop.strip() and stop.strip() in fmt.call_close + fmt.close + (fmt.end or ""))

    def feed(self, text: str, *, last: bool = False) -> list[OutputPiece]:
        reasoning, answer = self.split(text, last=last)
        return reasoning + self.read(answer)

    def split(self, text: str, *, last: bool = False) -> tuple[list[OutputPiece], str]:
        """The reasoning, and the text to `read`."""
        reasoning, answer = self._reasoning_parser.feed(text, last=last)
        return [OutputPiece("reasoning", reasoning)] if reasoning else [], answer

    def read(self, answer: str) -> list[OutputPiece]:
        self._reader.unread += answer
        next(self._reading, None)
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def flush(self, *, cut: bool) -> list[OutputPiece]:
        """Arguments that a limit has `cut` stay unclosed, so that they can't pass for whole."""
        pieces = self.feed("", last=True)
        self._reader.ended, self._reader.cut = True, cut
        return pieces + [p for p in self.read("") if not cut or p.kind != "call" or p.name]

    def _answer(self) -> Reading[None]:
        if self._layout.calls:
            yield from self._text_and_calls(self._layout.calls)
        if not self.called:
            yield from self._reader.until([], self._emit_text)

    def _text_and_calls(self, fmt: ToolFormat) -> Reading[None]:
        reader, tool_config = self._reader, self._layout.tool_config
        self._tool_parser = calls = ToolParser(reader, fmt, tool_config, self._add_call)
        if self._layout.structured:  # a tag inside such text is just part of it
            for each in fmt.triggers:
                if (yield from calls.read(each)):
                    break
            return
        if fmt.unmarked and (yield from calls.read_unmarked()) and (yield from self._is_over(fmt)):
            return
        starts = fmt.triggers + calls.bare_starts()
        while start := (yield from reader.until(starts, self._emit_text, trim=whitespace)):
            length_before = self._text_length
            if start in fmt.triggers:
                called = yield from calls.read(start)
            elif self._in_word and reader.unread[0] in _WORD:  # `ls` at the end of `tools`
                called = False
            else:
                called = yield from calls.read_bare(self._emit_text)
            if not called and self._text_length == length_before:
                self._emit_text(reader.pop(reader.unread.index(start) + 1))
            elif called and (yield from self._is_over(fmt)):
                return

    def _is_over(self, fmt: ToolFormat) -> Reading[bool]:
        """Whether the calls just read are the last thing in the reply."""
        self.complete = not self._layout.tool_config.parallel or (
            fmt.end is not None and (yield from self._reader.take(fmt.end))
        )
        return self.complete

    def _emit_text(self, text: str) -> None:
        if text:
            self._text_length += len(text)
            self._in_word = text[-1] in _WORD
            self._pieces.append(OutputPiece("text", text))

    def _add_call(self, piece: OutputPiece) -> None:
        self.called, self._in_word = True, False
        self._pieces.append(piece)


class OutputPipeline:
    """Takes tokens singly, so that its events join to the same whole however steps group them.

    Each stage has `feed`, which returns what is settled, and `flush`, which returns the rest.
    """

    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        stops: StopStrings,
        min_tokens: int,
        parser: OutputParser | None = None,
    ) -> None:
        self._index = index
        self._detokenizer = detokenizer
        self._stops = stops
        self._min_tokens = min_tokens
        self._parser = parser
        self._first = True
        self._tokens = 0
        self._characters = 0
        self._early = 0  # the characters of the first `min_tokens` tokens
        self.reasoning_tokens = 0  # up to the one that settled the last of the reasoning

    def feed(self, output: Output) -> Event:
        """The event for an engine's output. Nothing may follow one that has a finish reason."""
        assert output.finish != "error"
        finish: FinishReason | None = output.finish
        stop_reason: str | int | None = output.tokens[-1] if finish == "stop" else None
        parser = self._parser
        pieces: list[OutputPiece] = []
        offsets = []
        for count, token in enumerate(output.tokens, 1):
            offsets.append(self._characters)
            self._tokens += 1
            # A stop token has no text, unless stops are kept.
            if stop_reason is None or count < len(output.tokens) or self._stops.kept:
                pieces += self._pieces(self._detokenizer.feed(token), last=False)
            if self._stops.found or (parser and parser.complete):
                finish, stop_reason = "stop", self._stops.found
                break
        else:
            if finish:
                pieces += self._pieces(self._detokenizer.flush(), last=True)
                if self._stops.found:
                    finish, stop_reason = "stop", self._stops.found
        if finish and parser:
            found = self._stops.found
            cut = finish == "length" or bool(found and parser.breaks_a_call(found))
            pieces += parser.flush(cut=cut)
            if parser.called and not cut:
                finish = "tool_calls"

        first, self._first = self._first, False
        return Event(
            index=self._index,
            pieces=merge(pieces) if len(pieces) > 1 else pieces,
            token_ids=list(output.tokens[: len(offsets)]),
            offsets=offsets,
            logprobs=list(output.logprobs[: len(offsets)]),
            first=first,
            prompt_logprobs=list(output.prompt_logprobs),
            cached_tokens=output.cached_tokens,
            finish_reason=finish,
            stop_reason=stop_reason,
        )

    def _pieces(self, text: str, last: bool) -> list[OutputPiece]:
        self._characters += len(text)
        if self._parser:
            return self._parsed(self._parser, text, last)
        text = self._stops.feed(text, armed=self._tokens > self._min_tokens)
        if last:
            text += self._stops.flush()
        return [OutputPiece("text", text)] if text else []

    def _parsed(self, parser: OutputParser, text: str, last: bool) -> list[OutputPiece]:
        stops = self._stops
        if self._tokens <= self._min_tokens:
            self._early = self._characters
        reasoning, answer = parser.split(text, last=last)
        if reasoning:
            self.reasoning_tokens = self._tokens
        # The answer's start may have been held back since before stops were armed.
        early = max(self._early - (self._characters - len(answer)), 0)
        text = stops.feed(answer[:early], armed=False) if early else ""
        text += stops.feed(answer[early:]) if answer[early:] else ""
        if last:
            text += stops.flush()
        return reasoning + parser.read(text) if text else reasoning
