"""The operations that models are made of, in plain torch: their interface and specification.

Activations are [rows, width], with a row for each token of the step, or [rows, heads, width]. Any
view will do whose last dimension is contiguous. They are float32 on a CPU, and of the model's dtype
on a GPU. A matrix is whatever the same ops' `matrix` returned.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from chitu.ops.device import Device
from chitu.ops.encoding import Encoded, Encoding, Split
from chitu.ops.types import (
    Activation,
    AttentionState,
    Batch,
    Matrix,
    PagedCache,
    QKOptions,
    Replay,
    Routing,
    WithHistory,
)

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "swiglu_oai": lambda x: x * (1.702 * x).sigmoid(),
}
SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


class Ops:
    """A back end subclasses this, and overrides every method: none may fall back to torch.

    The exceptions are those in COMPOSITE, which only call other ops. A back end may fuse them.
    """

    COMPOSITE = ("prepare_qkv", "prepare_latents", "attend_to_latents")

    device = Device()
    dtype = torch.float32  # of activations
    isa, attention = "none", "ref"  # names, for reports
    build = ""  # of the CPU kernels. Those of one instruction set may round differently
    transposes_keys = False  # it takes caches that are `transposed`, and prefers them
    host: "Ops | None" = None  # of a GPU rank: its `experts` also takes matrices that these made
    can_record = False
    pads = False  # a replay has all the rows that it was recorded with

    def matrix(
        self, shape: tuple[int, int], encoding: Encoding, coarsest: torch.dtype, bias: Tensor | None
    ) -> Matrix:
        """An empty matrix. Products may round inputs and unpacked weights down to `coarsest`."""
        return PlainMatrix(shape, encoding, bias)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape)

    def embed(self, tokens: Tensor, table: Any, scale: float = 1.0, first: int = 0) -> Tensor:
        """The table starts at the token `first`, and those that it lacks get zeros."""
        entries = (tokens - first).clamp(0, table.outputs - 1)
        rows: Tensor = table.rows(entries)
        return rows * scale * (entries == tokens - first)[:, None]

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[Any],
        activation: Activation | None = None,
        limit: float = inf,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """The products side by side. With an activation: act(the first), times any second.

        The first is then clamped to at most `limit`, and the second to ±`limit`.
        A back end may give zeros for a row that is not wanted.
        """
        products = [matrix(x) for matrix in matrices]
        return activate(products, activation, limit) if activation else torch.cat(products, dim=1)

    def activate(self, x: Tensor, activation: Activation, limit: float, gated: bool) -> Tensor:
        """What `linear` makes of its products, which are x's halves if it is `gated`."""
        return activate(x.chunk(1 + gated, 1), activation, limit)

    def linear_by_head(self, x: Tensor, matrices: Sequence[Any]) -> Tensor:
        """Multiplies each head by its own matrix."""
        return torch.stack([matrix(x[:, head]) for head, matrix in enumerate(matrices)], dim=1)

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        wanted: Tensor | None,
        fixed: tuple[Tensor, Tensor] | None = None,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights. The bias affects the choice, not the weights.

        A row that is not wanted gets the id -1, which is no expert, and any weights. `fixed` has
        the rows' tokens and a table [vocabulary, chosen], which chooses in place of the logits.
        `scales` has a last factor for each expert's weight.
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
        if scales is not None:
            weights *= scales[ids]
        pad, last = functional.pad, (0, int(routing.shared))
        ids, weights = pad(ids, last, value=count), pad(weights * routing.scale, last, value=1.0)
        if wanted is not None:
            ids[wanted == 0] = -1
        return ids.int(), weights

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        matrices: Sequence[Any],
        held: range,
        limit: float = inf,
        activation: Activation | None = "silu",
        gated: bool = True,
    ) -> Tensor:
        """The weighted sum of each row's experts, as far as they are `held` here.

        `matrices` has each one's gate (if `gated`), up and down. It may end with those of a shared
        expert, which has a row's last place and runs wherever its first expert does.
        """
        y, each = torch.zeros(len(x), matrices[-1].outputs), 2 + gated
        ids = torch.where((ids >= held.start) & (ids < held.stop), ids - held.start, -1)
        if len(matrices) > each * len(held):
            ids[:, -1] = torch.where(ids[:, 0] >= 0, len(held), -1)
        for expert in ids[ids >= 0].unique():
            *inputs, down = matrices[each * expert : each * (expert + 1)]
            rows, places = torch.where(ids == expert)
            inner = self.linear(x[rows], inputs, activation, limit)
            y.index_add_(0, rows, weights[rows, places, None] * down(inner))
        return y

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm, of each row or of each head."""
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def add_norm(
        self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        """Adds scale × x to the residual in place, and gives its norm."""
        residual += scale * x
        return self.norm(residual, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def apply_gate(self, x: Tensor, gates: Tensor, activation: Activation | None = None) -> None:
        """x *= act(gates). A head's channels may share one gate."""
        x *= ACTIVATIONS[activation](gates) if activation else gates

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, period: int) -> None:
        """Multiplies each row's heads by 1 + beta × log(1 + the whole periods before it)."""
        x *= 1 + beta * (positions // period).log1p()[:, None, None]

    def add(self, x: Tensor, into: Tensor, scale: float = 1.0) -> None:
        into += scale * x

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
        """Rotates pairs of each head's channels in place. table: [positions, cos and sin].

        A row takes the angles of `back` positions earlier, and `undo` rotates the other way.
        """
        cos, sin = table[(positions - back).clamp(min=0), None].float().chunk(2, dim=-1)
        sin = -sin if undo else sin
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def write_kv(
        self, x: Tensor, batch: Batch, cache: PagedCache, channel: int, scale: float = 1.0
    ) -> None:
        """Writes scale × each head into its entry, from `channel` on.

        Only the last token of a stride has an entry, and a page that keeps few keeps the latest.
        """
        x = x * scale
        if cache.data.dtype == torch.float8_e4m3fn:
            x = x.clamp(-448, 448)
        span, channels = cache.page_tokens, slice(channel, channel + x.shape[2])
        pages = cache.table[batch.slots, batch.positions // span]
        laps, places = np.divmod(
            (batch.positions % span // cache.stride).numpy(), cache.data.shape[2]
        )
        for lap in np.unique(laps):
            rows = torch.from_numpy(laps == lap) & ((batch.positions + 1) % cache.stride == 0)
            at = torch.from_numpy(places)[rows]
            cache.data[pages[rows], :, at, channels] = x[rows].to(cache.data.dtype)

    def prepare_qkv(
        self, q: Tensor, k: Tensor, v: Tensor, how: QKOptions, batch: Batch, cache: PagedCache
    ) -> Tensor:
        """Gives the queries, and caches [key | value]. It may overwrite q and k."""
        if how.norms:
            q, k = self.norm(q, how.norms[0], how.eps), self.norm(k, how.norms[1], how.eps)
        if how.table is not None:
            positions = batch.positions if how.positions is None else how.positions
            for x in (q, k):
                self.rope(x[..., : how.table.shape[1]], positions, how.table, how.interleaved)
        self.write_kv(k, batch, cache, 0, 1 / how.kv_scales[0])
        self.write_kv(v, batch, cache, k.shape[2], 1 / how.kv_scales[1])
        return q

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
        """Rotates the queries in place, and caches scale × [the latent's norm | the rotated key].

        `norm` is a weight and eps, and `rotary` a table and whether its pairs are interleaved.
        It may overwrite the key.
        """
        self.rope(q, batch.positions, *rotary)
        self.rope(key[:, None], batch.positions, *rotary)
        self.write_kv(self.norm(latent, *norm)[:, None], batch, cache, 0, scale)
        self.write_kv(key[:, None], batch, cache, latent.shape[1], scale)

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
        """Each row attends to its slot's entries up to its own position.

        A key is the start of an entry, as wide as a query. A value is the channels `values`.
        With a soft cap, a score becomes cap × tanh(score / cap). If not `causal`, a row sees up to
        its slot's last position in this batch, and a window reaches both ways.
        `bias` is float32 [heads, 2 × the longest distance + 1]. It adds to the scaled scores, by
        the key's position less the query's.
        """
        _, heads, page_size, _ = cache.data.shape
        y = q.new_empty(*q.shape[:2], len(values))
        for slot in batch.slots.unique():
            own = (batch.slots == slot).nonzero()[:, 0]
            for rows in own.split(64):
                at = batch.positions[rows]
                end = int(batch.positions[(rows if causal else own)[-1]]) + 1
                reach = window or end
                seen = torch.arange(max(0, int(at[0]) + 1 - reach), end, device=q.device)
                pages = cache.table[slot, seen // page_size]
                entries = cache.data[pages, :, seen % page_size].float()
                k, v = entries[..., : q.shape[2]], entries[..., values.start : values.stop]
                scores = torch.einsum("qhgd,khd->hgqk", q[rows].unflatten(1, (heads, -1)), k)
                age = at[:, None] - seen
                hidden = (age.abs() >= reach) | (age < 0) & causal
                scores = scores * scale
                if bias is not None:
                    scores += bias[:, bias.shape[1] // 2 - age].view_as(scores)
                scores = _soft_cap(scores, soft_cap).masked_fill(hidden, -torch.inf)
                y[rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)
        return y

    def attend_to_latents(
        self,
        q: Tensor,
        keys: Sequence[Any],
        values: Sequence[Any],
        batch: Batch,
        cache: PagedCache,
        scale: float,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """MLA on entries of [latent | rotary key]. Head h has the matrices K_hᵀ and V_h."""
        rank, nope = keys[0].outputs, keys[0].inputs
        absorbed = self.concat(self.linear_by_head(q[..., :nope], keys), q[..., nope:])
        args = (absorbed, batch, cache, range(rank), scale, None)
        y = self.attend(*args) if chosen is None else self.attend_with_lse(*args, chosen).y
        return self.linear_by_head(y, values)

    def indexer_topk(
        self, q: Tensor, weights: Tensor, batch: Batch, cache: PagedCache, top_k: int
    ) -> Tensor:
        """Each row's best entries by Σ weight × relu(q · key), ascending and then -1, in int32.

        The earlier wins a tie.
        """
        chosen = torch.full((len(q), top_k), -1, dtype=torch.int32)
        for row, (slot, position) in enumerate(_slots_and_positions(batch)):
            keys = _entries(cache, slot, torch.arange((position + 1) // cache.stride))[:, 0]
            scores = (keys @ q[row].T).relu() @ weights[row]
            best = scores.argsort(descending=True, stable=True)[:top_k]
            chosen[row, : len(best)] = best.sort().values
        return chosen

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
        """As `attend`, on the complete entries or on those chosen. With none, it gives zeros."""
        y, lse = q.new_empty(*q.shape[:2], len(values)), q.new_empty(q.shape[:2])
        for row, (slot, position) in enumerate(_slots_and_positions(batch)):
            last = position if causal else int(batch.positions[batch.slots == slot][-1])
            own, end = (position + 1) // cache.stride, (last + 1) // cache.stride
            seen = torch.arange(end, device=q.device)
            if window:
                seen = seen[max(0, own - window) : own - 1 + window]
            entries = _entries(cache, slot, seen if chosen is None else chosen[row, :end])
            grouped = q[row].unflatten(0, (entries.shape[1], -1))
            scores = torch.einsum("hgd,khd->hgk", grouped, entries[..., : q.shape[2]])
            scores = _soft_cap(scores * scale, soft_cap)
            weighed = entries[..., values.start : values.stop]
            y[row] = torch.einsum("hgk,khd->hgd", scores.softmax(2), weighed).flatten(0, 1)
            lse[row] = scores.logsumexp(2).flatten()
        return AttentionState(y, lse)

    def merge_attention(
        self, own: AttentionState, other: AttentionState | None, sinks: Tensor
    ) -> Tensor:
        """One softmax over both, and a valueless sink for each head. It may overwrite `own`."""
        parts = [own, other] if other else [own]
        lse = torch.stack([*(part.lse for part in parts), sinks.expand_as(own.lse)])
        return (torch.stack([part.y for part in parts]) * lse.softmax(0)[:-1, ..., None]).sum(0)

    def causal_conv1d(
        self,
        recent: WithHistory,
        weights: Tensor,
        batch: Batch,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> Tensor:
        """Of each channel by itself. weights: [taps from the oldest on, channels]."""
        y = torch.empty(recent.x.shape)
        for row in range(len(y)):
            inputs = _latest(recent, batch, row, len(weights)).flatten(1)
            y[row] = (inputs * weights[-len(inputs) :]).sum(0).view_as(y[row])
        y = y if bias is None else y + bias.view(y.shape[1:])
        return ACTIVATIONS[activation](y) if activation else y

    def compress(self, recent: WithHistory, offsets: Tensor, width: int, batch: Batch) -> Tensor:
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
            places = torch.cat([inputs[:-1, ..., :width], inputs[-1:, ..., -width:]]).flatten(0, 1)
            y[row] = (places[:, 0] * places[:, 1].softmax(0)).sum(0)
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
        """The gated delta rule. Each head has the gates [a, b], and `rates` are A_log and dt_bias.

        A page's entry has each head's state [key width, value width], and then a row that counts
        the tokens in it. A state can't forget a rejected draft. So it is saved without the step's
        last `lag` rows (but always with its first), and the next step applies those rows again.
        """

        def unit(x: Tensor) -> Tensor:
            return x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt()

        def advance(
            state: Tensor, query: Tensor, key: Tensor, value: Tensor, gate: Tensor
        ) -> tuple[Tensor, Tensor]:
            decay = (-rates[0].exp() * functional.softplus(gate[:, 0] + rates[1])).exp()
            state, key = state * decay[:, None, None], unit(key)[..., None]
            change = (value - (state * key).sum(1)) * gate[:, 1:].sigmoid()
            state = state + key * change[:, None]
            return state, (state * unit(query)[..., None]).sum(1) / q.shape[2] ** 0.5

        return _scan(advance, q, (k, v, gates), batch, memories, lag)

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
        """Mamba-2's selective scan. `rates` are A_log, dt_bias and D.

        Its state is kept as the delta rule's is, with C as the queries and B as the keys.
        """

        def advance(
            state: Tensor, query: Tensor, key: Tensor, value: Tensor, gate: Tensor
        ) -> tuple[Tensor, Tensor]:
            time = functional.softplus(gate[:, 0] + rates[1])[:, None, None]
            decay = (-rates[0].exp()[:, None, None] * time).exp()
            state = state * decay + key[..., None] * (time * value[:, None])
            return state, (state * query[..., None]).sum(1) + rates[2][:, None] * value

        return _scan(advance, c, (b, x, dt), batch, memories, lag)

    def hyper_connection(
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
        """Records `forward` for replays: a CUDA graph on a GPU, and a tape of calls on a CPU."""
        raise NotImplementedError("can_record is false")


class PlainMatrix:
    """Weights that stay as they were encoded, and are decoded at each use."""

    def __init__(self, shape: tuple[int, int], encoding: Encoding, bias: Tensor | None) -> None:
        self.outputs, self.inputs = shape
        self.encoding, self.bias = encoding, bias
        self.parts = encoding.empty(*shape)

    def write_rows(self, first: int, rows: Encoded) -> None:
        for whole, part in zip(self.parts, rows, strict=True):
            if whole is not None and part is not None:
                whole[first : first + len(part)] = part

    def write_blocks(self, first: int, blocks: Tensor, split: Split) -> None:
        self.write_rows(first, split(blocks))

    def rows(self, index: Tensor | slice) -> Tensor:
        return self.encoding.decode(self.parts.select(index), self.inputs)

    def __call__(self, x: Tensor) -> Tensor:
        # In slices, so that no whole matrix is ever held in float32.
        y = torch.cat([x @ self.rows(slice(i, i + 512)).T for i in range(0, self.outputs, 512)], 1)
        return y if self.bias is None else y + self.bias


def activate(products: Sequence[Tensor], activation: Activation, limit: float) -> Tensor:
    y = ACTIVATIONS[activation](products[0].clamp(max=limit))
    if not products[1:]:
        return y
    up = products[1].clamp(-limit, limit)
    return y * (up + 1 if activation == "swiglu_oai" else up)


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
    # The Gumbel-max trick, with exponential noise E: argmax(weight / E) is a sample.
    return int((weights / -np.log1p(-_noise(key, len(logits)))).argmax())


def _noise(key: int, count: int) -> NDArray[np.float64]:
    """The first outputs of the SplitMix64 generator, as numbers in (0, 1)."""
    z = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (np.asarray((z ^ z >> np.uint64(31)) >> np.uint64(12), np.float64) + 0.5) / 2.0**52


def _scan(
    advance: Callable[..., tuple[Tensor, Tensor]],
    q: Tensor,
    inputs: Sequence[WithHistory],
    batch: Batch,
    memories: PagedCache,
    lag: int,
) -> Tensor:
    """`inputs` are keys, values and gates. `advance` gives a token's new state and its output."""
    y, span = torch.empty(inputs[1].x.shape), memories.page_tokens
    saved = memories.data[:, :, 0].unflatten(2, (-1, y.shape[2]))
    key_heads = torch.arange(y.shape[1]) // (y.shape[1] // q.shape[1])
    for slot in batch.slots.unique():
        rows = (batch.slots == slot).nonzero()[:, 0].tolist()
        start, pages = int(batch.positions[rows[0]]), memories.table[slot]
        end = start + len(rows)
        committed = end - min(lag, len(rows) - 1)
        entry = saved[pages[(start - 1) // span]] if start else torch.zeros(saved.shape[1:])
        state, first = entry[:, :-1], max(int(entry[0, -1, 0]), start - lag)
        tokens = zip(*(_latest(each, batch, rows[-1], end - first) for each in inputs), strict=True)
        for position, (key, value, gate) in enumerate(tokens, first):
            row = rows[max(position - start, 0)]
            state, y[row] = advance(state, q[row, key_heads], key[key_heads], value, gate)
            if start <= position < committed:
                own = pages[position // span : (end - 1) // span + 1]
                saved[own, :, :-1], saved[own, :, -1] = state, position + 1
    return y


def _soft_cap(scores: Tensor, cap: float) -> Tensor:
    return cap * (scores / cap).tanh() if cap else scores


def _slots_and_positions(batch: Batch) -> list[tuple[int, int]]:
    return list(zip(batch.slots.tolist(), batch.positions.tolist(), strict=True))


def _entries(cache: PagedCache, slot: int, numbers: Tensor) -> Tensor:
    size = cache.data.shape[2]
    return cache.data[cache.table[slot, numbers // size], :, numbers % size].float()


def _latest(recent: WithHistory, batch: Batch, row: int, count: int) -> Tensor:
    """The inputs of up to `count` tokens of a slot, which end with this row."""
    past, slot, end = recent.past, batch.slots[row], int(batch.positions[row]) + 1
    here = recent.x[: row + 1][batch.slots[: row + 1] == slot][-count:]
    earlier = torch.arange(max(end - count, 0), end - len(here))
    pages, places = past.table[slot, earlier // past.page_tokens], earlier % past.page_tokens
    return torch.cat([past.data[pages, :, places % past.data.shape[2]], here])
