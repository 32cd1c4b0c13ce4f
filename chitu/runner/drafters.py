"""Guesses at a seat's next tokens. A wrong guess costs time, and never changes the output."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.ops.interface import PagedCache
from chitu.ops.memory import untouched_zeros
from chitu.runner.graph import GraphRunner
from chitu.runner.sampler import guess
from chitu.runner.seats import Seat, Span

SHORTEST_MATCH, LONGEST_MATCH = 2, 8


class Drafter(Protocol):
    def propose(self, rooms: Mapping[Seat, int]) -> dict[Seat, int]:
        """Writes up to that many drafts after each seat's tokens, and says how many."""

    def observe(self, spans: Sequence[Span], hidden: Tensor) -> None:
        """Sees a step's hidden states, once its tokens are sampled."""


class NgramDrafter:
    """Finds where the latest tokens came before, and drafts what followed them there."""

    def propose(self, rooms: Mapping[Seat, int]) -> dict[Seat, int]:
        return {seat: self._copy(seat, room) for seat, room in rooms.items()}

    def observe(self, spans: Sequence[Span], hidden: Tensor) -> None:
        pass

    def _copy(self, seat: Seat, room: int) -> int:
        tokens, matched = seat.tokens, 1
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        while len(ends) and matched < min(LONGEST_MATCH, len(tokens)):
            longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched < SHORTEST_MATCH:
            return 0
        # A short match is often chance, so it gets few drafts.
        count = room if matched == LONGEST_MATCH else min(room, 2 * matched - 3)
        seat.buffer[seat.length : seat.length + count] = np.resize(
            tokens[ends[-1] + 1 :][:count], count
        )
        return count


class MtpDrafter:
    """Runs the model's MTP layer over all that the model computes, and then on its own output."""

    def __init__(
        self, model: Decoder, caches: Mapping[str, PagedCache], max_rows: int, *, replay: bool
    ) -> None:
        self._model = model
        self._input = untouched_zeros((max_rows, model.head.shape[1]), torch.float32)
        self._graph = GraphRunner(
            model.ops,
            lambda batch: model.predict(batch, self._input[: len(batch.tokens)]),
            caches,
            max_rows,
            replay=replay,
        )
        self._last: dict[int, Tensor] = {}  # by seat: the layer's output at its last position

    def propose(self, rooms: Mapping[Seat, int]) -> dict[Seat, int]:
        seats = sorted(rooms, key=lambda seat: -rooms[seat])
        hidden = torch.stack([self._last[seat.number] for seat in seats])
        for ahead in range(rooms[seats[0]]):
            seats = [seat for seat in seats if rooms[seat] > ahead]
            if ahead:  # these rows stay in the cache only until `observe` writes the true ones
                self._input[: len(seats)] = hidden[: len(seats)]
                at = [seat.computed + ahead - 1 for seat in seats]
                hidden = self._graph.run(
                    [Span(s, at[i], at[i] + 1, i) for i, s in enumerate(seats)], 1
                )
            tokens = guess(self._model.ops, self._model.logits(hidden), seats, ahead)
            for seat, token in zip(seats, tokens, strict=True):
                seat.buffer[seat.length + ahead] = max(token, 0)
        return dict(rooms)

    def observe(self, spans: Sequence[Span], hidden: Tensor) -> None:
        kept, row = [], 0
        for span in spans:
            count = span.seat.computed - span.start  # rejected drafts are left out
            self._input[row : row + count] = hidden[span.row : span.row + count]
            kept.append(Span(span.seat, span.start, span.seat.computed, row))
            row += count
        last = self._graph.run(kept, 1)[[span.row_of(span.end - 1) for span in kept]]
        self._last |= {span.seat.number: state for span, state in zip(kept, last, strict=True)}
