"""Runs a forward pass from static input buffers, by replaying a recording or directly."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from chitu.ops.interface import Batch, Ops, PagedCache
from chitu.runner.seats import Span


class GraphRunner:
    def __init__(
        self,
        ops: Ops,
        forward: Callable[[Batch], Tensor],
        caches: Mapping[str, PagedCache],
        max_rows: int,
        *,
        replay: bool,
    ) -> None:
        inputs = torch.zeros(4, max_rows, dtype=torch.int32)
        self._tokens, self._positions, self._seats, self._wanted = inputs.numpy()

        def directly(rows: int) -> Tensor:
            tokens, positions, seats, wanted = inputs[:, :rows]
            return forward(Batch(tokens, positions, seats, caches, wanted))

        self._forward = ops.record(lambda: directly(max_rows)) if replay else directly

    def run(self, spans: Sequence[Span], ahead: int = 0) -> Tensor:
        """The output for each wanted row, valid until the next run. A row's token is `ahead` of it."""
        for span in spans:
            rows = slice(span.row, span.row_of(span.end))
            self._tokens[rows] = span.seat.buffer[span.start + ahead : span.end + ahead]
            self._positions[rows] = np.arange(span.start, span.end)
            self._seats[rows] = span.seat.number
            self._wanted[rows] = self._positions[rows] >= span.wanted_from
        return self._forward(rows.stop)
