"""Runs a forward pass from static input buffers, by replaying a recording or directly."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.decoder import Decoder
from chitu.ops.interface import Batch, Lockstep, PagedCache


class Piece(NamedTuple):
    """Consecutive rows of a step."""

    seat: int
    start: int  # the position of the first
    tokens: NDArray[np.int32] | list[int]
    wanted_from: int = 0  # the outputs of earlier positions will go unread


class GraphRunner:
    def __init__(
        self,
        model: Decoder,
        forward: Callable[[Batch], Tensor],
        caches: Mapping[str, PagedCache],
        max_rows: int,
        *,
        replay: bool,
    ) -> None:
        inputs = torch.zeros(4, max_rows, dtype=torch.int32)
        self._tokens, self._positions, self._seats, self._wanted = inputs.numpy()
        self._peers, self._lockstep = model.ranks.group("dp"), Lockstep()

        def directly(rows: int) -> Tensor:
            tokens, positions, seats, wanted = inputs[:, :rows]
            return forward(Batch(tokens, positions, seats, caches, wanted, self._lockstep))

        self._forward = model.ops.record(lambda: directly(max_rows)) if replay else directly

    def run(self, pieces: Iterable[Piece], *, reading: bool) -> Tensor:
        """Each wanted row's output, valid until the next run. Idle peers must run too."""
        end = 0
        for seat, start, tokens, wanted_from in pieces:
            rows = slice(end, end := end + len(tokens))
            self._tokens[rows] = tokens
            self._positions[rows] = np.arange(start, start + len(tokens))
            self._seats[rows] = seat
            self._wanted[rows] = self._positions[rows] >= wanted_from
        self._lockstep.rows, self._lockstep.reading = self._peers.tell(end), reading
        return self._forward(end)
