"""Every op in plain torch: the specification, and the fallback where nothing was compiled."""

from collections.abc import Callable, Sequence
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.device import Device
from chitu.ops.encoding import BITS, Encoded, Encoding
from chitu.ops.interface import Batch, PagedCache, Replay, Routing
from chitu.ops.reference_mixing import ReferenceMixing

SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


class PlainMatrix:
    def __init__(self, shape: tuple[int, int], encoding: Encoding, bias: Tensor | None) -> None:
        self.outputs, self.inputs = shape
        self.encoding, self.bias = encoding, bias
        width = -(-self.inputs // 2) if BITS[encoding.code] == 4 else self.inputs
        by_group = (self.outputs, encoding.groups(self.inputs))
        self.parts = Encoded(
            torch.empty(self.outputs, width, dtype=encoding.code_dtype),
            torch.empty(by_group, dtype=encoding.scale_dtype) if encoding.low_bit else None,
            torch.empty(by_group, dtype=torch.uint8) if encoding.has_zeros else None,
        )

    def write_rows(self, first: int, rows: Encoded) -> None:
        for whole, part in zip(self.parts, rows, strict=True):
            if whole is not None and part is not None:
                whole[first : first + len(part)] = part

    def rows(self, index: Tensor | slice) -> Tensor:
        return self.encoding.decode(self.parts.select(index), self.inputs)

    def __call__(self, x: Tensor) -> Tensor:
        # In slices, so that no whole matrix is ever held in float32.
        y = torch.cat([x @ self.rows(slice(i, i + 512)).T for i in range(0, self.outputs, 512)], 1)
        return y if self.bias is None else y + self.bias


class ReferenceOps(ReferenceMixing):
    device, dtype = Device(), torch.float32
    isa, attention = "none", "ref"
    can_record = pads = False

    def matrix(
        self, shape: tuple[int, int], encoding: Encoding, coarsest: torch.dtype, bias: Tensor | None
    ) -> PlainMatrix:
        return PlainMatrix(shape, encoding, bias)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape)

    def embed(
        self, tokens: Tensor, table: PlainMatrix, scale: float = 1.0, first: int = 0
    ) -> Tensor:
        """The table starts at the token `first`, and those that it lacks get zeros."""
        entries = (tokens - first).clamp(0, table.outputs - 1)
        return table.rows(entries) * scale * (entries == tokens - first)[:, None]

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[PlainMatrix],
        gated: bool = False,
        limit: float = inf,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """The products side by side; or, if gated, silu(the first) × the second.

        The first is then at most `limit`, and the second within as much of zero.
        Other ops may give zeros for a row that is not wanted.
        """
        products = [matrix(x) for matrix in matrices]
        if gated:
            gate, value = products
            return torch.nn.functional.silu(gate.clamp(max=limit)) * value.clamp(-limit, limit)
        return torch.cat(products, dim=1)

    def linear_by_head(self, x: Tensor, matrices: Sequence[PlainMatrix]) -> Tensor:
        return torch.stack([matrix(x[:, head]) for head, matrix in enumerate(matrices)], dim=1)

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        wanted: Tensor | None,
        fixed: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights. The bias sways the choice, not the weights.

        A row that is not wanted gets the id -1, which is no expert, and any weights. `fixed` has
        the rows' tokens and a table [vocabulary, chosen], which chooses in place of the logits.
        """
        rows, count = logits.shape
        scores = SCORINGS[routing.scoring](logits)
        ranks = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
        if routing.kept_groups < routing.groups:
            totals = ranks.topk(2).values.sum(2)
            dropped = totals.topk(routing.groups - routing.kept_groups, largest=False).indices
            ranks = ranks.index_put(
                (torch.arange(rows)[:, None], dropped), torch.tensor(-torch.inf)
            )
        ids = ranks.flatten(1).topk(routing.chosen).indices
        if fixed:
            tokens, table = fixed
            ids = table[tokens].long()
        if routing.balanced:
            ids = torch.arange(ids.numel()).view_as(ids) % count
        weights = scores.gather(1, ids)
        if routing.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        pad = torch.nn.functional.pad
        last = (0, int(routing.shared))
        ids, weights = pad(ids, last, value=count), pad(weights * routing.scale, last, value=1.0)
        if wanted is not None:
            ids[wanted == 0] = -1
        return ids.int(), weights

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        matrices: Sequence[PlainMatrix],
        held: range,
        limit: float = inf,
    ) -> Tensor:
        """The weighted sum of each row's experts, as far as they are `held` here.

        `matrices` has each one's gate, up and down. It may end with those of a shared expert, which
        has a row's last slot and runs wherever its first expert does.
        """
        y = torch.zeros(x.shape)
        ids = torch.where((ids >= held.start) & (ids < held.stop), ids - held.start, -1)
        if len(matrices) > 3 * len(held):
            ids[:, -1] = torch.where(ids[:, 0] >= 0, len(held), -1)
        for expert in ids[ids >= 0].unique():
            gate, up, down = matrices[3 * expert : 3 * expert + 3]
            rows, slots = torch.where(ids == expert)
            inner = self.linear(x[rows], [gate, up], True, limit)
            y.index_add_(0, rows, weights[rows, slots, None] * down(inner))
        return y

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def add_norm(
        self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        """Adds scale × x to the residual in place, and gives its norm."""
        residual += scale * x
        return self.norm(residual, weight, eps)

    def add(self, x: Tensor, into: Tensor, scale: float = 1.0) -> None:
        into += scale * x

    def concat(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([a, b], dim=-1)

    def rotate(
        self,
        x: Tensor,
        positions: Tensor,
        table: Tensor,
        interleaved: bool,
        back: int = 0,
        undo: bool = False,
    ) -> None:
        """Turns pairs of each head's channels in place. table: [positions, cos and sin].

        A row takes the angles of `back` positions earlier, and to `undo` turns the other way.
        """
        cos, sin = table[(positions - back).clamp(min=0), None].float().chunk(2, dim=-1)
        sin = -sin if undo else sin
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def store(self, x: Tensor, batch: Batch, cache: PagedCache, channel: int) -> None:
        """Writes each head into its entry, from `channel` on.

        Only the last token of a stride has an entry, and a page that keeps few keeps the latest.
        """
        if cache.data.dtype == torch.float8_e4m3fn:
            x = x.clamp(-448, 448)
        span, channels = cache.page_tokens, slice(channel, channel + x.shape[2])
        pages = cache.table[batch.seats, batch.positions // span]
        laps, slots = np.divmod(
            (batch.positions % span // cache.stride).numpy(), cache.data.shape[2]
        )
        for lap in np.unique(laps):
            rows = torch.from_numpy(laps == lap) & ((batch.positions + 1) % cache.stride == 0)
            at = torch.from_numpy(slots)[rows]
            cache.data[pages[rows], :, at, channels] = x[rows].to(cache.data.dtype)

    def attend(
        self,
        q: Tensor,
        batch: Batch,
        cache: PagedCache,
        values: range,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Each row attends to its seat's entries up to its own position.

        A key is the start of an entry, as wide as a query. A value is the channels `values`.
        """
        _, heads, page_size, _ = cache.data.shape
        y = q.new_empty(*q.shape[:2], len(values))
        for seat in batch.seats.unique():
            for rows in (batch.seats == seat).nonzero()[:, 0].split(64):
                at = batch.positions[rows]
                end = int(at[-1]) + 1
                reach = window or end
                seen = torch.arange(max(0, int(at[0]) + 1 - reach), end, device=q.device)
                pages = cache.table[seat, seen // page_size]
                entries = cache.data[pages, :, seen % page_size].float()
                k, v = entries[..., : q.shape[2]], entries[..., values.start : values.stop]
                scores = torch.einsum("qhgd,khd->hgqk", q[rows].unflatten(1, (heads, -1)), k)
                age = at[:, None] - seen
                scores = (scores * scale).masked_fill((age < 0) | (age >= reach), -torch.inf)
                y[rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)
        return y

    def sample(self, logits: Tensor, draws: NDArray[np.void], keys: Tensor | None = None) -> Tensor:
        """A token for each row in int32, or -1 where the top logit is not finite.

        `keys`, as int64, replace those of the draws where only the device knows them.
        """
        rows = zip(logits.double().numpy(), with_keys(draws, keys).tolist(), strict=True)
        return torch.tensor([_draw(row, *draw) for row, draw in rows], dtype=torch.int32)

    def on_host(self, work: Callable[..., None], *tensors: Tensor) -> None:
        """Calls `work`, which may use torch, other ops and other ranks, and writes in place.

        A replay calls it again, with the same tensors cut to that replay's rows.
        """
        work(*tensors)

    def record(self, forward: Callable[[], Tensor]) -> Replay:
        raise NotImplementedError("can_record is false")


def with_keys(draws: NDArray[np.void], keys: Tensor | None) -> NDArray[np.void]:
    if keys is not None:
        draws = draws.copy()
        draws["key"] = keys.numpy().view(np.uint64)
    return draws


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
