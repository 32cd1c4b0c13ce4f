"""The ops on a GPU: Triton kernels, torch for plain products, and a choice of attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.batch import Part
from chitu.ops.encoding import Encoding
from chitu.ops.gpu import sampling
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.lookup import Attend, AttentionArgs
from chitu.ops.gpu.mixture import FusedMoE
from chitu.ops.gpu.weights import GpuMatrix, StackedWeights, join
from chitu.ops.interface import Activation, Attended, Batch, PagedCache, Recent, Replay, Routing
from chitu.ops.triton import attention, hyper, pointwise, recurrent
from chitu.ops.triton import gemm as product
from chitu.ops.triton.choosing import choose
from chitu.ops.triton.routing import route


@dataclass(frozen=True)
class Attention:
    name: str
    decoding: Attend
    reading: Attend
    can_record: bool = True


class GpuOps:
    """Matrices are joined at their first use, which must come before any recording."""

    pads = True

    def __init__(
        self,
        card: Gpu,
        dtype: torch.dtype,
        attention: Attention,
        keep: sampling.Filter = sampling.keep_by_sorting,
        *,
        fp8_products: bool,
    ) -> None:
        self.device, self.dtype, self.isa = card, dtype, card.arch
        self.attention, self.can_record = attention.name, attention.can_record
        self._attention, self._keep, self._fp8_products = attention, keep, fp8_products
        self._banks: dict[tuple[GpuMatrix, ...], list[StackedWeights]] = {}
        self._mixtures: dict[tuple[GpuMatrix, ...], FusedMoE] = {}

    def matrix(
        self, shape: tuple[int, int], encoding: Encoding, coarsest: torch.dtype, bias: Tensor | None
    ) -> GpuMatrix:
        operand = self.dtype if coarsest == torch.int8 else coarsest
        if coarsest != torch.float32 and not encoding.low_bit:
            operand = encoding.code_dtype
        elif coarsest != torch.float32 and encoding.code == "float8_e4m3fn":
            usable = self._fp8_products and not encoding.is_ragged(shape[1])
            operand = torch.float8_e4m3fn if usable else operand
        return GpuMatrix(self.device.place, shape, encoding, operand, bias)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return self.device.empty(shape, self.dtype)

    def embed(self, tokens: Tensor, table: GpuMatrix, scale: float = 1.0, first: int = 0) -> Tensor:
        [bank], y = self._joined([[table]]), self.empty((len(tokens), table.inputs))
        product.embed(self.device, tokens, bank, float(scale), first, y)
        return y

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[GpuMatrix],
        activation: Activation | None = None,
        limit: float = inf,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """A float32 matrix, as a router is, gives float32."""
        products = [self._multiply(x, bank) for bank in self._joined([matrices])]
        y = torch.cat(products, 1) if products[1:] else products[0]
        return self.gate(y, limit) if activation else y

    def linear_by_head(self, x: Tensor, matrices: Sequence[GpuMatrix]) -> Tensor:
        [bank] = self._joined([[matrix] for matrix in matrices])
        y = self.empty((*x.shape[:2], bank.outputs))
        if bank.is_plain and bank.operand == x.dtype == y.dtype and bank.bias is None:
            torch.bmm(x.transpose(0, 1), bank.parts.codes.mT, out=y.transpose(0, 1))
        else:
            tile = product.product_tile(self.device, bank, len(x))
            product.multiply(self.device, x, bank, y, tile)
        return y

    def gate(self, both: Tensor, limit: float = inf) -> Tensor:
        y = self.empty((len(both), both.shape[1] // 2))
        pointwise.gate(self.device, both, limit, y)
        return y

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        wanted: Tensor | None,
        fixed: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        return route(self.device, logits, bias, routing, wanted, fixed)

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        matrices: Sequence[GpuMatrix],
        held: range,
        limit: float = inf,
    ) -> Tensor:
        if (key := tuple(matrices)) not in self._mixtures:
            self._mixtures[key] = FusedMoE(self.device, matrices)
            self.device.release()
        return self._mixtures[key](x, ids, weights, held, partial(self.gate, limit=limit))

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
        pointwise.rotate(self.device, x, positions, table, interleaved, back, undo)

    def write_kv(self, x: Tensor, batch: Batch, cache: PagedCache, channel: int) -> None:
        pointwise.store(self.device, x, batch, cache, channel)

    def attend(
        self,
        q: Tensor,
        batch: Batch,
        cache: PagedCache,
        values: range,
        scale: float,
        window: int | None,
    ) -> Tensor:
        results = []
        for job, part, rows in _parts(batch):
            kernel = self._attention.decoding if job == "decoding" else self._attention.reading
            inputs = (q[rows].to(self.dtype), batch.slots[rows], batch.positions[rows])
            results.append(kernel(AttentionArgs(*inputs, part, cache, values, scale, window)))
        if not results:
            return self.empty((*q.shape[:2], len(values)))
        return torch.cat(results) if results[1:] else results[0]

    def attend_partly(
        self,
        q: Tensor,
        batch: Batch,
        cache: PagedCache,
        values: range,
        scale: float,
        window: int | None = None,
        chosen: Tensor | None = None,
    ) -> Attended:
        y = self.empty((*q.shape[:2], len(values)))
        masses = self.device.empty(q.shape[:2], torch.float32)
        for job, part, rows in _parts(batch):
            inputs = (q[rows].to(self.dtype), batch.slots[rows], batch.positions[rows])
            listed = None if chosen is None else chosen[rows]
            lookup = AttentionArgs(*inputs, part, cache, values, scale, window, listed)
            attention.attend(self.device, job, lookup, Attended(y[rows], masses[rows]))
        return Attended(y, masses)

    def merge(self, own: Attended, other: Attended | None, sinks: Tensor) -> Tensor:
        attention.merge_with_sinks(self.device, own, other, sinks)
        return own.y

    def indexer_topk(
        self, q: Tensor, weights: Tensor, batch: Batch, cache: PagedCache, most: int
    ) -> Tensor:
        return choose(self.device, q.to(self.dtype), weights, batch, cache, most)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        y = self.empty(x.shape)
        pointwise.norm(self.device, x, weight, float(eps), y, None, 0.0, bias)
        return y

    def gate_by(self, x: Tensor, gates: Tensor, silu: bool = False) -> None:
        pointwise.gate_by(self.device, x, gates, silu)

    def convolve(self, recent: Recent, weights: Tensor, batch: Batch) -> Tensor:
        y = self.empty(recent.x.shape)
        recurrent.convolve(self.device, recent, weights, batch, y)
        return y

    def compress(self, recent: Recent, offsets: Tensor, width: int, batch: Batch) -> Tensor:
        y = self.empty((len(recent.x), width))
        recurrent.compress(self.device, recent, offsets, batch, y)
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
        y = self.empty(v.x.shape)
        for _, part, _ in _parts(batch):
            recurrent.delta_rule(
                self.device, part, q, (k, v, gates), rates, batch, memories, lag, y
            )
        return y

    def hyper_connection(
        self, logits: Tensor, scales: Tensor, offsets: Tensor, streams: int, eps: float, rounds: int
    ) -> Tensor:
        return hyper.connect(self.device, logits, scales, offsets, streams, float(eps), rounds)

    def mix(self, streams: Tensor, weights: Tensor, update: Tensor | None = None) -> Tensor:
        y = self.empty((*weights.shape[:2], streams.shape[2]))
        hyper.mix(self.device, streams, weights, update, y)
        return y

    def sample(self, logits: Tensor, draws: NDArray[np.void], keys: Tensor | None = None) -> Tensor:
        return sampling.sample(self.device, self._keep, logits, draws, keys)

    def on_host(self, work: Callable[..., None], *tensors: Tensor) -> None:
        """A graph captures what `work` does to tensors, collectives too, and not `work` itself."""
        work(*tensors)

    def record(self, forward: Callable[[], Tensor]) -> Replay:
        replay = self.device.capture(forward)
        return lambda rows: replay()[:rows]

    def _joined(self, entries: Sequence[Sequence[GpuMatrix]]) -> list[StackedWeights]:
        if (key := tuple(matrix for entry in entries for matrix in entry)) not in self._banks:
            self._banks[key] = join(entries)
            self.device.release()  # or torch would keep the old copies' memory from NCCL and Triton
        return self._banks[key]

    def _multiply(self, x: Tensor, bank: StackedWeights) -> Tensor:
        if not bank.is_plain:
            y = self.empty((len(x), bank.outputs))
            tile = product.product_tile(self.device, bank, len(x))
            product.multiply(self.device, x, bank, y, tile)
            return y
        bias = None if bank.bias is None else bank.bias[0]
        y = torch.nn.functional.linear(x.to(bank.operand), bank.parts.codes[0], bias)
        return y if bank.operand == torch.float32 else y.to(self.dtype)


def _parts(batch: Batch) -> list[tuple[str, Part, slice]]:
    """Those that have rows."""
    assert batch.attn_metadata
    parts = {"decoding": batch.attn_metadata.decoding, "reading": batch.attn_metadata.reading}
    return [(job, p, slice(p.rows.start, p.rows.stop)) for job, p in parts.items() if p.rows]
