"""The ops on the native CPU kernels. Tensors are checked here, and passed on as addresses."""

from collections.abc import Callable, Sequence
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.cpu.builds import PANEL, Native, load_build
from chitu.ops.cpu.drafting import DraftLoop
from chitu.ops.cpu.matrix import CompressedMatrix, NativeMatrix, PackedMatrix, SlabAllocator
from chitu.ops.cpu.native import OnlyViews, Recording, native_dtype, native_rows
from chitu.ops.device import Device
from chitu.ops.encoding import Encoding
from chitu.ops.reference import Ops, with_keys
from chitu.ops.types import (
    SAMPLING_ROW,
    Activation,
    AttentionState,
    Batch,
    PagedCache,
    Replay,
    Routing,
    WithHistory,
)


class CpuOps(Ops):
    device, dtype = Device(), torch.float32
    attention = "native"
    can_record, pads, transposes_keys = True, False, True

    def __init__(self, build: str, cpus: Sequence[Sequence[int]]) -> None:
        """`cpus` has an entry for each thread: where it may run, or nothing for anywhere."""
        self.isa, self.build = build.partition("_")[0], build
        self.integers_on_amx = self.isa == "amx"  # for the matrices that are made from now on
        self._native = load_build(build)
        self._pool = self._native.Pool(cpus)
        self._slabs = SlabAllocator()
        self._recording: Recording | None = None

    def watch_kernels(self) -> None:
        """From now on, notes when each kernel runs."""
        self._pool.start_timing()

    def kernel_times(self) -> list[tuple[str, int, int, int]]:
        """Since the last call: each one's name, rows, start and end, as time.monotonic_ns()."""
        return list(self._pool.take_timings())

    def read_memory(self, memory: Tensor, streams: int) -> None:
        """Each thread reads its share, in this many runs at once: a measure of the machine."""
        self._pool.read_memory(1, memory.data_ptr(), memory.nbytes, streams)

    def multiply_in_registers(self, operand: torch.dtype, steps: int) -> int:
        """The same for arithmetic. It gives the number of operations."""
        return int(self._pool.multiply_in_registers(native_dtype(self._native, operand), steps))

    def matrix(
        self, shape: tuple[int, int], encoding: Encoding, coarsest: torch.dtype, bias: Tensor | None
    ) -> NativeMatrix:
        if coarsest == torch.float16:  # its arithmetic is done in float32, which holds it exactly
            coarsest = torch.float32
        if encoding.compressed:
            return CompressedMatrix(self._native, self._slabs, shape, coarsest, bias)
        how = (self._native, self._slabs, shape, encoding, coarsest, bias)
        return PackedMatrix(*how, integers_on_amx=self.integers_on_amx)

    def begun_matrix(
        self, shape: tuple[int, int], panels: memoryview, coarsest: torch.dtype, bias: Tensor | None
    ) -> CompressedMatrix:
        """Takes over compressed panels. The caller writes the rows that they still lack."""
        memory = torch.frombuffer(panels, dtype=torch.uint8)
        return CompressedMatrix(self._native, self._slabs, shape, coarsest, bias, memory)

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

    def activate(self, x: Tensor, activation: Activation, limit: float, gated: bool) -> Tensor:
        y = self.empty((len(x), x.shape[1] // (1 + gated)))
        how = (self._activation(activation), limit)
        self._calls.activate_rows(len(x), self._rows(x), *how, self._rows(y))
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
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, count = logits.shape
        shape = (rows, routing.chosen + routing.shared)
        ids, weights = self.empty(shape).view(torch.int32), self.empty(shape)
        offsets, factors = _floats(bias, count), _floats(scales, count)
        handle = self._native.Routing(
            top_k=routing.chosen,
            scoring=self._native.Scoring[routing.scoring],
            normalize=routing.normalize,
            scale=routing.scale,
            groups=routing.groups,
            kept_groups=routing.kept_groups,
            shared=routing.shared,
            balanced=routing.balanced,
        )
        table = (0, 0)
        if fixed:
            table = (_ints(fixed[0]), _floats(fixed[1], len(fixed[1]) * routing.chosen))
        how = (handle, 0 if wanted is None else _ints(wanted), *table, factors)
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
        activation: Activation | None = "silu",
        gated: bool = True,
    ) -> Tensor:
        downs = matrices[1 + gated :: 2 + gated]
        [width] = {down.outputs for down in downs}
        inner = self.empty((ids.numel(), max(down.inputs for down in downs)))
        outer, y = self.empty((ids.numel(), width)), self.empty((len(x), width))
        here = ([matrix.handle for matrix in matrices], held.start, len(held), limit)
        how = (self._activation(activation), gated, *map(self._rows, (inner, outer, y)))
        self._calls.experts(len(x), self._rows(x), _ints(ids), self._rows(weights), *here, *how)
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
        angles = (table.data_ptr(), native_dtype(self._native, table.dtype))
        self._calls.rope(
            len(x), self._heads(x), _ints(positions), *angles, interleaved, back, -1 if undo else 1
        )

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, period: int) -> None:
        self._calls.scale_by_position(len(x), self._heads(x), _ints(positions), beta, period)

    def write_kv(
        self, x: Tensor, batch: Batch, cache: PagedCache, channel: int, scale: float = 1.0
    ) -> None:
        assert x.shape[1] == cache.data.shape[1] and channel + x.shape[2] <= cache.data.shape[3]
        assert not cache.transposed or _is_half(range(channel, channel + x.shape[2]), cache)
        self._calls.write_kv(len(x), self._heads(x), *self._paged(batch, cache), channel, scale)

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
        bias: Tensor | None = None,
    ) -> Tensor:
        seen = self._range(window, causal, None)
        if bias is not None:
            assert len(bias) == q.shape[1]
            self._native.set_bias(seen, self._rows(bias))
        return self._attend(q, batch, cache, values, scale, soft_cap, seen, None)

    def attend_with_lse(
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
    ) -> AttentionState:
        assert chosen is None or not cache.transposed
        seen, lse = self._range(window, causal, chosen), self.empty(q.shape[:2])
        return AttentionState(
            self._attend(q, batch, cache, values, scale, soft_cap, seen, lse), lse
        )

    def merge_attention(
        self, own: AttentionState, other: AttentionState | None, sinks: Tensor
    ) -> Tensor:
        y, lse = other or (None, None)
        both = (self._heads(own.y), self._rows(own.lse), self._heads(y), self._rows(lse))
        self._calls.merge_attention(len(own.y), *both, _floats(sinks, own.y.shape[1]))
        return own.y

    def indexer_topk(
        self, q: Tensor, weights: Tensor, batch: Batch, cache: PagedCache, top_k: int
    ) -> Tensor:
        assert weights.shape == q.shape[:2] and q.shape[2] == cache.data.shape[3]
        chosen, paged = self.empty((len(q), top_k)).view(torch.int32), self._paged(batch, cache)
        self._calls.indexer_topk(
            len(q), self._heads(q), self._rows(weights), *paged, top_k, _ints(chosen)
        )
        return chosen

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        y, vectors = self.empty(x.shape), (_floats(each, x.shape[1]) for each in (weight, bias))
        self._calls.layer_norm(len(x), self._rows(x), *vectors, eps, self._rows(y))
        return y

    def apply_gate(self, x: Tensor, gates: Tensor, activation: Activation | None = None) -> None:
        assert gates.shape in (x.shape, (*x.shape[:-1], 1))
        self._calls.apply_gate(
            len(x), self._heads(x), self._heads(gates), self._activation(activation)
        )

    def causal_conv1d(
        self,
        recent: WithHistory,
        weights: Tensor,
        batch: Batch,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        y, (taps, channels) = self.empty(recent.x.shape), weights.shape
        assert channels == y.shape[1] * y.shape[2]
        inputs = (self._with_history(recent), *_slots_and_positions(batch), self._rows(weights))
        how = (taps, _floats(bias, channels), self._activation(activation))
        self._calls.causal_conv1d(len(y), *inputs, *how, self._heads(y))
        return y

    def compress(self, recent: WithHistory, offsets: Tensor, width: int, batch: Batch) -> Tensor:
        assert recent.x.shape[1:] == (1, 2 * offsets.shape[1]) and offsets.shape[1] % width == 0
        y, inputs = (
            self.empty((len(recent.x), width)),
            (self._with_history(recent), *_slots_and_positions(batch)),
        )
        self._calls.compress(len(y), *inputs, self._rows(offsets), len(offsets), self._rows(y))
        return y

    def delta_rule(
        self,
        q: Tensor,
        k: WithHistory,
        v: WithHistory,
        gates: WithHistory,
        rates: tuple[Tensor, Tensor],
        batch: Batch,
        memories: PagedCache,
        lag: int,
    ) -> Tensor:
        return self._scan(self._calls.delta_rule, q, (k, v, gates), rates, batch, memories, lag)

    def mamba_scan(
        self,
        c: Tensor,
        b: WithHistory,
        x: WithHistory,
        dt: WithHistory,
        rates: tuple[Tensor, Tensor, Tensor],
        batch: Batch,
        memories: PagedCache,
        lag: int,
    ) -> Tensor:
        return self._scan(self._calls.mamba_scan, c, (b, x, dt), rates, batch, memories, lag)

    def hyper_connection(
        self, logits: Tensor, scales: Tensor, offsets: Tensor, streams: int, eps: float, rounds: int
    ) -> Tensor:
        count = logits.shape[1]
        assert count in (streams, streams * (2 + streams))
        y = self.empty((len(logits), 1 + streams if count > streams else 1, streams + 1))
        vectors = (_floats(scales, 3 if count > streams else 1), _floats(offsets, count))
        self._calls.hyper_connection(
            len(y), self._rows(logits), *vectors, eps, rounds, self._heads(y)
        )
        return y

    def mix(self, streams: Tensor, weights: Tensor, update: Tensor | None = None) -> Tensor:
        y = self.empty((*weights.shape[:2], streams.shape[2]))
        inputs = (self._heads(streams), self._rows(update), self._heads(weights))
        self._calls.mix(len(y), *inputs, self._heads(y))
        return y

    def sample(self, logits: Tensor, draws: NDArray[np.void], keys: Tensor | None = None) -> Tensor:
        draws = with_keys(draws, keys)
        assert (
            draws.dtype == SAMPLING_ROW and draws.flags.c_contiguous and len(draws) == len(logits)
        )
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
        recording, output = self._record(forward)

        def replay(rows: int, _keep_alive: object = forward) -> Tensor:
            assert rows <= len(output)
            recording.replay(self._pool, rows)
            return output[:rows]

        return replay

    def record_drafting(self, logits_of: Callable[[Tensor], Tensor], rows: int) -> DraftLoop:
        """`logits_of` takes int32 [3, rows]: tokens, positions and slots."""
        inputs = torch.zeros((3, rows), dtype=torch.int32)
        recording, logits = self._record(lambda: logits_of(inputs))
        return DraftLoop(self._native, self._pool, recording, inputs, logits)

    def requantize(self, matrix: NativeMatrix, into: NativeMatrix, outputs: range) -> None:
        """Writes these rows of a matrix into one that is encoded as drafting.COPY_ENCODING."""
        assert (matrix.outputs, matrix.inputs) == (into.outputs, into.inputs)
        assert outputs.start % PANEL == 0 and outputs.stop <= matrix.outputs
        panels = -(-len(outputs) // PANEL)
        self._pool.requantize(panels, matrix.handle, into.handle, outputs.start // PANEL)

    def _record(self, forward: Callable[[], Tensor]) -> tuple[Recording, Tensor]:
        self._recording = recording = Recording(self._native)
        try:
            with OnlyViews():  # type: ignore[no-untyped-call]
                return recording, forward()
        finally:
            self._recording = None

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
        soft_cap: float,
        seen: Native,
        lse: Tensor | None,
    ) -> Tensor:
        assert not cache.transposed or (values.start == q.shape[2] and _is_half(values, cache))
        _, heads, _, width = cache.data.shape
        assert q.shape[1] % heads == 0 and max(q.shape[2], values.stop) <= width
        y = self.empty((*q.shape[:2], len(values)))
        how = (*self._paged(batch, cache), values.start, scale, soft_cap, seen)
        self._calls.attend(len(q), self._heads(q), *how, self._heads(y), self._rows(lse))
        return y

    def _scan(
        self,
        kernel: Native,
        q: Tensor,
        inputs: Sequence[WithHistory],
        rates: Sequence[Tensor],
        batch: Batch,
        memories: PagedCache,
        lag: int,
    ) -> Tensor:
        y = self.empty(inputs[1].x.shape)
        rows, heads, width = y.shape
        assert memories.data.shape[1:] == (heads, 1, (q.shape[2] + 1) * width)
        given = (*map(self._with_history, inputs), *(_floats(each, heads) for each in rates))
        kernel(rows, self._heads(q), *given, *self._paged(batch, memories), lag, self._heads(y))
        return y

    def _activation(self, activation: Activation | None) -> Native:
        return self._native.Activation[activation or "none"]

    def _range(self, window: int | None, causal: bool, indices: Tensor | None) -> Native:
        return self._native.AttentionRange(
            window=window or 0,
            causal=causal,
            indices=0 if indices is None else _ints(indices),
            top_k=0 if indices is None else indices.shape[1],
        )

    def _rows(self, x: Tensor | None) -> Native:
        return native_rows(self._native, x)

    def _heads(self, x: Tensor | None) -> Native:
        if x is None:
            return self._native.HeadRows()
        x = x if x.dim() == 3 else x[:, None]
        (row_stride, head_stride, stride), (_, count, width) = x.stride(), x.shape
        assert x.dtype == torch.float32 and stride == 1
        return self._native.HeadRows(
            data=x.data_ptr(),
            row_stride=row_stride,
            head_stride=head_stride,
            count=count,
            width=width,
        )

    def _paged(self, batch: Batch, cache: PagedCache) -> tuple[int, int, Native]:
        return *_slots_and_positions(batch), self._cache(cache)

    def _with_history(self, recent: WithHistory) -> Native:
        x, past = recent
        assert past.data.dtype == torch.float32 and past.data.shape[1::2] == x.shape[1:]
        return self._native.WithHistory(x=self._heads(x), past=self._cache(past))

    def _cache(self, cache: PagedCache) -> Native:
        data, table = cache.data, cache.table
        _, heads, page_size, width = data.shape
        assert data[0].is_contiguous()
        return self._native.PagedCache(
            data=data.data_ptr(),
            dtype=native_dtype(self._native, data.dtype),
            page_stride=data.stride(0),
            heads=heads,
            page_size=page_size,
            width=width,
            table=_ints(table),
            table_stride=table.stride(0),
            stride=cache.stride,
            span=cache.page_tokens,
            transposed=cache.transposed,
        )


def _slots_and_positions(batch: Batch) -> tuple[int, int]:
    return _ints(batch.slots), _ints(batch.positions)


def _is_half(channels: range, cache: PagedCache) -> bool:
    """Whether they are all of an entry's key, or all of its value."""
    half = cache.data.shape[3] // 2
    return channels in (range(half), range(half, 2 * half))


def _handles(matrices: Sequence[NativeMatrix], x: Tensor) -> list[Native]:
    assert all(matrix.inputs == x.shape[-1] for matrix in matrices)
    return [matrix.handle for matrix in matrices]


def _ints(x: Tensor) -> int:
    assert x.dtype == torch.int32 and x.is_contiguous()
    return x.data_ptr()


def _floats(x: Tensor | None, count: int) -> int:
    if x is None:
        return 0
    assert x.dtype == torch.float32 and x.is_contiguous() and x.numel() == count
    return x.data_ptr()
