"""One choice's way out: tokens -> text -> stops -> events."""

from typing import Literal

from chitu.protocol.messages import Output
from chitu.text.detokenizer import Detokenizer
from chitu.text.events import Event
from chitu.text.stops import StopStrings


class Pipeline:
    """Takes tokens singly, so that its events join to the same whole however steps group them.

    Each stage has `feed`, which returns what is settled, and `flush`, which returns the rest.
    """

    def __init__(
        self, index: int, detokenizer: Detokenizer, stops: StopStrings, min_tokens: int
    ) -> None:
        self._index = index
        self._detokenizer = detokenizer
        self._stops = stops
        self._min_tokens = min_tokens
        self._first = True
        self._tokens = 0
        self._characters = 0

    def feed(self, output: Output) -> Event:
        """The event for an engine's output. Nothing may follow one that has a finish reason."""
        assert output.finish != "error"
        finish: Literal["stop", "length"] | None = output.finish
        stop_token = output.tokens[-1] if finish == "stop" else None
        text, offsets = "", []
        for count, token in enumerate(output.tokens, 1):
            offsets.append(self._characters)
            self._tokens += 1
            if stop_token is None or count < len(output.tokens):  # a stop token has no text
                text += self._settle(self._detokenizer.feed(token))
            if self._stops.found:
                break
        if finish and not self._stops.found:
            text += self._settle(self._detokenizer.flush()) + self._stops.flush()

        first, self._first = self._first, False
        return Event(
            index=self._index,
            text=text,
            token_ids=output.tokens[: len(offsets)],
            offsets=offsets,
            logprobs=output.logprobs[: len(offsets)],
            first=first,
            prompt_logprobs=output.prompt_logprobs,
            cached_tokens=output.cached_tokens,
            finish_reason="stop" if self._stops.found else finish,
            stop_reason=self._stops.found or stop_token,
        )

    def _settle(self, piece: str) -> str:
        self._characters += len(piece)
        return self._stops.feed(piece, armed=self._tokens > self._min_tokens)
