"""Finds the source of each of a model's matrices, and streams them into place."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from chitu.ops.interface import Ops
from chitu.weights.parameters import MatrixParameter, Parameters, VectorParameter
from chitu.weights.precision import Precision
from chitu.weights.source import Checkpoint, Source


@dataclass(frozen=True)
class Weights:
    """All that a model will hold. No matrix has been read yet."""

    vectors: dict[VectorParameter, Tensor]
    matrices: dict[MatrixParameter, Source]

    @property
    def size(self) -> int:
        matrices = sum(source.encoding.size(*source.shape) for source in self.matrices.values())
        return matrices + 4 * sum(vector.length for vector in self.vectors)


def resolve(parameters: Parameters, checkpoint: Checkpoint, precision: Precision) -> Weights:
    def find(matrix: MatrixParameter) -> Source:
        cuts = [checkpoint.matrix(cut.name, cut.shape).part(cut.rows) for cut in matrix.cuts]
        return _derived(matrix.shape, matrix.derive, cuts) if matrix.derive else cuts[0]

    matrices = {matrix: precision.apply(matrix, find(matrix)) for matrix in parameters.matrices}
    vectors = {
        vector: checkpoint.vector(vector.name, vector.length).to(torch.float32, copy=True)
        for vector in parameters.vectors
    }
    return Weights(vectors, matrices)


def _derived(shape: tuple[int, int], derive: Callable[..., Tensor], cuts: list[Source]) -> Source:
    def read(rows: slice) -> Tensor:
        return derive(*(cut.floats(slice(0, cut.shape[0])) for cut in cuts))[rows]

    return Source.of_floats(shape, torch.float32, read, whole=True)


def load(weights: Weights, ops: Ops, precision: Precision, threads: int) -> None:
    for vector, value in weights.vectors.items():
        vector.value = value
    for matrix, source in weights.matrices.items():
        bias = matrix.bias.value if matrix.bias else None
        coarsest = precision.coarsest(source.encoding)
        matrix.value = ops.matrix(matrix.shape, source.encoding, coarsest, bias)

    def copy(piece: tuple[MatrixParameter, slice]) -> None:
        matrix, rows = piece
        matrix.value.write_rows(rows.start, weights.matrices[matrix].read(rows))

    pieces = [(m, rows) for m, source in weights.matrices.items() for rows in source.pieces()]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, pieces))
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or glibc keeps each thread's temporaries
