"""What the runner knows of each running request."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chitu.protocol.messages import Logprob, Request
from chitu.protocol.step import Seating
from chitu.runner.grammar import Grammar, Grammars
from chitu.runner.graph import Piece


@dataclass(slots=True, eq=False)
class Seat:
    number: int
    request: Request
    buffer: NDArray[np.int32]  # the tokens, then any drafts, then room for the whole output
    length: int  # tokens known
    computed: int  # positions whose state is in the cache
    grammar: Grammar | None
    prompt_logprobs: list[Logprob] | None  # so far; None if there are none to compute
    drafts: int = 0  # in the buffer
    guessed: bool = False  # they are a drafter's, not a grammar's

    @classmethod
    def take(cls, seating: Seating, grammars: Grammars) -> "Seat":
        request = seating.request
        known = request.prompt + seating.generated
        buffer = np.zeros(len(request.prompt) + request.max_tokens + 1, np.int32)
        buffer[: len(known)] = known
        grammar = grammars.start(request.grammar, seating.generated) if request.grammar else None
        scores: list[Logprob] | None = [] if seating.score_prompt else None
        return cls(seating.seat, request, buffer, len(known), seating.cached, grammar, scores)

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self.buffer[: self.length]

    @property
    def generated(self) -> NDArray[np.int32]:
        return self.buffer[len(self.request.prompt) : self.length]

    @property
    def room(self) -> int:
        """For drafts. The last token of all is sampled, but never computed."""
        ended = self.buffer[self.length - 1] in self.request.stop_tokens
        return 0 if ended else max(len(self.buffer) - self.length - 2, 0)

    def append(self, token: int) -> None:
        self.buffer[self.length] = token
        self.length += 1
        if self.grammar:
            self.grammar.advance(token)


@dataclass(slots=True)
class Span:
    """The positions [start, end) of a seat, which are the rows of a step from `row` on."""

    seat: Seat
    start: int
    end: int
    row: int
    wanted_from: int = 0  # the outputs of earlier positions will go unread

    def row_of(self, position: int) -> int:
        return self.row + position - self.start

    def piece(self, ahead: int = 0) -> Piece:
        """Each position has the token that is `ahead` of it."""
        tokens = self.seat.buffer[self.start + ahead : self.end + ahead]
        return Piece(self.seat.number, self.start, tokens, self.wanted_from)
