"""Every op in plain torch: the specification, and the fallback where nothing was compiled."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.interface import Batch, PagedCache, Replay


class PlainMatrix:
    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool) -> None:
        self.data = torch.empty(2 * outputs if gated else outputs, inputs, dtype=dtype)
        self.gated = gated

    def write_rows(self, first: int, rows: Tensor) -> None:
        self.data[first : first + len(rows)] = rows


class ReferenceOps:
    isa = "none"
    attention = "ref"
    can_record = False

    def matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool) -> PlainMatrix:
        return PlainMatrix(outputs, inputs, dtype, gated)

    def embed(self, tokens: Tensor, table: PlainMatrix) -> Tensor:
        return table.data[tokens].float()

    def linear(self, x: Tensor, matrix: PlainMatrix, bias: Tensor | None = None) -> Tensor:
        # In slices, so that no whole matrix is ever held in float32.
        y = torch.cat([x @ rows.float().T for rows in matrix.data.split(512)], dim=1)
        if bias is not None:
            y += bias
        if matrix.gated:
            gate, value = y.chunk(2, dim=1)
            return torch.nn.functional.silu(gate) * value
        return y

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of every len(weight) channels."""
        x = x.reshape(len(x), -1, len(weight))
        return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds x to the residual in place, and gives its norm."""
        residual += x
        return self.norm(residual, weight, eps)

    def rotate(self, x: Tensor, positions: Tensor, table: Tensor) -> None:
        """Turns the half-split pairs of each head in place. table: [positions, cos and sin]."""
        cos, sin = table[positions, None].float().chunk(2, dim=-1)
        a, b = x.reshape(len(x), -1, table.shape[1]).chunk(2, dim=-1)
        x[:] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(1)

    def store(self, k: Tensor, v: Tensor, batch: Batch, cache: PagedCache) -> None:
        _, _, heads, page_size, width = cache.data.shape
        pages = cache.table[batch.seats, batch.positions // page_size]
        entries = torch.stack([k, v], dim=1).view(-1, 2, heads, width)
        cache.data[pages, :, :, batch.positions % page_size] = entries.to(cache.data.dtype)

    def attend(
        self, q: Tensor, batch: Batch, cache: PagedCache, scale: float, window: int | None
    ) -> Tensor:
        """Each row attends to its seat's stored positions up to its own."""
        _, _, heads, page_size, width = cache.data.shape
        y = torch.empty(q.shape)
        for seat in batch.seats.unique():
            for rows in (batch.seats == seat).nonzero()[:, 0].split(64):
                at = batch.positions[rows]
                end = int(at[-1]) + 1
                reach = window or end
                seen = torch.arange(max(0, int(at[0]) + 1 - reach), end)
                pages = cache.table[seat, seen // page_size]
                k, v = cache.data[pages, :, :, seen % page_size].float().unbind(1)
                queries = q[rows].view(len(rows), heads, -1, width)
                scores = torch.einsum("qhgd,khd->hgqk", queries, k) * scale
                age = at[:, None] - seen
                weights = scores.masked_fill((age < 0) | (age >= reach), -torch.inf).softmax(-1)
                y[rows] = torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1)
        return y

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]:
        """A token for each row, or -1 where the top logit is not finite."""
        rows = zip(logits.double().numpy(), draws.tolist(), strict=True)
        return [_draw(row, *draw) for row, draw in rows]

    def record(self, forward: Callable[[], Tensor]) -> Replay:
        raise ChituError("infer.use_cuda_graph=true needs the native kernels; set it to auto")


def _draw(
    logits: NDArray[np.float64],
    key: int,
    temperature: float,
    top_p: float,
    min_p: float,
    top_k: int,
) -> int:
    if not np.isfinite(logits.max()):
        return -1
    if temperature == 0:
        return int(logits.argmax())
    # Every filter keeps the tokens that tie with the last one it needs.
    weights = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-logits)
    if top_k:
        weights[logits < logits[order[:top_k][-1]]] = 0
    if top_p < 1:
        mass = weights[order].cumsum()
        weights[logits < logits[order[np.searchsorted(mass, top_p * mass[-1])]]] = 0
    weights[weights < min_p] = 0
    # An exponential race: token i arrives at E_i / weight_i, and the first one wins.
    return int((weights / -np.log1p(-_noise(key, len(logits)))).argmax())


def _noise(key: int, count: int) -> NDArray[np.float64]:
    """The first outputs of the SplitMix64 generator, as numbers in (0, 1)."""
    z = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (np.asarray((z ^ z >> np.uint64(31)) >> np.uint64(12), np.float64) + 0.5) / 2.0**52
