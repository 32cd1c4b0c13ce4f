"""The ops on our native CPU kernels: tensors are checked here, and go on as addresses."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.cpu.builds import Native, load_build
from chitu.ops.cpu.tape import Arena, OnlyViews
from chitu.ops.interface import DRAW, Batch, PagedCache, Replay
from chitu.ops.memory import untouched_zeros


class PackedMatrix:
    """Panels, as csrc/kernels/matrix.h lays them out."""

    def __init__(
        self, native: Native, outputs: int, inputs: int, dtype: torch.dtype, gated: bool
    ) -> None:
        self.outputs, self.inputs, self.gated = outputs, inputs, gated
        description = (_dtype(native, dtype), outputs, inputs, gated)
        self._data = untouched_zeros((native.Matrix(0, *description).elements(),), dtype)
        self.handle = native.Matrix(self._data.data_ptr(), *description)

    def write_rows(self, first: int, rows: Tensor) -> None:
        assert rows.shape[1] == self.inputs and first + len(rows) <= self.outputs * (1 + self.gated)
        rows = rows.to(self._data.dtype).contiguous()
        self.handle.write_rows(first, len(rows), rows.data_ptr())


class CpuOps:
    attention = "native"
    can_record = True

    def __init__(self, build: str, cpus: Sequence[Sequence[int]]) -> None:
        """`cpus` has an entry for each thread: where it may run, or nothing for anywhere."""
        self.isa = build.partition("_")[0]
        self._native = load_build(build)
        self._pool = self._native.Pool(cpus)
        # While recording, these are a tape and its arena.
        self._calls = self._pool
        self._empty: Callable[[tuple[int, int]], Tensor] = torch.empty

    def matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool) -> PackedMatrix:
        return PackedMatrix(self._native, outputs, inputs, dtype, gated)

    def embed(self, tokens: Tensor, table: PackedMatrix) -> Tensor:
        y = self._empty((len(tokens), table.inputs))
        self._calls.embed(len(y), _ints(tokens), table.handle, self._rows(y))
        return y

    def linear(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None) -> Tensor:
        assert x.shape[1] == matrix.inputs
        y = self._empty((len(x), matrix.outputs))
        offsets = 0 if bias is None else _floats(bias, matrix.outputs * (1 + matrix.gated))
        self._calls.linear(len(x), self._rows(x), matrix.handle, offsets, self._rows(y))
        return y

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        width = len(weight)
        assert x.shape[1] % width == 0
        y = self._empty((len(x), x.shape[1]))
        self._calls.norm(len(x), self._rows(x), _floats(weight, width), width, eps, self._rows(y))
        return y

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert x.shape == residual.shape
        y = self._empty((len(x), x.shape[1]))
        scale = _floats(weight, x.shape[1])
        self._calls.add_norm(len(x), self._rows(x), self._rows(residual), scale, eps, self._rows(y))
        return y

    def rotate(self, x: Tensor, positions: Tensor, table: Tensor) -> None:
        width = table.shape[1]
        assert table.is_contiguous() and x.shape[1] % width == 0
        dtype = _dtype(self._native, table.dtype)
        self._calls.rotate(len(x), self._rows(x), _ints(positions), table.data_ptr(), dtype, width)

    def store(self, k: Tensor, v: Tensor, batch: Batch, cache: PagedCache) -> None:
        assert k.shape[1] == v.shape[1] == cache.data.shape[2] * cache.data.shape[4]
        self._calls.store_kv(len(k), self._rows(k), self._rows(v), *self._places(batch, cache))

    def attend(
        self, q: Tensor, batch: Batch, cache: PagedCache, scale: float, window: int | None
    ) -> Tensor:
        assert q.shape[1] % (cache.data.shape[2] * cache.data.shape[4]) == 0
        y = self._empty((len(q), q.shape[1]))
        places = self._places(batch, cache)
        self._calls.attend(len(q), self._rows(q), *places, scale, window or 0, self._rows(y))
        return y

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        assert draws.dtype == DRAW and draws.flags.c_contiguous and len(draws) == len(logits)
        tokens = np.empty(len(draws), np.int32)
        self._pool.sample(len(draws), self._rows(logits), draws.ctypes.data, tokens.ctypes.data)
        return list(tokens.tolist())

    def record(self, forward: Callable[[], Tensor]) -> Replay:
        """`forward` is given the most rows that a replay will have. Nothing is computed yet."""
        tape, arena = self._native.Tape(), Arena()
        self._calls, self._empty = tape, arena.empty
        try:
            with OnlyViews():  # type: ignore[no-untyped-call]
                output = forward()
        finally:
            self._calls, self._empty = self._pool, torch.empty

        def replay(rows: int, _keep_alive: object = (arena, forward)) -> Tensor:
            assert 0 < rows <= len(output)
            self._pool.replay(tape, rows)
            return output[:rows]

        return replay

    def _rows(self, x: Tensor) -> Native:
        assert x.dtype == torch.float32 and x.stride(1) == 1
        return self._native.Rows(x.data_ptr(), x.stride(0), x.shape[1])

    def _places(self, batch: Batch, cache: PagedCache) -> tuple[int, int, Native]:
        data, table = cache.data, cache.table
        assert data[0].is_contiguous()
        dtype = _dtype(self._native, data.dtype)
        handle = self._native.Cache(
            data.data_ptr(), dtype, data.stride(0), *data.shape[2:], _ints(table), table.stride(0)
        )
        return _ints(batch.seats), _ints(batch.positions), handle


def _dtype(native: Native, dtype: torch.dtype) -> Native:
    return native.DType[str(dtype).removeprefix("torch.")]


def _ints(x: Tensor) -> int:
    assert x.dtype == torch.int32 and x.is_contiguous()
    return x.data_ptr()


def _floats(x: Tensor, count: int) -> int:
    assert x.dtype == torch.float32 and x.is_contiguous() and len(x) == count
    return x.data_ptr()
