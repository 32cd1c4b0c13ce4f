"""A layer's experts on a GPU: our grouped GEMM, or for a large step a library's, if one fits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import isinf
from types import ModuleType
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.linear import FP8_BLOCK, has_fp8_blocks
from chitu.ops.gpu.weights import GpuMatrix, StackedWeights, stack_weights
from chitu.ops.triton.gemm import Epilogue, SortedPairs, gemm, gemm_tile
from chitu.ops.triton.moe import sort_by_expert, sum_pairs
from chitu.ops.triton.pointwise import activate
from chitu.ops.types import Activation

LIBRARY_ROWS = 64  # for an expert, on average. Up to this, the fewer launches of ours matter more


class Routed(NamedTuple):
    """A step's rows and their experts, as the op `experts` takes them."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    held: range

    def local_ids(self, count: int) -> Tensor:
        """Among the `count` experts here, of which the last may be shared. Others are `count`."""
        ids = self.ids - self.held.start
        ids = ids.where((ids >= 0) & (ids < len(self.held)), count)
        if count > len(self.held):
            ids[:, -1] = count - (ids[:, 0] < count).int()
        return ids


class ExpertLibrary(Protocol):
    up_first: ClassVar[bool]  # it wants each expert's up projection above its gate

    def fits(self, matrix: GpuMatrix, activation: Activation, limit: float) -> bool: ...

    def __call__(
        self, routed: Routed, up: StackedWeights, down: StackedWeights, epilogue: Epilogue
    ) -> Tensor: ...


@dataclass(frozen=True)
class GroupedMm:
    """torch's grouped_mm, for bfloat16."""

    gpu: Gpu
    up_first: ClassVar[bool] = False

    def fits(self, matrix: GpuMatrix, activation: Activation, limit: float) -> bool:
        plain = matrix.parts.codes.dtype == matrix.operand == torch.bfloat16
        return plain and matrix.inputs % 8 == 0

    def __call__(
        self, routed: Routed, up: StackedWeights, down: StackedWeights, epilogue: Epilogue
    ) -> Tensor:
        (x, ids, weights, held), count, gpu = routed, len(up.parts.codes), self.gpu
        # It wants a row beyond the last expert's, so one more pair is listed, of no expert.
        pairs = functional.pad(routed.local_ids(count).flatten(), (0, 1), value=count)
        experts, order = pairs.sort(stable=True)
        numbers = torch.arange(count, dtype=experts.dtype, device=x.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        rows = x[(order // ids.shape[1]).clamp_(max=len(x) - 1)]
        both = functional.grouped_mm(rows, up.parts.codes.mT, offs=ends)
        inner, y = gpu.empty((len(rows), down.inputs), x.dtype), gpu.empty(x.shape, x.dtype)
        activate(gpu, both, epilogue.activation, epilogue.limit, inner)
        results = functional.grouped_mm(inner, down.parts.codes.mT, offs=ends)
        places = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=x.device)
        )
        sum_pairs(gpu, results, ids, weights, held, count, y, places)
        return y


@dataclass(frozen=True)
class CutlassFusedMoe:
    """FlashInfer's, for FP8 blocks on sm_90."""

    library: ModuleType
    up_first: ClassVar[bool] = True

    def fits(self, matrix: GpuMatrix, activation: Activation, limit: float) -> bool:
        whole = matrix.outputs % FP8_BLOCK == matrix.inputs % FP8_BLOCK == 0
        return has_fp8_blocks(matrix) and whole and activation == "silu" and isinf(limit)

    def __call__(
        self, routed: Routed, up: StackedWeights, down: StackedWeights, epilogue: Epilogue
    ) -> Tensor:
        x, y = routed.x.contiguous(), routed.x.new_empty(routed.x.shape)
        self.library.cutlass_fused_moe(
            x,
            routed.local_ids(len(up.parts.codes)),
            routed.weights.contiguous(),
            *(stack.parts.codes.view(stack.operand) for stack in (up, down)),
            x.dtype,
            [up.parts.scales, down.parts.scales],
            ep_size=2,  # so that it takes the id after our experts for another rank's
            output=y,
            use_deepseek_fp8_block_scale=True,
            use_fused_finalize=False,  # which would add in no fixed order
        )
        return y


class _ExpertKind(NamedTuple):
    """Experts of one size and number format. Usually only a shared expert differs."""

    entry_of: Tensor
    ups: list[StackedWeights]  # the gate and up projections: one stack, unless their formats differ
    down: StackedWeights


class GroupedExperts:
    """Two grouped GEMMs for each kind of expert that a layer has."""

    def __init__(
        self,
        gpu: Gpu,
        matrices: Sequence[GpuMatrix],
        activation: Activation | None,
        limit: float,
        gated: bool,
        libraries: Sequence[ExpertLibrary],
    ) -> None:
        """`matrices` has each expert's gate (if `gated`), up and down."""
        self._gpu, each = gpu, 2 + gated
        own = [matrices[first : first + each] for first in range(0, len(matrices), each)]
        self._count, alike = len(own), defaultdict(list)
        for expert, parts in enumerate(own):
            alike[tuple(matrix.kind for matrix in parts)].append(expert)

        def suits(library: ExpertLibrary) -> bool:
            if not activation:
                return False
            fits = all(m.bias is None and library.fits(m, activation, limit) for m in own[0])
            return fits and (gated or not library.up_first)

        self._library = next(filter(suits, libraries), None) if len(alike) == 1 else None
        up_first = bool(self._library and self._library.up_first)
        self._epilogue = Epilogue(activation, limit, int(up_first)) if activation else None
        self._kinds, self._width = [], matrices[-1].outputs
        for experts in alike.values():
            entry_of = np.full(self._count, -1, np.int32)
            entry_of[experts] = range(len(experts))
            ups = stack_weights([own[e][1::-1] if up_first else own[e][:-1] for e in experts])
            [down] = stack_weights([own[expert][-1:] for expert in experts])
            self._kinds.append(_ExpertKind(gpu.upload(entry_of), ups, down))

    def __call__(self, routed: Routed) -> Tensor:
        gpu, (x, ids, weights, held), pairs = self._gpu, routed, routed.ids.numel()
        each = pairs / self._count  # rows of an expert, at most on average
        if self._library and self._epilogue and each > LIBRARY_ROWS:
            [(_, [up], down)] = self._kinds
            return self._library(routed, up, down, self._epilogue)
        y, results = (gpu.empty((rows, self._width), x.dtype) for rows in (len(x), pairs))
        if not pairs:
            return y
        tile_of = partial(gemm_tile, gpu, rows=each, inputs=x.dtype)
        height = min(
            tile_of(stack).rows for kind in self._kinds for stack in (*kind.ups, kind.down)
        )
        tiles, order = sort_by_expert(gpu, ids, held, self._count, height)
        for entry_of, ups, down in self._kinds:
            inner = gpu.empty((pairs, down.inputs), x.dtype)
            by_row = SortedPairs(tiles, order, entry_of, ids.shape[1], height)
            if len(ups) == 1:
                gemm(gpu, x, ups[0], inner, tile_of(ups[0]), by_row, self._epilogue)
            else:
                assert self._epilogue
                both = gpu.empty((pairs, 2 * down.inputs), x.dtype)
                for stack, part in zip(ups, both.chunk(2, 1), strict=True):
                    gemm(gpu, x, stack, part, tile_of(stack), by_row)
                activate(gpu, both, self._epilogue.activation, self._epilogue.limit, inner)
            gemm(gpu, inner, down, results, tile_of(down), by_row._replace(per_row=1))
        sum_pairs(gpu, results, ids, weights, held, self._count, y)
        return y
