"""Attention's inputs, stepped through any ops."""

from dataclasses import replace

import torch

from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.transposed_keys import from_transposed, to_transposed
from chitu.ops.types import Batch, PagedCache


class Sequences:
    """Random queries, keys and values, and a cache of scattered pages that start as NaN."""

    def __init__(
        self, lengths, heads, kv_heads, width, values, page_size, dtype, window, **options
    ):
        torch.manual_seed(0)
        entry = max(width, values.stop)
        self.queries = [torch.randn(n, heads, width).bfloat16().float() for n in lengths]
        self.entries = [torch.randn(n, kv_heads, entry).bfloat16().float() for n in lengths]
        self.how, self.options = (values, width**-0.5, window), options
        per_slot = max(lengths) // page_size + 1
        table = torch.randperm(len(lengths) * per_slot, dtype=torch.int32).view(-1, per_slot)
        shape = (table.numel(), kv_heads, page_size, entry)
        self.cache = PagedCache(torch.full(shape, torch.nan, dtype=dtype), table, table.numpy())

    def step(self, ops, spans, attn_metadata=None, padding=0):
        """`spans` is {slot: (start, end)}."""
        place, attn_metadata = (
            ops.device.torch_device,
            attn_metadata or AttentionMetadata(recorded=False),
        )
        data, table = self.cache.data.to(place), self.cache.table.to(place)
        self.cache = replace(self.cache, data=data, table=table)
        slots = [slot for slot, span in spans.items() for _ in range(*span)] + [-1] * padding
        positions = [p for span in spans.values() for p in range(*span)] + [0] * padding
        attn_metadata.refill([Span(slot, a, b - a) for slot, (a, b) in spans.items()], len(slots))
        slots, positions = torch.tensor([slots, positions], dtype=torch.int32, device=place)
        batch = Batch(slots, positions, slots, {}, attn_metadata=attn_metadata)
        q, entries = (
            torch.cat([rows[slot][slice(*span)] for slot, span in spans.items()])
            for rows in (self.queries, self.entries)
        )
        q, entries = (
            torch.nn.functional.pad(x, (0, 0, 0, 0, 0, padding)).to(place, ops.dtype)
            for x in (q, entries)
        )
        cut = q.shape[2] if self.cache.transposed else 1
        ops.write_kv(entries[..., cut:], batch, self.cache, channel=cut)
        ops.write_kv(entries[..., :cut], batch, self.cache, channel=0)
        y = ops.attend(q, batch, self.cache, *self.how, **self.options)
        return y[: len(q) - padding].float().cpu()

    def transposed(self):
        """Before any step."""
        self.cache = replace(self.cache, transposed=True)
        return self

    def spoil(self, count):
        """Makes every slot's first entries NaN, as if they had left its window."""
        data, table, transposed = self.cache.data, self.cache.table, self.cache.transposed
        pages, positions = from_transposed(data) if transposed else data, torch.arange(count)
        pages[table[:, positions // data.shape[2]], :, positions % data.shape[2]] = torch.nan
        data.copy_(to_transposed(pages) if transposed else pages)

    def whole(self, ops):
        return self.step(ops, {slot: (0, len(rows)) for slot, rows in enumerate(self.queries)})
