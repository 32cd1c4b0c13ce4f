"""The one form of output. Every API dialect converts from it."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, structs

from chitu.protocol.messages import Logprob

Kind = Literal["reasoning", "text", "call"]
FinishReason = Literal["stop", "length", "tool_calls"]


class Piece(Struct, frozen=True):
    """A run of reasoning, of text, or of one call's arguments, which are JSON."""

    kind: Kind
    text: str
    call: int = 0  # which of the choice's calls
    name: str = ""  # the function's, in a call's first piece

    def continues(self, earlier: "Piece") -> bool:
        return self.kind == earlier.kind and self.call == earlier.call


class Event(Struct, kw_only=True):
    """What one choice gained in a step. A whole choice is an event too: see `join`."""

    index: int  # of the choice, counting through all the prompts of a call
    pieces: list[Piece]  # in the order in which they were written
    token_ids: list[int]
    offsets: list[int]  # where each token begins in what the choice wrote
    logprobs: list[Logprob]  # one per token, if asked for
    first: bool
    prompt_logprobs: list[Logprob]  # for prompt[1:], in the first event, if asked for
    cached_tokens: int  # in the first event
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token that ended the choice

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces if piece.kind == "text"])

    @property
    def reasoning(self) -> str:
        return "".join([piece.text for piece in self.pieces if piece.kind == "reasoning"])

    @property
    def calls(self) -> list[Piece]:
        return [piece for piece in self.pieces if piece.kind == "call"]


def merge(pieces: Iterable[Piece]) -> list[Piece]:
    """Each piece joined to those that continue it."""
    runs: list[list[Piece]] = []
    for piece in pieces:
        if runs and piece.continues(runs[-1][0]):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [structs.replace(run[0], text="".join([each.text for each in run])) for run in runs]


def join(events: Sequence[Event]) -> Event:
    """Successive events of one choice, as one."""
    head, last = events[0], events[-1]
    return Event(
        index=head.index,
        pieces=merge(piece for event in events for piece in event.pieces),
        token_ids=[token for event in events for token in event.token_ids],
        offsets=[offset for event in events for offset in event.offsets],
        logprobs=[logprob for event in events for logprob in event.logprobs],
        first=head.first,
        prompt_logprobs=head.prompt_logprobs,
        cached_tokens=head.cached_tokens,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )
