"""Carries out a step: a forward pass, samples, and then drafts for the next."""

import time

from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.protocol.messages import Vocabulary
from chitu.protocol.step import Step, StepResult
from chitu.runner.drafters import Drafter
from chitu.runner.grammar import Grammars
from chitu.runner.graph import GraphRunner
from chitu.runner.logprobs import describe, score
from chitu.runner.sampler import sample
from chitu.runner.seats import Seat, Span
from chitu.runner.storage import Storage

NO_TOKEN = (
    "no token could be sampled: every one is ruled out, or the model's logits are not finite "
    "(float16 can overflow where bfloat16 does not)"
)


class Runner:
    def __init__(
        self,
        model: Decoder,
        storage: Storage,
        *,
        max_rows: int,
        vocabulary: Vocabulary,
        drafter: Drafter | None,
        drafts: int,
        jump_forward: bool,
        replay: bool,
    ) -> None:
        self._model = model
        self._storage = storage
        self._graph = GraphRunner(model, model.forward, storage.caches, max_rows, replay=replay)
        self._grammars = Grammars(vocabulary, model.vocab_size)
        self._drafter, self._drafts, self._jump_forward = drafter, drafts, jump_forward
        self._vocabulary = min(vocabulary.size, model.vocab_size)  # the embedding may be padded
        self._seats: dict[int, Seat] = {}

    def run(self, step: Step) -> StepResult:
        began, result = time.perf_counter(), StepResult()
        for seating in step.seatings:
            self._seats[seating.seat] = Seat.take(seating, self._grammars)
        self._storage.prepare(step)
        spans = self._lay_out(step)
        hidden = self._graph.run([span.piece() for span in spans], reading=step.reading)
        score(self._model, spans, hidden, self._vocabulary)
        caught_up = [span for span in spans if span.end >= span.seat.length]
        guessed = {s.seat.number: s.end - s.seat.length for s in caught_up if s.seat.guessed}
        self._sample(caught_up, hidden, result)
        for span in spans:
            span.seat.computed = min(span.end, span.seat.length - 1)
        if self._drafter:
            self._drafter.observe(spans, hidden, step.reading)
        self._draft([span.seat for span in caught_up], result)
        result.proposed_drafts = sum(guessed.values())
        result.accepted_drafts = sum(len(result.tokens[seat]) - 1 for seat in guessed)
        result.seconds = time.perf_counter() - began
        return result

    def _lay_out(self, step: Step) -> list[Span]:
        spans, row = [], 0
        for number, count in zip(step.seats, step.counts, strict=True):
            seat = self._seats[number]
            end = min(seat.computed + count, seat.length + seat.drafts)
            all_wanted = self._model.predictor or seat.prompt_logprobs is not None
            spans.append(Span(seat, seat.computed, end, row, 0 if all_wanted else seat.length - 1))
            row += end - seat.computed
        return spans

    def _draft(self, seats: list[Seat], result: StepResult) -> None:
        """Follows each seat's tokens with those that a grammar forces, or with guesses."""
        rooms = {}
        for seat in seats:
            seat.drafts, seat.guessed = 0, False
            if seat.grammar and self._jump_forward and (forced := seat.grammar.forced()):
                seat.drafts = min(len(forced), seat.room)
                seat.buffer[seat.length :][: seat.drafts] = forced[: seat.drafts]
            elif self._drafter and (room := min(seat.room, self._drafts)):
                rooms[seat] = room
        for seat, count in self._drafter.propose(rooms).items() if self._drafter else ():
            seat.drafts, seat.guessed = count, True
        result.drafts = {
            seat.number: seat.buffer[seat.length :][: seat.drafts].tolist()
            for seat in seats
            if seat.drafts
        }

    def _sample(self, spans: list[Span], hidden: Tensor, result: StepResult) -> None:
        """Draws one token for each seat, and another for as long as they equal its drafts.

        A draft never enters the output: it only lets the next position's logits be ready.
        """
        rows: list[int] = []
        pending = []  # (a span, the row of the logits that it needs next)
        for span in spans:
            pending.append((span, len(rows)))
            rows += range(span.row_of(span.seat.length - 1), span.row_of(span.end))
            if (seat := span.seat).prompt_logprobs is not None:
                result.prompt_logprobs[seat.number], seat.prompt_logprobs = (
                    seat.prompt_logprobs,
                    None,
                )
        logits = self._model.logits(_select(hidden, rows))
        while pending:
            seats = [span.seat for span, _ in pending]
            drafts = [int(seat.buffer[seat.length]) for seat in seats]
            tokens = self._draw(_select(logits, [row for _, row in pending]), seats, result)
            pending = [
                (span, row + 1)
                for (span, row), draft, token in zip(pending, drafts, tokens, strict=True)
                if span.seat.length <= span.end
                and token == draft
                and token not in span.seat.request.stop_tokens
            ]

    def _draw(self, logits: Tensor, seats: list[Seat], result: StepResult) -> list[int]:
        logprobs = {
            seat: logits[row].log_softmax(0)
            for row, seat in enumerate(seats)
            if seat.request.logprobs is not None
        }
        tokens = sample(self._model.ops, logits, seats, self._vocabulary)
        for seat, token in zip(seats, tokens, strict=True):
            if seat.grammar and seat.grammar.error:
                result.errors[seat.number] = f"the grammar failed: {seat.grammar.error}"
            elif token < 0:
                result.errors[seat.number] = NO_TOKEN
            seat.append(max(token, 0))  # even so, as the next step may be planned already
            result.tokens.setdefault(seat.number, []).append(token)
            if (top := seat.request.logprobs) is not None:
                entry = describe(logprobs[seat], token, top, self._vocabulary)
                result.logprobs.setdefault(seat.number, []).append(entry)
        return tokens


def _select(tensor: Tensor, rows: list[int]) -> Tensor:
    """These rows, which ascend; without a copy if they are adjacent."""
    adjacent = rows and rows[-1] - rows[0] < len(rows)
    return tensor[rows[0] : rows[-1] + 1] if adjacent else tensor[rows]
