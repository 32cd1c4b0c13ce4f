"""What the runner knows of each running request."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chitu.ops.device import Device
from chitu.protocol.messages import Logprob, Request
from chitu.protocol.step import Seating
from chitu.runner.bans import Bans
from chitu.runner.compiler import GrammarCompiler
from chitu.runner.grammar import Grammar
from chitu.runner.graph import Piece
from chitu.runner.reasoning import ReasoningWatch


@dataclass(slots=True, eq=False)
class Seat:
    number: int
    request: Request
    buffer: NDArray[np.int32]  # the tokens, then any drafts, then room for the whole output
    length: int  # tokens known
    computed: int  # positions whose state is in the cache
    grammar: Grammar | None
    prompt_logprobs: list[Logprob] | None  # so far; None if there are none to compute
    bans: Bans | None = None
    reasoning: ReasoningWatch | None = None
    drafts: int = 0  # in the buffer, or on their way to it
    guessed: bool = False  # they are a drafter's, not a grammar's

    @classmethod
    def take(
        cls, seating: Seating, grammars: GrammarCompiler, device: Device, vocabulary: int
    ) -> "Seat":
        request = seating.request
        known = request.prompt + seating.generated
        buffer = np.zeros(len(request.prompt) + request.max_tokens + 1, np.int32)
        buffer[: len(known)] = known
        grammar = grammars.start(request.grammar, seating.generated) if request.grammar else None
        scores: list[Logprob] | None = [] if seating.score_prompt else None
        seat = cls(seating.seat, request, buffer, len(known), seating.cached, grammar, scores)
        if request.sampling.allowed_tokens or request.sampling.bad_words:
            seat.bans = Bans(request.sampling, device, vocabulary)
        if request.reasoning_budget:
            seat.reasoning = ReasoningWatch(request.reasoning_budget)
        return seat

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self.buffer[: self.length]

    def output(self, length: int) -> NDArray[np.int32]:
        """What follows the prompt in this many tokens, drafts and all."""
        return self.buffer[len(self.request.prompt) : length]

    def room(self, length: int) -> int:
        """For drafts after this many tokens. The last of all is sampled, but never computed."""
        return max(len(self.buffer) - length - 2, 0)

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

    @property
    def samples(self) -> int:
        """One if it catches up with the seat's tokens, and one more for each draft."""
        return max(self.end - self.seat.length + 1, 0)

    @property
    def sampled_rows(self) -> range:
        return range(self.row_of(self.end - self.samples), self.row_of(self.end))

    def row_of(self, position: int) -> int:
        return self.row + position - self.start

    def piece(self, *, wanted_from: int, ahead: int = 0, unsure: bool = False) -> Piece:
        """Each position has the token that is `ahead` of it."""
        tokens = self.seat.buffer[self.start + ahead : self.end + ahead]
        return Piece(self.seat.number, self.start, tokens, wanted_from, unsure)
