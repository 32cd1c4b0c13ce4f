"""Carries out a step: a forward pass, and then a sample."""

import time

from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.protocol.step import Step, StepResult
from chitu.runner.graph import GraphRunner
from chitu.runner.logprobs import describe, score
from chitu.runner.sampler import sample
from chitu.runner.seats import Seat
from chitu.runner.storage import Storage

NO_TOKEN = (
    "no token could be sampled: every one is ruled out, or the model's logits are not finite "
    "(float16 can overflow where bfloat16 does not)"
)


class Runner:
    def __init__(
        self, model: Decoder, storage: Storage, *, max_rows: int, vocabulary: int, replay: bool
    ) -> None:
        """`vocabulary` is the tokenizer's size: the embedding may be padded beyond it."""
        self._model = model
        self._storage = storage
        self._graph = GraphRunner(model, storage.caches, max_rows, replay=replay)
        self._vocabulary = min(vocabulary, model.vocab_size)
        self._seats: dict[int, Seat] = {}

    def run(self, step: Step) -> StepResult:
        began = time.perf_counter()
        for seating in step.seatings:
            self._seats[seating.seat] = Seat.take(seating)
        self._storage.prepare(step)
        seats = [self._seats[number] for number in step.seats]
        hidden = self._graph.run(seats, step.starts, step.ends)

        result = StepResult()
        caught_up: dict[int, Seat] = {}  # by the row of its last token
        row = 0
        for seat, start, end in zip(seats, step.starts, step.ends, strict=True):
            if seat.prompt_logprobs is not None:
                following = seat.request.prompt[start + 1 : end + 1]
                top = seat.request.prompt_logprobs or 0
                seat.prompt_logprobs += score(
                    self._model, hidden[row:], following, top, self._vocabulary
                )
                if end == seat.length:
                    result.prompt_logprobs[seat.number] = seat.prompt_logprobs
                    seat.prompt_logprobs = None
            row += end - start
            if end == seat.length:
                caught_up[row - 1] = seat
        if caught_up:
            last = hidden if len(caught_up) == row else hidden[list(caught_up)]
            self._sample(self._model.logits(last), list(caught_up.values()), result)
        result.seconds = time.perf_counter() - began
        return result

    def _sample(self, logits: Tensor, seats: list[Seat], result: StepResult) -> None:
        logprobs = {
            seat.number: logits[row].log_softmax(0)
            for row, seat in enumerate(seats)
            if seat.request.logprobs is not None
        }
        tokens = sample(self._model.ops, logits, seats, self._vocabulary)
        for seat, token in zip(seats, tokens, strict=True):
            seat.append(max(token, 0))  # the next step may be planned already
            if token < 0:
                result.errors[seat.number] = NO_TOKEN
                continue
            result.tokens[seat.number] = token
            if (top := seat.request.logprobs) is not None:
                row = logprobs[seat.number]
                result.logprobs[seat.number] = describe(row, token, top, self._vocabulary)
