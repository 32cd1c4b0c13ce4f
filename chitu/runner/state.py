"""What the runner knows of each running request."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from chitu.ops.device import Device
from chitu.protocol.messages import Logprob, Request
from chitu.protocol.step import NewRequest
from chitu.runner.constraints import Bans, Grammar, GrammarCompiler, ReasoningWatch
from chitu.runner.graph import Piece


@dataclass(slots=True, eq=False)
class RequestState:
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
        cls, new_request: NewRequest, grammars: GrammarCompiler, device: Device, vocabulary: int
    ) -> "RequestState":
        request = new_request.request
        known = request.prompt + new_request.generated
        buffer = np.zeros(len(request.prompt) + request.max_tokens + 1, np.int32)
        buffer[: len(known)] = known
        grammar = (
            grammars.start(request.grammar, new_request.generated) if request.grammar else None
        )
        scores: list[Logprob] | None = [] if new_request.score_prompt else None
        slot = cls(
            new_request.slot, request, buffer, len(known), new_request.cached, grammar, scores
        )
        if request.sampling.allowed_tokens or request.sampling.bad_words:
            slot.bans = Bans(request.sampling, device, vocabulary)
        if request.reasoning_budget:
            slot.reasoning = ReasoningWatch(request.reasoning_budget)
        return slot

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
    """The positions [start, end) of a slot, which are the rows of a step from `row` on."""

    slot: RequestState
    start: int
    end: int
    row: int

    @property
    def samples(self) -> int:
        """One if it catches up with the slot's tokens, and one more for each draft."""
        return max(self.end - self.slot.length + 1, 0)

    @property
    def sampled_rows(self) -> range:
        return range(self.row_of(self.end - self.samples), self.row_of(self.end))

    def row_of(self, position: int) -> int:
        return self.row + position - self.start

    def piece(self, *, wanted_from: int, ahead: int = 0, unsure: bool = False) -> Piece:
        """Each position has the token that is `ahead` of it."""
        tokens = self.slot.buffer[self.start + ahead : self.end + ahead]
        return Piece(self.slot.number, self.start, tokens, wanted_from, unsure)
