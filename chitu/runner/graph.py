"""Runs a forward pass from static input buffers, by replaying a recording or directly."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import AttentionMetadata, Run
from chitu.ops.interface import Batch, DPMetadata, PagedCache, Replay

PADDING = np.array([[0], [0], [-1], [0], [0]], np.int32)  # token, position, slot, wanted, real


class Piece(NamedTuple):
    """Consecutive rows of a step."""

    slot: int
    start: int  # the position of the first
    tokens: NDArray[np.int32] | list[int]
    wanted_from: int = 0  # the outputs of earlier positions will go unread
    unsure: bool = False  # a patch will move it on


class Patch(NamedTuple):
    """What only the device knows of some rows: the host may not have seen the last samples."""

    rows: Tensor
    tokens: Tensor
    shifts: Tensor | None = None  # are added to their positions


class GraphRunner:
    def __init__(
        self,
        model: Decoder,
        forward: Callable[[Batch], Tensor],
        caches: Mapping[str, PagedCache],
        max_rows: int,
        buckets: Sequence[int],
    ) -> None:
        """`buckets` are the numbers of rows to record. A step takes the least that holds it."""
        self._ops, self._forward, self._caches = model.ops, forward, caches
        self._peers, self._dp_metadata = model.ranks.group("dp"), DPMetadata()
        self._inputs = model.ops.device.zeros((len(PADDING), max_rows), torch.int32)
        self._attn_metadata = AttentionMetadata(recorded=False)
        self._buckets = sorted(buckets)
        # Graphs share their working memory, so a result that outlasts one must be elsewhere.
        longest = max(buckets, default=0) if model.ops.pads else 0
        self._output = model.ops.empty((longest, model.output_width))
        # The largest first, so that the others find memory in the pool.
        self._recordings = {rows: self._record(rows) for rows in reversed(self._buckets)}

    def run(self, pieces: Sequence[Piece], patch: Patch | None = None, *, reading: bool) -> Tensor:
        """Each wanted row's output, valid until the next run. Idle peers must run too."""
        rows = sum(len(piece.tokens) for piece in pieces)
        everyones, pads = self._peers.tell(rows), self._ops.pads
        bucket = bisect_left(self._buckets, max(everyones))
        if bucket == len(self._buckets) or (pads and reading):
            self._fill(pieces, patch, self._attn_metadata, everyones, reading)
            return self._forward(self._batch(rows, self._attn_metadata))
        attn_metadata, replay = self._recordings[size := self._buckets[bucket]]
        self._fill(
            pieces, patch, attn_metadata, [size] * len(everyones) if pads else everyones, reading
        )
        return replay(rows)

    def _record(self, rows: int) -> tuple[AttentionMetadata, Replay]:
        attn_metadata = AttentionMetadata(recorded=True)

        def forward() -> Tensor:
            y = self._forward(self._batch(rows, attn_metadata))
            return self._output[:rows].copy_(y) if self._ops.pads else y

        self._fill([], None, attn_metadata, [rows] * self._peers.size, reading=False)
        return attn_metadata, self._ops.record(forward)

    def _batch(self, rows: int, attn_metadata: AttentionMetadata) -> Batch:
        tokens, positions, slots, wanted, real = self._inputs[:, :rows]
        return Batch(
            tokens, positions, slots, self._caches, wanted, real, self._dp_metadata, attn_metadata
        )

    def _fill(
        self,
        pieces: Sequence[Piece],
        patch: Patch | None,
        attn_metadata: AttentionMetadata,
        everyones: list[int],
        reading: bool,
    ) -> None:
        size, end = everyones[self._peers.index], 0
        tokens, positions, slots, wanted, real = inputs = PADDING.repeat(size, 1)
        for piece in pieces:
            rows = slice(end, end := end + len(piece.tokens))
            tokens[rows], slots[rows] = piece.tokens, piece.slot
            positions[rows] = np.arange(piece.start, piece.start + len(piece.tokens))
            wanted[rows] = positions[rows] >= piece.wanted_from
        real[:end] = 1
        self._inputs[:, :size] = self._ops.device.upload(inputs)
        if patch:
            self._inputs[0, patch.rows] = patch.tokens
            if patch.shifts is not None:
                self._inputs[1, patch.rows] += patch.shifts
        attn_metadata.refill([Run(p.slot, p.start, len(p.tokens), p.unsure) for p in pieces], size)
        self._dp_metadata.rows, self._dp_metadata.has_prefill = everyones, reading
