"""The ops on our native CPU kernels: tensors are checked here, and go on as addresses."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.cpu.matrix import CompressedMatrix, NativeMatrix, PackedMatrix, Slabs
from chitu.ops.cpu.native import Ceilings, Native, OnlyViews, Recording, load_build, native_dtype
from chitu.ops.device import Device
from chitu.ops.encoding import Encoding
from chitu.ops.interface import (
    DRAW,
    Activation,
    Attended,
    Batch,
    PagedCache,
    Recent,
    Replay,
    Routing,
)
from chitu.ops.reference import ReferenceOps, with_keys

STALE = "the native kernels are older than this code: build them again"


class CpuOps(ReferenceOps):
    device, dtype = Device(), torch.float32
    attention = "native"
    can_record, pads = True, False

    def __init__(self, build: str, cpus: Sequence[Sequence[int]]) -> None:
        """`cpus` has an entry for each thread: where it may run, or nothing for anywhere."""
        self.isa = build.partition("_")[0]
        self._native = load_build(build)
        self._pool = self._native.Pool(cpus)
        self._slabs = Slabs()
        self._recording: Recording | None = None

    def watch_kernels(self) -> None:
        """From now on, notes when each kernel runs."""
        self._pool.watch()

    def kernel_times(self) -> list[tuple[str, int, int, int]]:
        """Since the last call: each one's name, rows, start and end, as time.monotonic_ns()."""
        return list(self._pool.laps())

    def ceilings(self, size: int) -> Ceilings:
        return Ceilings(self._native, self._pool, size)

    def matrix(
        self, shape: tuple[int, int], encoding: Encoding, coarsest: torch.dtype, bias: Tensor | None
    ) -> NativeMatrix:
        if coarsest == torch.float16:  # its arithmetic is done in float32, which holds it exactly
            coarsest = torch.float32
        if encoding.compressed:
            return CompressedMatrix(self._native, self._slabs, shape, coarsest, bias)
        return PackedMatrix(self._native, self._slabs, shape, encoding, coarsest, bias)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return self._recording.arena.empty(shape) if self._recording else torch.empty(shape)

    def embed(
        self, tokens: Tensor, table: NativeMatrix, scale: float = 1.0, first: int = 0
    ) -> Tensor:
        y = self.empty((len(tokens), table.inputs))
        self._calls.embed(len(y), _ints(tokens), table.handle, first, scale, self._rows(y))
        return y

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[NativeMatrix],
        activation: Activation | None = None,
        limit: float = inf,
        wanted: Tensor | None = None,
    ) -> Tensor:
        widths = [matrix.outputs for matrix in matrices]
        assert activation is None or widths in (widths[:1], 2 * widths[:1])
        y = self.empty((len(x), widths[0] if activation else sum(widths)))
        how = (self._activation(activation), limit, 0 if wanted is None else _ints(wanted))
        self._calls.linear(len(x), self._rows(x), _handles(matrices, x), *how, self._rows(y))
        return y

    def linear_by_head(self, x: Tensor, matrices: Sequence[NativeMatrix]) -> Tensor:
        [width] = {matrix.outputs for matrix in matrices}
        assert len(matrices) == x.shape[1]
        y = self.empty((*x.shape[:2], width))
        self._calls.linear_by_head(len(x), self._heads(x), _handles(matrices, x), self._heads(y))
        return y

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        wanted: Tensor | None,
        fixed: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, count = logits.shape
        shape = (rows, routing.chosen + routing.shared)
        ids, weights = self.empty(shape).view(torch.int32), self.empty(shape)
        offsets = 0 if bias is None else _floats(bias, count)
        chosen, scoring, *rest = astuple(routing)
        handle = self._native.Routing(chosen, self._native.Scoring[scoring], *rest)
        table = (_ints(fixed[0]), _floats(fixed[1], len(fixed[1]) * chosen)) if fixed else (0, 0)
        how = (handle, 0 if wanted is None else _ints(wanted), *table)
        self._calls.route(rows, self._rows(logits), offsets, *how, _ints(ids), self._rows(weights))
        return ids, weights

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        matrices: Sequence[NativeMatrix],
        held: range,
        limit: float = inf,
        activation: Activation = "silu",
    ) -> Tensor:
        assert all(down.outputs == x.shape[1] for down in matrices[2::3])
        inner = self.empty((ids.numel(), max(gate.outputs for gate in matrices[::3])))
        outer, y = self.empty((ids.numel(), x.shape[1])), self.empty(x.shape)
        here = ([matrix.handle for matrix in matrices], held.start, len(held), limit)
        buffers = list(map(self._rows, (inner, outer, y)))
        if hasattr(self._native, "Activation"):
            buffers.insert(0, self._activation(activation))
        else:
            assert activation == "silu", STALE
        self._calls.experts(len(x), self._rows(x), _ints(ids), self._rows(weights), *here, *buffers)
        return y

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = self.empty(x.shape)
        self._calls.norm(len(x), self._heads(x), _floats(weight, x.shape[-1]), eps, self._heads(y))
        return y

    def add_norm(
        self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        assert x.shape == residual.shape
        y, gains = self.empty(x.shape), _floats(weight, x.shape[1])
        self._calls.add_norm(
            len(x), self._rows(x), scale, self._rows(residual), gains, eps, self._rows(y)
        )
        return y

    def add(self, x: Tensor, into: Tensor, scale: float = 1.0) -> None:
        assert x.shape == into.shape
        self._calls.add(len(x), self._rows(x), scale, self._rows(into))

    def concat(self, a: Tensor, b: Tensor) -> Tensor:
        assert a.shape[:-1] == b.shape[:-1]
        y = self.empty((*a.shape[:-1], a.shape[-1] + b.shape[-1]))
        self._calls.copy(len(y), self._heads(a), self._heads(y))
        self._calls.copy(len(y), self._heads(b), self._heads(y[..., a.shape[-1] :]))
        return y

    def rope(
        self,
        x: Tensor,
        positions: Tensor,
        table: Tensor,
        interleaved: bool,
        back: int = 0,
        undo: bool = False,
    ) -> None:
        assert table.is_contiguous() and x.shape[2] == table.shape[1]
        turns = (table.data_ptr(), native_dtype(self._native, table.dtype))
        self._calls.rotate(
            len(x), self._heads(x), _ints(positions), *turns, interleaved, back, -1 if undo else 1
        )

    def write_kv(self, x: Tensor, batch: Batch, cache: PagedCache, channel: int) -> None:
        assert x.shape[1] == cache.data.shape[1] and channel + x.shape[2] <= cache.data.shape[3]
        self._calls.store_entries(len(x), self._heads(x), *self._places(batch, cache), channel)

    def attend(
        self,
        q: Tensor,
        batch: Batch,
        cache: PagedCache,
        values: range,
        scale: float,
        window: int | None,
        soft_cap: float = 0.0,
        causal: bool = True,
    ) -> Tensor:
        sight = self._sight(soft_cap, causal, window or 0, 0, 0)
        return self._attend(q, batch, cache, values, scale, sight, None)

    def attend_partly(
        self,
        q: Tensor,
        batch: Batch,
        cache: PagedCache,
        values: range,
        scale: float,
        window: int | None = None,
        chosen: Tensor | None = None,
        soft_cap: float = 0.0,
        causal: bool = True,
    ) -> Attended:
        listed = (0, 0) if chosen is None else (_ints(chosen), chosen.shape[1])
        sight, masses = self._sight(soft_cap, causal, window or 0, *listed), self.empty(q.shape[:2])
        return Attended(self._attend(q, batch, cache, values, scale, sight, masses), masses)

    def merge(self, own: Attended, other: Attended | None, sinks: Tensor) -> Tensor:
        y, masses = other or (None, None)
        both = (self._heads(own.y), self._rows(own.masses), self._heads(y), self._rows(masses))
        self._calls.merge(len(own.y), *both, _floats(sinks, own.y.shape[1]))
        return own.y

    def indexer_topk(
        self, q: Tensor, weights: Tensor, batch: Batch, cache: PagedCache, most: int
    ) -> Tensor:
        assert weights.shape == q.shape[:2] and q.shape[2] == cache.data.shape[3]
        chosen, places = self.empty((len(q), most)).view(torch.int32), self._places(batch, cache)
        self._calls.choose(
            len(q), self._heads(q), self._rows(weights), *places, most, _ints(chosen)
        )
        return chosen

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        y, vectors = self.empty(x.shape), (_floats(each, x.shape[1]) for each in (weight, bias))
        self._calls.layer_norm(len(x), self._rows(x), *vectors, eps, self._rows(y))
        return y

    def gate_by(self, x: Tensor, gates: Tensor, silu: bool = False) -> None:
        assert gates.shape in (x.shape, (*x.shape[:-1], 1))
        self._calls.gate_by(len(x), self._heads(x), self._heads(gates), silu)

    def convolve(self, recent: Recent, weights: Tensor, batch: Batch) -> Tensor:
        assert weights.shape[1] == recent.x.shape[1] * recent.x.shape[2]
        y, inputs = self.empty(recent.x.shape), (self._recent(recent), *_where(batch))
        self._calls.convolve(len(y), *inputs, self._rows(weights), len(weights), self._heads(y))
        return y

    def compress(self, recent: Recent, offsets: Tensor, width: int, batch: Batch) -> Tensor:
        assert recent.x.shape[1:] == (1, 2 * offsets.shape[1]) and offsets.shape[1] % width == 0
        y, inputs = self.empty((len(recent.x), width)), (self._recent(recent), *_where(batch))
        self._calls.compress(len(y), *inputs, self._rows(offsets), len(offsets), self._rows(y))
        return y

    def delta_rule(
        self,
        q: Tensor,
        k: Recent,
        v: Recent,
        gates: Recent,
        rates: tuple[Tensor, Tensor],
        batch: Batch,
        memories: PagedCache,
        lag: int,
    ) -> Tensor:
        y, (_, heads, width) = self.empty(v.x.shape), v.x.shape
        assert memories.data.shape[1:] == (heads, 1, (q.shape[2] + 1) * width)
        inputs = (
            self._heads(q),
            *map(self._recent, (k, v, gates)),
            *(_floats(each, heads) for each in rates),
        )
        self._calls.delta_rule(len(y), *inputs, *self._places(batch, memories), lag, self._heads(y))
        return y

    def hyper_connection(
        self, logits: Tensor, scales: Tensor, offsets: Tensor, streams: int, eps: float, rounds: int
    ) -> Tensor:
        count = logits.shape[1]
        assert count in (streams, streams * (2 + streams))
        y = self.empty((len(logits), 1 + streams if count > streams else 1, streams + 1))
        vectors = (_floats(scales, 3 if count > streams else 1), _floats(offsets, count))
        self._calls.connect(len(y), self._rows(logits), *vectors, eps, rounds, self._heads(y))
        return y

    def mix(self, streams: Tensor, weights: Tensor, update: Tensor | None = None) -> Tensor:
        y = self.empty((*weights.shape[:2], streams.shape[2]))
        inputs = (self._heads(streams), self._rows(update), self._heads(weights))
        self._calls.mix(len(y), *inputs, self._heads(y))
        return y

    def sample(self, logits: Tensor, draws: NDArray[np.void], keys: Tensor | None = None) -> Tensor:
        draws = with_keys(draws, keys)
        assert draws.dtype == DRAW and draws.flags.c_contiguous and len(draws) == len(logits)
        tokens = np.empty(len(draws), np.int32)
        self._pool.sample(len(draws), self._rows(logits), draws.ctypes.data, tokens.ctypes.data)
        return torch.from_numpy(tokens)

    def on_host(self, work: Callable[..., None], *tensors: Tensor) -> None:
        if self._recording:
            self._recording.interrupt(work, tensors)
        else:
            work(*tensors)

    def record(self, forward: Callable[[], Tensor]) -> Replay:
        """`forward` is given the most rows that a replay will have. Nothing is computed yet."""
        self._recording = recording = Recording(self._native)
        try:
            with OnlyViews():  # type: ignore[no-untyped-call]
                output = forward()
        finally:
            self._recording = None

        def replay(rows: int, _keep_alive: object = forward) -> Tensor:
            assert rows <= len(output)
            recording.replay(self._pool, rows)
            return output[:rows]

        return replay

    @property
    def _calls(self) -> Native:
        return self._recording.tape if self._recording else self._pool

    def _attend(
        self,
        q: Tensor,
        batch: Batch,
        cache: PagedCache,
        values: range,
        scale: float,
        sight: Native,
        masses: Tensor | None,
    ) -> Tensor:
        _, heads, _, width = cache.data.shape
        assert q.shape[1] % heads == 0 and max(q.shape[2], values.stop) <= width
        y = self.empty((*q.shape[:2], len(values)))
        how = (*self._places(batch, cache), values.start, scale, *sight)
        self._calls.attend(len(q), self._heads(q), *how, self._heads(y), self._rows(masses))
        return y

    def _activation(self, activation: Activation | None) -> Native:
        if hasattr(self._native, "Activation"):
            return self._native.Activation[activation or "none"]
        assert activation in (None, "silu"), STALE
        return activation is not None

    def _sight(self, soft_cap: float, causal: bool, *seen: int) -> Native:
        if hasattr(self._native, "Activation"):
            return soft_cap, self._native.Sight(*seen, causal)
        assert causal and not soft_cap, STALE
        return (self._native.Sight(*seen),)

    def _rows(self, x: Tensor | None) -> Native:
        if x is None:
            return self._native.Rows(0, 0, 0)
        assert x.dtype == torch.float32 and x.stride(1) == 1
        return self._native.Rows(x.data_ptr(), x.stride(0), x.shape[1])

    def _heads(self, x: Tensor | None) -> Native:
        if x is None:
            return self._native.Heads(0, 0, 0, 0, 0)
        x = x if x.dim() == 3 else x[:, None]
        assert x.dtype == torch.float32 and x.stride(2) == 1
        return self._native.Heads(x.data_ptr(), *x.stride()[:2], *x.shape[1:])

    def _places(self, batch: Batch, cache: PagedCache) -> tuple[int, int, Native]:
        return *_where(batch), self._cache(cache)

    def _recent(self, recent: Recent) -> Native:
        x, past = recent
        assert past.data.dtype == torch.float32 and past.data.shape[1::2] == x.shape[1:]
        return self._native.Recent(self._heads(x), self._cache(past))

    def _cache(self, cache: PagedCache) -> Native:
        data, table = cache.data, cache.table
        assert data[0].is_contiguous()
        pages = (data.data_ptr(), native_dtype(self._native, data.dtype), data.stride(0))
        finding = (_ints(table), table.stride(0), cache.stride, cache.page_tokens)
        return self._native.Cache(*pages, *data.shape[1:], *finding)


def _where(batch: Batch) -> tuple[int, int]:
    return _ints(batch.slots), _ints(batch.positions)


def _handles(matrices: Sequence[NativeMatrix], x: Tensor) -> list[Native]:
    assert all(matrix.inputs == x.shape[-1] for matrix in matrices)
    return [matrix.handle for matrix in matrices]


def _ints(x: Tensor) -> int:
    assert x.dtype == torch.int32 and x.is_contiguous()
    return x.data_ptr()


def _floats(x: Tensor, count: int) -> int:
    assert x.dtype == torch.float32 and x.is_contiguous() and x.numel() == count
    return x.data_ptr()
