"""Runs the forward pass from static input buffers, by replaying a recording or directly."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.ops.interface import Batch, PagedCache
from chitu.runner.seats import Seat


class GraphRunner:
    def __init__(
        self, model: Decoder, caches: Mapping[str, PagedCache], max_rows: int, *, replay: bool
    ) -> None:
        inputs = torch.zeros(3, max_rows, dtype=torch.int32)
        self._tokens, self._positions, self._seats = inputs.numpy()

        def forward(rows: int) -> Tensor:
            tokens, positions, seats = inputs[:, :rows]
            return model.forward(Batch(tokens, positions, seats, caches))

        self._forward = model.ops.record(lambda: forward(max_rows)) if replay else forward

    def run(self, seats: Sequence[Seat], starts: Sequence[int], ends: Sequence[int]) -> Tensor:
        """The hidden states of these spans, one after another; valid until the next run."""
        row = 0
        for seat, start, end in zip(seats, starts, ends, strict=True):
            rows = slice(row, row + end - start)
            self._tokens[rows] = seat.buffer[start:end]
            self._positions[rows] = np.arange(start, end)
            self._seats[rows] = seat.number
            row = rows.stop
        return self._forward(row)
