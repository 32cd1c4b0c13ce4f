"""The reference ops of sparse, compressed and recurrent mixers, and of hyper-connections."""

import torch
from torch import Tensor
from torch.nn import functional

from chitu.ops.interface import Attended, Batch, PagedCache, Recent


class ReferenceMixing:
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def gate_by(self, x: Tensor, gates: Tensor, silu: bool = False) -> None:
        """In place, by the sigmoid or silu of the gates. A head's channels may share one."""
        x *= functional.silu(gates) if silu else gates.sigmoid()

    def choose(
        self, q: Tensor, weights: Tensor, batch: Batch, cache: PagedCache, most: int
    ) -> Tensor:
        """Each row's best entries by Σ weight × relu(q · key), ascending and then -1, in int32.

        The earlier wins a tie.
        """
        chosen = torch.full((len(q), most), -1, dtype=torch.int32)
        for row, (seat, position) in enumerate(_places(batch)):
            keys = _entries(cache, seat, torch.arange((position + 1) // cache.stride))[:, 0]
            scores = (keys @ q[row].T).relu() @ weights[row]
            best = scores.argsort(descending=True, stable=True)[:most]
            chosen[row, : len(best)] = best.sort().values
        return chosen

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
        """As `attend`, on the complete entries or on those chosen. With none, it gives zeros."""
        y, masses = q.new_empty(*q.shape[:2], len(values)), q.new_empty(q.shape[:2])
        for row, (seat, position) in enumerate(_places(batch)):
            end = (position + 1) // cache.stride
            seen = torch.arange(end, device=q.device)[-(window or end) :]
            entries = _entries(cache, seat, seen if chosen is None else chosen[row, :end])
            entries = entries.repeat_interleave(q.shape[1] // entries.shape[1], 1)
            scores = torch.einsum("hd,khd->hk", q[row], entries[..., : q.shape[2]]) * scale
            weighed = entries[..., values.start : values.stop]
            y[row] = torch.einsum("hk,khd->hd", scores.softmax(1), weighed)
            masses[row] = scores.logsumexp(1)
        return Attended(y, masses)

    def merge(self, own: Attended, other: Attended | None, sinks: Tensor) -> Tensor:
        """One softmax over both, and a sink for each head that has no value. It uses up `own`."""
        parts = [own, other] if other else [own]
        masses = torch.stack([*(part.masses for part in parts), sinks.expand_as(own.masses)])
        return (torch.stack([part.y for part in parts]) * masses.softmax(0)[:-1, ..., None]).sum(0)

    def convolve(self, recent: Recent, weights: Tensor, batch: Batch) -> Tensor:
        """silu of a causal convolution. weights: [taps from the oldest on, channels]."""
        y = torch.empty(recent.x.shape)
        for row in range(len(y)):
            inputs = _latest(recent, batch, row, len(weights)).flatten(1)
            y[row] = (inputs * weights[-len(inputs) :]).sum(0).view_as(y[row])
        return functional.silu(y)

    def compress(self, recent: Recent, offsets: Tensor, width: int, batch: Batch) -> Tensor:
        """A row that ends a group gets its values' mean by a softmax of gates; others get zeros.

        An input is [values | gates], and `offsets` adds to the gates by place in the group. If both
        are twice `width`, the group before counts by its first halves, and this one by its second.
        """
        y, ratio = torch.zeros(len(recent.x), width), len(offsets)
        for row in ((batch.positions + 1) % ratio == 0).nonzero()[:, 0].tolist():
            inputs = _latest(recent, batch, row, offsets.numel() // width).view(
                -1, ratio, 2, offsets.shape[1]
            )
            inputs[:, :, 1] += offsets
            slots = torch.cat([inputs[:-1, ..., :width], inputs[-1:, ..., -width:]]).flatten(0, 1)
            y[row] = (slots[:, 0] * slots[:, 1].softmax(0)).sum(0)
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
        """The gated delta rule. Each head has the gates [a, b], and `rates` are A_log and dt_bias.

        A page's entry has each head's memory [key width, value width], and then a row that says how
        many tokens went into it. A memory can't forget a rejected draft. So it is saved short of
        the step's last `lag` rows, though not of its first, and the next step takes those again.
        """
        y, span = torch.empty(v.x.shape), memories.page_tokens
        group = y.shape[1] // q.shape[1]
        saved = memories.data[:, :, 0].unflatten(2, (-1, y.shape[2]))

        def unit(x: Tensor) -> Tensor:
            return (x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
                group, 0
            )

        for seat in batch.seats.unique():
            rows = (batch.seats == seat).nonzero()[:, 0].tolist()
            start, pages = int(batch.positions[rows[0]]), memories.table[seat]
            end = start + len(rows)
            sure = end - min(lag, len(rows) - 1)
            entry = saved[pages[(start - 1) // span]] if start else torch.zeros(saved.shape[1:])
            memory, first = entry[:, :-1], max(int(entry[0, -1, 0]), start - lag)
            inputs = [_latest(each, batch, rows[-1], end - first) for each in (k, v, gates)]
            for position, (key, value, gate) in enumerate(zip(*inputs, strict=True), first):
                decay = (-rates[0].exp() * functional.softplus(gate[:, 0] + rates[1])).exp()
                memory, key = memory * decay[:, None, None], unit(key)[..., None]
                change = (value - (memory * key).sum(1)) * gate[:, 1:].sigmoid()
                memory = memory + key * change[:, None]
                if position < start:
                    continue
                row = rows[position - start]
                y[row] = (memory * unit(q[row])[..., None]).sum(1) / q.shape[2] ** 0.5
                if position < sure:
                    own = pages[position // span : (end - 1) // span + 1]
                    saved[own, :, :-1], saved[own, :, -1] = memory, position + 1
        return y

    def connect(
        self, logits: Tensor, scales: Tensor, offsets: Tensor, streams: int, eps: float, rounds: int
    ) -> Tensor:
        """Weights for `mix`, in float32: [rows, 1 + streams, streams + 1].

        The first line makes a block's input. The others make the next streams, from these and the
        block's output; they are left out if there are only logits for the first.
        """
        n, parts = streams, logits.tensor_split([streams, 2 * streams], 1)
        shifts = offsets.tensor_split([n, 2 * n])
        into = functional.pad((scales[0] * parts[0] + shifts[0]).sigmoid() + eps, (0, 1))[:, None]
        if logits.shape[1] == n:
            return into
        out = 2 * (scales[1] * parts[1] + shifts[1]).sigmoid()
        shares = (scales[2] * parts[2] + shifts[2]).unflatten(1, (n, n)).softmax(2) + eps
        for axis in [1] + [2, 1] * (rounds - 1):  # Sinkhorn's iteration
            shares = shares / (shares.sum(axis, keepdim=True) + eps)
        return torch.cat([into, torch.cat([shares.mT, out[..., None]], 2)], 1)

    def mix(self, streams: Tensor, weights: Tensor, update: Tensor | None = None) -> Tensor:
        """A weighted sum of a row's streams, and of its update, for each line of weights."""
        inputs = streams if update is None else torch.cat([streams, update[:, None]], 1)
        return weights[..., : inputs.shape[1]] @ inputs


def _places(batch: Batch) -> list[tuple[int, int]]:
    return list(zip(batch.seats.tolist(), batch.positions.tolist(), strict=True))


def _entries(cache: PagedCache, seat: int, numbers: Tensor) -> Tensor:
    size = cache.data.shape[2]
    return cache.data[cache.table[seat, numbers // size], :, numbers % size].float()


def _latest(recent: Recent, batch: Batch, row: int, count: int) -> Tensor:
    """The inputs of up to `count` tokens of a seat, which end with this row."""
    past, seat, end = recent.past, batch.seats[row], int(batch.positions[row]) + 1
    here = recent.x[: row + 1][batch.seats[: row + 1] == seat][-count:]
    earlier = torch.arange(max(end - count, 0), end - len(here))
    pages, slots = past.table[seat, earlier // past.page_tokens], earlier % past.page_tokens
    return torch.cat([past.data[pages, :, slots % past.data.shape[2]], here])
