"""The ops of sparse, compressed and recurrent mixers, on odd shapes and through any ops."""

import torch

from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.types import Batch, Routing, WithHistory
from chitu.protocol.cache import CacheLayout, PagedState, PageGroup
from chitu.runner.kv_cache import KVCache

PAGE, PAGES = 12, 130


def steps(ops, states, plan, dtype=torch.float32, page=PAGE):
    """A batch for each {slot: (start, end)}, on scattered pages that start as NaN."""
    layout = CacheLayout(page, (PageGroup(None, 2 * PAGES, PAGES),), page * PAGES - 1)
    caches = KVCache(ops, states, layout, 2, dtype).caches
    for cache in caches.values():
        cache.data.fill_(torch.nan)
        cache.table.copy_(torch.randperm(2 * PAGES).view(2, -1))
    for spans in plan:
        rows = [(slot, position) for slot, span in spans.items() for position in range(*span)]
        slots, positions = (
            torch.tensor(rows, dtype=torch.int32).T.contiguous().to(ops.device.torch_device)
        )
        attn_metadata = AttentionMetadata(recorded=False)
        attn_metadata.refill([Span(slot, a, b - a) for slot, (a, b) in spans.items()], len(rows))
        yield Batch(positions, positions, slots, caches, attn_metadata=attn_metadata)


def noise(ops, *shape):
    return torch.randn(shape).to(ops.device.torch_device)


# The last rows of some steps are taken back, across the end of a page too.
DRAFTS = [
    {0: (0, 1), 1: (0, 22)},
    {1: (22, 26), 0: (1, 4)},
    {0: (2, 3), 1: (23, 27)},
    {1: (24, 25)},
]


def convolution(ops):
    weights = noise(ops, 4, 3 * 21)
    for batch in steps(ops, [PagedState("x", (3, 21), kept=6)], DRAFTS):
        recent = WithHistory(noise(ops, len(batch.slots), 3, 21), batch.caches["x"])
        yield ops.causal_conv1d(recent, weights, batch, activation="silu")
        yield ops.causal_conv1d(recent, weights, batch, noise(ops, 3 * 21))
        ops.write_kv(recent.x, batch, recent.past, 0)


def compression(ops):
    for ratio, wide in [(3, 70), (2, 140)]:
        offsets = noise(ops, ratio, wide)
        for batch in steps(ops, [PagedState("x", (1, 2 * wide), kept=6)], DRAFTS):
            recent = WithHistory(noise(ops, len(batch.slots), 1, 2 * wide), batch.caches["x"])
            yield ops.compress(recent, offsets, 70, batch)
            ops.write_kv(recent.x, batch, recent.past, 0)


def delta_rule(ops):
    value = 69
    shapes = {"k": (1, 11), "v": (2, value), "gates": (2, 2)}
    states = [PagedState(name, shape, kept=3) for name, shape in shapes.items()]
    rates = (noise(ops, 2) - 2, noise(ops, 2))
    for batch in steps(ops, [*states, PagedState("memory", (2, 12 * value), kept=1)], DRAFTS):
        rows, caches = len(batch.slots), batch.caches
        inputs = [WithHistory(noise(ops, rows, *shapes[name]), caches[name]) for name in shapes]
        yield ops.delta_rule(noise(ops, rows, 1, 11), *inputs, rates, batch, caches["memory"], 3)
        for recent in inputs:
            ops.write_kv(recent.x, batch, recent.past, 0)


def delta_rule_on_prompts(ops):
    """In chunks, where a GPU has them. Keys that are nearly alike make a chunk's system stiff."""
    shapes = {"k": (1, 11), "v": (2, 5), "gates": (2, 2)}
    states = [PagedState(name, shape, kept=3) for name, shape in shapes.items()]
    plan = [{0: (0, 70)}, {1: (0, 33), 0: (68, 100)}, {0: (100, 101), 1: (31, 32)}]
    rates = (noise(ops, 2) - 4, noise(ops, 2))
    for batch in steps(ops, [*states, PagedState("memory", (2, 12 * 5), kept=1)], plan, page=40):
        rows, caches = len(batch.slots), batch.caches
        inputs = [WithHistory(noise(ops, rows, *shapes[name]), caches[name]) for name in shapes]
        inputs[0].x.add_(5)
        yield ops.delta_rule(noise(ops, rows, 1, 11), *inputs, rates, batch, caches["memory"], 3)
        for recent in inputs:
            ops.write_kv(recent.x, batch, recent.past, 0)


