"""Runs the forward pass from static input buffers, by replaying a recording or directly."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.ops.interface import Batch, PagedCache
from chitu.runner.seats import Span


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

    def run(self, spans: Sequence[Span]) -> Tensor:
        """The hidden state of every row; valid until the next run."""
        for span in spans:
            rows = slice(span.row, span.row_of(span.end))
            self._tokens[rows] = span.seat.buffer[span.start : span.end]
            self._positions[rows] = np.arange(span.start, span.end)
            self._seats[rows] = span.seat.number
        return self._forward(rows.stop)
