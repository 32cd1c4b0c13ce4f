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

    def observe(self, spans: Sequence[Span], hidden: Tensor, reading: bool) -> None:
        """Sees a step's hidden states, once its tokens are sampled."""


class NgramDrafter:
    """Finds where the latest tokens came before, and drafts what followed them there."""

    def propose(self, rooms: Mapping[Seat, int]) -> dict[Seat, int]:
        return {seat: self._copy(seat, room) for seat, room in rooms.items()}

    def observe(self, spans: Sequence[Span], hidden: Tensor, reading: bool) -> None:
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
        self._input = untouched_zeros((max_rows, model.hidden_size), torch.float32)
        self._graph = GraphRunner(
            model,
            lambda batch: model.predict(batch, self._input[: len(batch.tokens)]),
            caches,
            max_rows,
            replay=replay,
        )
        self._output = self._input[:0]  # of the latest `observe`
        self._last_rows: dict[Seat, int] = {}  # in it

    def propose(self, rooms: Mapping[Seat, int]) -> dict[Seat, int]:
        seats = sorted(rooms, key=lambda seat: -rooms[seat])
        hidden = self._output[[self._last_rows[seat] for seat in seats]]
        deepest = max(self._model.ranks.group("dp").tell(max(rooms.values(), default=0)))
        for ahead in range(deepest):
            seats = [seat for seat in seats if rooms[seat] > ahead]
            hidden = hidden[: len(seats)]
            if ahead:  # these rows stay in the cache only until `observe` writes the true ones
                self._input[: len(seats)] = hidden
                spans = (Span(s, s.computed + ahead - 1, s.computed + ahead, 0) for s in seats)
                hidden = self._graph.run([span.piece(1) for span in spans], reading=False)
            tokens = guess(self._model.ops, self._model.logits(hidden), seats, ahead)
            for seat, token in zip(seats, tokens, strict=True):
                seat.buffer[seat.length + ahead] = max(token, 0)
        return dict(rooms)

    def observe(self, spans: Sequence[Span], hidden: Tensor, reading: bool) -> None:
        pieces, row, self._last_rows = [], 0, {}
        for span in spans:
            end = span.seat.computed  # rejected drafts are left out
            count = end - span.start
            self._input[row : row + count] = hidden[span.row : span.row + count]
            pieces.append(Span(span.seat, span.start, end, row, wanted_from=end - 1).piece(1))
            row += count
            self._last_rows[span.seat] = row - 1
        self._output = self._graph.run(pieces, reading=reading)