def mamba_scan(ops):
    shapes = {"b": (2, 11), "x": (4, 37), "dt": (4, 1)}
    states = [PagedState(name, shape, kept=3) for name, shape in shapes.items()]
    rates = (noise(ops, 4) - 2, noise(ops, 4) - 1, noise(ops, 4))
    plan = [*DRAFTS, {0: (3, 45)}]
    for batch in steps(ops, [*states, PagedState("memory", (4, 12 * 37), kept=1)], plan):
        rows, caches = len(batch.slots), batch.caches
        inputs = [WithHistory(noise(ops, rows, *shapes[name]), caches[name]) for name in shapes]
        c = noise(ops, rows, 2, 11) / 4
        yield ops.mamba_scan(c, *inputs, rates, batch, caches["memory"], 3)
        for recent in inputs:
            ops.write_kv(recent.x, batch, recent.past, 0)


def sparse_attention(ops):
    """Whole numbers make the scores exact, and give ties."""
    for stride, most, far in [(1, 150, 1300), (3, 2, 40)]:
        states = [PagedState(name, (1, 23), stride=stride) for name in ("keys", "entries")]
        plan = [{0: (0, far)}, {1: (0, 3), 0: (far, far + 2)}, {0: (far + 2, far + 3)}]
        for batch in steps(ops, states, plan):
            rows, (keys, entries) = len(batch.slots), batch.caches.values()
            ops.write_kv(noise(ops, rows, 1, 23).round(), batch, keys, 0)
            ops.write_kv(noise(ops, rows, 1, 23), batch, entries, 0)
            if rows == far:
                continue
            q, weights = noise(ops, rows, 5, 23), noise(ops, rows, 5).round()
            yield (chosen := ops.indexer_topk(q.round(), weights, batch, keys, most))
            own = ops.attend_with_lse(q, batch, entries, range(19), 0.2, None, chosen)
            yield own.y.clone()
            other = ops.attend_with_lse(q, batch, entries, range(19), 0.1) if stride > 1 else None
            yield ops.merge_attention(own, other, noise(ops, 5))


def hyper_connections(ops):
    for n in (3, 4):
        streams, count = noise(ops, 9, n, 531), n * (n + 2)
        weights = ops.hyper_connection(
            noise(ops, 9, count), noise(ops, 3), noise(ops, count), n, 1e-3, 5
        )
        yield from (weights, ops.mix(streams, weights[:, 1:], noise(ops, 9, 531)))
        yield ops.mix(
            streams,
            ops.hyper_connection(noise(ops, 9, n), noise(ops, 1), noise(ops, n), n, 1e-3, 5),
        )


def small_ones(ops):
    yield ops.layer_norm(noise(ops, 5, 37) + 2, noise(ops, 37), noise(ops, 37), 1e-6)
    for width, activation in [(37, "silu"), (1, "sigmoid"), (37, None)]:
        ops.apply_gate(x := noise(ops, 5, 3, 37), noise(ops, 5, 3, width), activation)
        yield x
    numbers = torch.tensor([0, 7, 2], dtype=torch.int32, device=ops.device.torch_device)
    ops.rope(x := noise(ops, 3, 2, 22), numbers, noise(ops, 8, 22), True, 3, True)
    yield x
    ops.scale_by_position(x := noise(ops, 3, 2, 22), numbers, 0.3, 2)
    yield x
    table = torch.randint(11, (8, 3)).float().to(ops.device.torch_device)
    routing = Routing(chosen=3, scoring="sqrtsoftplus")
    yield from ops.route(
        9 * noise(ops, 3, 11), None, routing, None, (numbers, table), noise(ops, 11)
    )


CASES = [
    convolution,
    compression,
    delta_rule,
    delta_rule_on_prompts,
    mamba_scan,
    sparse_attention,
    hyper_connections,
    small_ones,
]


def results(case, ops):
    torch.manual_seed(0)
    return [result.cpu() for result in case(ops)]
