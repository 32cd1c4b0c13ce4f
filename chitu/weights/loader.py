"""Finds the source of each of a model's matrices, and streams them into place."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from chitu.ops.interface import Ops
from chitu.utils.machine import keep_one_heap, trim_heap
from chitu.weights.parameters import MatrixParameter, Parameters, VectorParameter
from chitu.weights.precision import Precision
from chitu.weights.quantize import LARGEST_GROUP
from chitu.weights.source import Source, WeightReader

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """All that a model will hold. No matrix has been read yet."""

    vectors: dict[VectorParameter, Tensor]
    matrices: dict[MatrixParameter, Source]

    @cached_property
    def size(self) -> int:
        matrices = sum(source.encoding.size(*source.shape) for source in self.matrices.values())
        return matrices + 4 * sum(map(torch.numel, self.vectors.values()))

    def held_in(self, precision: Precision) -> "Weights":
        return Weights(self.vectors, {m: precision.compressed(s) for m, s in self.matrices.items()})


def resolve(parameters: Parameters, reader: WeightReader, precision: Precision) -> Weights:
    """Finds every parameter, in the format that it will be held in."""

    def find(matrix: MatrixParameter) -> Source:
        if matrix.derive:
            shards = [reader.matrix(s.name, s.shape).part(s.rows, s.columns) for s in matrix.cuts]
            return precision.apply(matrix, _derived(matrix.shape, matrix.derive, shards))
        [shard] = matrix.cuts
        whole, columns = reader.matrix(shard.name, shard.shape), shard.columns
        if not precision.quant:
            return precision.apply(matrix, whole.part(shard.rows, columns))
        # Whole groups are rounded and then cut, so that every layout has the same weights.
        before = columns.start % LARGEST_GROUP
        wide = range(whole.shape[1])[
            columns.start - before : columns.stop + -columns.stop % LARGEST_GROUP
        ]
        rounded = precision.apply(matrix, whole.part(shard.rows, wide))
        return rounded.part(range(len(shard.rows)), range(before, before + len(columns)))

    matrices = {matrix: find(matrix) for matrix in parameters.matrices}
    vectors = {v: v.held(reader.vector(v)) for v in parameters.vectors}
    return Weights(vectors, matrices)


def _derived(shape: tuple[int, int], derive: Callable[..., Tensor], shards: list[Source]) -> Source:
    def read(rows: slice) -> Tensor:
        return derive(*(shard.floats(slice(0, shard.shape[0])) for shard in shards))[rows]

    return Source.of_floats(shape, torch.float32, read, whole=True)


def load(weights: Weights, ops: Ops, precision: Precision, threads: int) -> None:
    """Reads the weights into the back end's own layout, and sets each parameter's `value`."""
    for vector, value in weights.vectors.items():
        vector.value = value.to(ops.device.place)
    if slow := [m.name for m, s in weights.matrices.items() if s.encoding.is_ragged(m.shape[1])]:
        logger.warning(
            "%d matrices, such as %s, change scale within runs of 32 inputs, which is several "
            "times slower: GPTQ's desc_act does that, and so can a rank's slice",
            len(slow),
            slow[0],
        )
    for matrix, source in weights.matrices.items():
        bias = matrix.bias.value if matrix.bias else None
        coarsest = precision.coarsest(source.encoding)
        matrix.value = ops.matrix(matrix.shape, source.encoding, coarsest, bias)

    def copy(piece: tuple[MatrixParameter, slice]) -> None:
        matrix, rows = piece
        matrix.value.write_rows(rows.start, weights.matrices[matrix].read(rows))

    pieces = [(m, rows) for m, source in weights.matrices.items() for rows in source.pieces()]
    keep_one_heap()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, pieces))
    trim_heap()
