"""One choice's way out: tokens -> text -> reasoning -> stops -> tool calls -> events."""

from chitu.protocol.messages import Output
from chitu.text.detokenizer import Detokenizer
from chitu.text.events import Event, FinishReason, Piece, merge
from chitu.text.parser import Parser
from chitu.text.stops import StopStrings


class Pipeline:
    """Takes tokens singly, so that its events join to the same whole however steps group them.

    Each stage has `feed`, which returns what is settled, and `flush`, which returns the rest.
    """

    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        stops: StopStrings,
        min_tokens: int,
        parser: Parser | None = None,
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
        pieces: list[Piece] = []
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

    def _pieces(self, text: str, last: bool) -> list[Piece]:
        self._characters += len(text)
        if self._parser:
            return self._parsed(self._parser, text, last)
        text = self._stops.feed(text, armed=self._tokens > self._min_tokens)
        if last:
            text += self._stops.flush()
        return [Piece("text", text)] if text else []

    def _parsed(self, parser: Parser, text: str, last: bool) -> list[Piece]:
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
