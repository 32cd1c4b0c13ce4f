"""The ops on a GPU: Triton kernels, cuBLAS and other libraries where they fit, and attention."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.batch import AttentionPart
from chitu.ops.encoding import Encoding
from chitu.ops.gpu.attention import AttentionArgs, AttentionBackend, Phase
from chitu.ops.gpu.cpu_experts import CpuExperts
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.experts import ExpertLibrary, GroupedExperts, Routed
from chitu.ops.gpu.latents import Expansion
from chitu.ops.gpu.linear import Products
from chitu.ops.gpu.weights import GpuMatrix, StackedWeights, stack_weights
from chitu.ops.reference import Ops, activate
from chitu.ops.triton import (
    attention,
    caching,
    dequantize,
    gemm,
    indexer,
    moe,
    pointwise,
    recurrent,
    sampling,
)
from chitu.ops.triton.scan import scan
from chitu.ops.types import (
    Activation,
    AttentionState,
    Batch,
    PagedCache,
    QKOptions,
    Replay,
    Routing,
    WithHistory,
)

RECOMPILE_LIMIT = 64  # torch.compile makes a kernel for each width, and for one row or several
_REFERENCE = Ops()


class GpuOps(Ops):
    """Matrices are stacked at their first use, which must come before any recording."""

    device: Gpu
    pads = True

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        attention: AttentionBackend,
        top_k_top_p: sampling.TopKTopP | None = None,
        *,
        fp8_products: bool,
        block_scaled_mm: bool = False,
        expert_libraries: Sequence[ExpertLibrary] = (),
    ) -> None:
        self.device, self.dtype, self.isa = gpu, dtype, gpu.arch
        self.attention, self.can_record = attention.name, attention.can_record
        self._attention, self._top_k_top_p = attention, top_k_top_p
        self._fp8_products, self._expert_libraries = fp8_products, expert_libraries
        self._products = Products(gpu, dtype, block_scaled_mm=block_scaled_mm)
        self._cpu_experts = CpuExperts(gpu)
        self._stacks: dict[tuple[GpuMatrix, ...], list[StackedWeights]] = {}
        self._moes: dict[tuple[GpuMatrix, ...], GroupedExperts] = {}

    def matrix(
        self, shape: tuple[int, int], encoding: Encoding, coarsest: torch.dtype, bias: Tensor | None
    ) -> GpuMatrix:
        operand = self.dtype if coarsest == torch.int8 else coarsest
        if coarsest != torch.float32 and not encoding.low_bit:
            operand = encoding.code_dtype
        elif coarsest != torch.float32 and encoding.code == "float8_e4m3fn":
            usable = self._fp8_products and gemm.fits_fp8_products(encoding, shape[1])
            operand = torch.float8_e4m3fn if usable else operand
        return GpuMatrix(self.device, shape, encoding, operand, bias)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return self.device.empty(shape, self.dtype)

    def embed(self, tokens: Tensor, table: GpuMatrix, scale: float = 1.0, first: int = 0) -> Tensor:
        [stack], y = self._stacked([[table]]), self.empty((len(tokens), table.inputs))
        dequantize.embed(self.device, tokens, stack, float(scale), first, y)
        return y

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[GpuMatrix],
        activation: Activation | None = None,
        limit: float = inf,
        wanted: Tensor | None = None,
    ) -> Tensor:
        stacks, products, gated = self._stacked([matrices]), self._products, len(matrices) == 2
        if activation and len(stacks) == 1 and not products.by_cublas(x, stacks[0]):
            y = self.empty((len(x), matrices[0].outputs))
            return products.in_triton(x, stacks[0], y, gemm.Epilogue(activation, limit))
        parts = [products.linear(x, stack) for stack in stacks]
        y = torch.cat(parts, 1) if parts[1:] else parts[0]
        return self.activate(y, activation, limit, gated) if activation else y

    def activate(self, x: Tensor, activation: Activation, limit: float, gated: bool) -> Tensor:
        y = self.empty((len(x), x.shape[1] // 2 if gated else x.shape[1]))
        pointwise.activate(self.device, x, activation, limit, y)
        return y

    def linear_by_head(self, x: Tensor, matrices: Sequence[GpuMatrix]) -> Tensor:
        return self._products.linear_by_head(x, self._by_head(matrices))

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        wanted: Tensor | None,
        fixed: tuple[Tensor, Tensor] | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return moe.route(self.device, logits, bias, routing, wanted, fixed, scales)

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        matrices: Sequence[GpuMatrix],
        held: range,
        limit: float = inf,
        activation: Activation | None = "silu",
        gated: bool = True,
    ) -> Tensor:
        if self.host and not isinstance(matrices[0], GpuMatrix):
            how = {"matrices": matrices, "held": held, "limit": limit, "activation": activation}
            return self._cpu_experts(
                partial(self.host.experts, **how, gated=gated), x, ids, weights
            )
        if (key := tuple(matrices)) not in self._moes:
            self._moes[key] = GroupedExperts(
                self.device, matrices, activation, limit, gated, self._expert_libraries
            )
            self.device.release()
        return self._moes[key](Routed(x, ids, weights, held))

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = self.empty(x.shape)
        pointwise.norm(self.device, x, weight, float(eps), y, None, 0.0)
        return y

    def add_norm(
        self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        y = self.empty(x.shape)
        pointwise.norm(self.device, residual, weight, float(eps), y, x, float(scale))
        return y

    def add(self, x: Tensor, into: Tensor, scale: float = 1.0) -> None:
        into.add_(x, alpha=scale)

    def concat(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a, b], dim=-1)

    def rope(
        self,
        x: Tensor,
        positions: Tensor,
        table: Tensor,
        interleaved: bool,
        back: int = 0,
        undo: bool = False,
    ) -> None:
        pointwise.rope(self.device, x, positions, table, interleaved, back, undo)

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, period: int) -> None:
        pointwise.scale_by_position(self.device, x, positions, float(beta), period)

    def write_kv(
        self, x: Tensor, batch: Batch, cache: PagedCache, channel: int, scale: float = 1.0
    ) -> None:
        caching.write_kv(self.device, x, batch, cache, channel, float(scale))

    def prepare_qkv(
        self, q: Tensor, k: Tensor, v: Tensor, how: QKOptions, batch: Batch, cache: PagedCache
    ) -> Tensor:
        y = self.empty(q.shape)
        caching.prepare_qkv(self.device, (q, k, v), how, batch, cache, y)
        return y

    def prepare_latents(
        self,
        q: Tensor,
        latent: Tensor,
        key: Tensor,
        norm: tuple[Tensor, float],
        rotary: tuple[Tensor, bool],
        batch: Batch,
        cache: PagedCache,
        scale: float = 1.0,
    ) -> None:
        caching.prepare_latents(self.device, q, latent, key, norm, rotary, batch, cache, scale)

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
        y = self.empty((*q.shape[:2], len(values)))
        options = (cache, values, scale, window, soft_cap, causal)
        for phase, part, rows in _phases(batch):
            kernel = self._attention.decode if phase == "decode" else self._attention.prefill
            own, slots, positions = q[rows].to(self.dtype), batch.slots[rows], batch.positions[rows]
            args = AttentionArgs(own, slots, positions, part, *options, bias=bias)
            if bias is None:
                kernel(args, y[rows])
            else:
                attention.attend(self.device, phase, args, y[rows])
        return y

    def attend_to_latents(
        self,
        q: Tensor,
        keys: Sequence[GpuMatrix],
        values: Sequence[GpuMatrix],
        batch: Batch,
        cache: PagedCache,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Prompts take the expanded form where that is cheaper, unless shapes or sums are fixed."""
        assert batch.attn_metadata
        gpu, part, expansion = self.device, batch.attn_metadata.prefill, None
        if part.rows and chosen is None and not (part.recorded or gpu.batch_invariant):
            sizes = (q.shape[2], keys[0].outputs, values[0].outputs)
            expansion = part.plan(Expansion, lambda: Expansion(gpu, cache, *sizes))
        if not (expansion and expansion.groups):
            return super().attend_to_latents(q, keys, values, batch, cache, scale, chosen)
        y = self.empty((*q.shape[:2], values[0].outputs))
        if rows := part.rows.start:
            decoding = replace(batch, attn_metadata=batch.attn_metadata.without_prefill())
            y[:rows] = super().attend_to_latents(q[:rows], keys, values, decoding, cache, scale)
        to_keys, to_values = (self._products.dequantized(self._by_head(m)) for m in (keys, values))
        expansion.attend(q, (to_keys, to_values.mT), batch.positions, cache, scale, y)
        return y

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
        y = self.empty((*q.shape[:2], len(values)))
        lse = self.device.empty(q.shape[:2], torch.float32)
        options = (cache, values, scale, window, soft_cap, causal)
        for phase, part, rows in _phases(batch):
            own, slots, positions = q[rows].to(self.dtype), batch.slots[rows], batch.positions[rows]
            listed = None if chosen is None else chosen[rows]
            args = AttentionArgs(own, slots, positions, part, *options, listed)
            attention.attend(self.device, phase, args, y[rows], lse[rows])
        return AttentionState(y, lse)

    def merge_attention(
        self, own: AttentionState, other: AttentionState | None, sinks: Tensor
    ) -> Tensor:
        attention.merge_with_sinks(self.device, own, other, sinks)
        return own.y

    def indexer_topk(
        self, q: Tensor, weights: Tensor, batch: Batch, cache: PagedCache, top_k: int
    ) -> Tensor:
        return indexer.indexer_topk(self.device, q.to(self.dtype), weights, batch, cache, top_k)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        y = self.empty(x.shape)
        pointwise.norm(self.device, x, weight, float(eps), y, None, 0.0, bias)
        return y

    def apply_gate(self, x: Tensor, gates: Tensor, activation: Activation | None = None) -> None:
        pointwise.apply_gate(self.device, x, gates, activation)

    def causal_conv1d(
        self,
        recent: WithHistory,
        weights: Tensor,
        batch: Batch,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        y = self.empty(recent.x.shape)
        recurrent.causal_conv1d(self.device, recent, weights, batch, bias, activation, y)
        return y

    def compress(self, recent: WithHistory, offsets: Tensor, width: int, batch: Batch) -> Tensor:
        y = self.empty((len(recent.x), width))
        recurrent.compress(self.device, recent, offsets, batch, y)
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
        return self._scan(q, (k, v, gates), (*rates, None), batch, memories, lag)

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
        return self._scan(c, (b, x, dt), rates, batch, memories, lag)

    def hyper_connection(
        self, logits: Tensor, scales: Tensor, offsets: Tensor, streams: int, eps: float, rounds: int
    ) -> Tensor:
        return pointwise.hyper_connection(
            self.device, logits, scales, offsets, streams, float(eps), rounds
        )

    def mix(self, streams: Tensor, weights: Tensor, update: Tensor | None = None) -> Tensor:
        y = self.empty((*weights.shape[:2], streams.shape[2]))
        pointwise.mix(self.device, streams, weights, update, y)
        return y

    def sample(self, logits: Tensor, draws: NDArray[np.void], keys: Tensor | None = None) -> Tensor:
        return sampling.sample(self.device, self._top_k_top_p, logits, draws, keys)

    def on_host(self, work: Callable[..., None], *tensors: Tensor) -> None:
        """A graph captures what `work` does to tensors, collectives too, and not `work` itself."""
        work(*tensors)

    def record(self, forward: Callable[[], Tensor]) -> Replay:
        replay = self.device.capture(forward)
        return lambda rows: replay()[:rows]

    def with_attention(self, attention: AttentionBackend) -> Self:
        """The same ops, but for their attention and the matrices that they have stacked."""
        other = copy(self)
        other._attention, other._stacks, other._moes = attention, {}, {}
        return other

    def _scan(
        self,
        q: Tensor,
        inputs: Sequence[WithHistory],
        rates: tuple[Tensor, Tensor, Tensor | None],
        batch: Batch,
        memories: PagedCache,
        lag: int,
    ) -> Tensor:
        y = self.empty(inputs[1].x.shape)
        for phase, part, _ in _phases(batch):
            in_chunks = phase == "prefill" and not self.device.batch_invariant
            scan(self.device, part, q, inputs, rates, batch, memories, lag, y, in_chunks=in_chunks)
        return y

    def _stacked(self, entries: Sequence[Sequence[GpuMatrix]]) -> list[StackedWeights]:
        if (key := tuple(matrix for entry in entries for matrix in entry)) not in self._stacks:
            self._stacks[key] = stack_weights(entries)
            self.device.release()  # or torch keeps the old copies' memory from NCCL and Triton
        return self._stacks[key]

    def _by_head(self, matrices: Sequence[GpuMatrix]) -> StackedWeights:
        [stack] = self._stacked([[matrix] for matrix in matrices])
        return stack


class CompiledOps(GpuOps):
    """torch.compile makes the norms and activations, from the reference's formulas."""

    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **options)
        self._norm, self._add_norm = _compiled(_norm, 1), _compiled(_add_norm, 2)
        self._activation = _compiled(_activation, 1)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, weight, eps, self.dtype)

    def add_norm(
        self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        return self._add_norm(x, residual, scale, weight, eps)

    def activate(self, x: Tensor, activation: Activation, limit: float, gated: bool) -> Tensor:
        return self._activation(x, activation, limit, gated, self.dtype)


def _phases(batch: Batch) -> list[tuple[Phase, AttentionPart, slice]]:
    """The parts of the step that have rows."""
    assert batch.attn_metadata
    parts: dict[Phase, AttentionPart] = {
        "decode": batch.attn_metadata.decode,
        "prefill": batch.attn_metadata.prefill,
    }
    return [(phase, p, slice(p.rows.start, p.rows.stop)) for phase, p in parts.items() if p.rows]


def _compiled(formula: Callable[..., Tensor], by_row: int) -> Callable[..., Tensor]:
    """Only the rows of its first `by_row` arguments vary: widths are built into the kernel."""
    kernel = torch.compile(formula, fullgraph=True, dynamic=False)

    def call(*arguments: Any) -> Tensor:
        if not len(arguments[0]):
            return formula(*arguments)
        rows = [each.detach() for each in arguments[:by_row]]  # the same memory, but not views
        for each in rows:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            return kernel(*rows, *arguments[by_row:])

    return call


def _norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return _REFERENCE.norm(x.float(), weight, eps).to(dtype)


def _add_norm(x: Tensor, residual: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    residual.copy_(residual.float() + scale * x.float())
    return _norm(residual, weight, eps, residual.dtype)


def _activation(
    x: Tensor, activation: Activation, limit: float, gated: bool, dtype: torch.dtype
) -> Tensor:
    return activate(x.float().chunk(1 + gated, 1), activation, limit).to(dtype)
