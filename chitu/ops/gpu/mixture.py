"""A layer's experts on a GPU: two grouped products, for each kind of expert that it has."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.weights import GpuMatrix, StackedWeights, join
from chitu.ops.triton.experts import combine, sort_slots
from chitu.ops.triton.gemm import Grouping, multiply, product_tile


class Kind(NamedTuple):
    """Experts of one size and number format. Mostly all are, but for a shared one."""

    entry_of: Tensor
    ups: list[StackedWeights]  # the gates and the values
    down: StackedWeights


class FusedMoE:
    def __init__(self, card: Gpu, matrices: Sequence[GpuMatrix]) -> None:
        """`matrices` has each expert's gate, up and down."""
        self._card, self._count = card, len(matrices) // 3
        alike = defaultdict(list)
        for expert in range(self._count):
            alike[tuple(matrix.kind for matrix in matrices[3 * expert :][:3])].append(expert)
        self._kinds = []
        for experts in alike.values():
            entry_of = np.full(self._count, -1, np.int32)
            entry_of[experts] = range(len(experts))
            ups = join([matrices[3 * expert :][:2] for expert in experts])
            [down] = join([matrices[3 * expert + 2 :][:1] for expert in experts])
            self._kinds.append(Kind(card.upload(entry_of), ups, down))

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, held: range, gate: Callable[[Tensor], Tensor]
    ) -> Tensor:
        card, slots, y = self._card, ids.numel(), self._card.empty(x.shape, x.dtype)
        if not slots:
            return y
        each = slots / self._count  # rows of an expert, at most on average
        banks = [bank for kind in self._kinds for bank in (*kind.ups, kind.down)]
        height = min(product_tile(card, bank, each).rows for bank in banks)
        tiles, order = sort_slots(card, ids, held, self._count, height)
        results = card.empty((slots, x.shape[1]), x.dtype)
        for entry_of, ups, down in self._kinds:
            both = card.empty((slots, 2 * down.inputs), x.dtype)
            by_row = Grouping(tiles, order, entry_of, ids.shape[1], height)
            for bank, part in zip(ups, both.split([up.outputs for up in ups], 1), strict=True):
                multiply(card, x, bank, part, product_tile(card, bank, each), by_row)
            by_slot = by_row._replace(slots=1)
            multiply(card, gate(both), down, results, product_tile(card, down, each), by_slot)
        combine(card, results, ids, weights, held, self._count, y)
        return y
