"""MLA for prompts: keys and values are expanded from the cached latents, for one step's use.

A pair of a query and a key then costs 320 products for DeepSeek's sizes, where the absorbed form
has 1,088. Expanding a token costs 131,072, so it pays from about 170 queries on.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chitu.ops.batch import AttentionPart, Span
from chitu.ops.gpu.attention import AttentionArgs
from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.attention import attend
from chitu.ops.triton.common import as_bytes_if_fp8
from chitu.ops.types import PagedCache

MAX_EXPANDED = 1 << 19  # heads of tokens that exist at once: 320 MiB for DeepSeek
MAX_TOKENS = 1 << 16  # of the contexts that are expanded together, unless one alone has more


class _Prompts(NamedTuple):
    """Some spans, with their contexts laid end to end as a cache of their own."""

    rows: slice  # of the step
    part: AttentionPart
    pages: Tensor  # of the real cache
    table: Tensor
    slots: Tensor  # each row's line of the table


class Expansion:
    """A plan for the prefill rows. It has no groups where the absorbed form is cheaper."""

    def __init__(self, gpu: Gpu, cache: PagedCache, key: int, rank: int, value: int) -> None:
        """`key` and `value` are a head's widths once expanded, and `rank` is a latent's."""
        self._gpu, self._cache, self._rank = gpu, cache, rank
        rotary = cache.data.shape[3] - rank
        self._saved_per_pair = 2 * rank + rotary - key - value
        self._cost_per_token = rank * (key - rotary + value)
        self.groups: list[_Prompts] = []

    def refill(self, part: AttentionPart) -> None:
        pairs = sum(span.rows * (span.start + span.rows / 2) for span in part.spans)
        earlier = sum(span.start for span in part.spans)  # new tokens cost as much to absorb
        pays = pairs * self._saved_per_pair > earlier * self._cost_per_token
        self.groups, row = [], part.rows.start
        for spans in _grouped(part.spans) if pays else ():
            self.groups.append(self._lay_out(spans, row))
            row = self.groups[-1].rows.stop

    def attend(
        self,
        q: Tensor,
        up: tuple[Tensor, Tensor],
        positions: Tensor,
        cache: PagedCache,
        scale: float,
        y: Tensor,
    ) -> None:
        """`up` takes a latent to each head's key and value: [heads, rank, width] for both."""
        key, data, size = q.shape[2], cache.data, cache.page_tokens
        values = range(key, key + y.shape[2])
        for rows, part, pages, table, slots in self.groups:
            entries = as_bytes_if_fp8(data)[pages].view(data.dtype).to(q.dtype).flatten(0, 2)
            latents, rotary = entries.tensor_split([self._rank], 1)
            step = max(MAX_EXPANDED // len(entries), 1)
            for heads in (slice(first, first + step) for first in range(0, q.shape[1], step)):
                to_keys, to_values = (each[heads] for each in up)
                expanded = q.new_empty(len(to_keys), len(entries), values.stop)
                own = expanded.tensor_split([to_keys.shape[2], key], 2)
                repeated = latents.expand(len(to_keys), -1, -1)
                torch.bmm(repeated, to_keys, out=own[0])
                own[1].copy_(rotary)
                torch.bmm(repeated, to_values, out=own[2])
                paged = expanded.unflatten(1, (-1, size)).transpose(0, 1)
                how = (PagedCache(paged, table, cache.host_table), values, scale, None, 0.0, True)
                args = AttentionArgs(q[rows, heads], slots, positions[rows], part, *how)
                attend(self._gpu, "prefill", args, y[rows, heads])
                del expanded, own, paged, how, args  # before the next heads' are made

    def _lay_out(self, spans: Sequence[Span], row: int) -> _Prompts:
        size, upload = self._cache.page_tokens, self._gpu.upload
        counts = np.array([-(-(span.start + span.rows) // size) for span in spans])
        lists = [self._cache.host_table[s.slot, :n] for s, n in zip(spans, counts, strict=True)]
        table = (counts.cumsum() - counts)[:, None] + np.arange(counts.max())
        slots = np.repeat(np.arange(len(spans)), [span.rows for span in spans])
        return _Prompts(
            slice(row, row + len(slots)),
            AttentionPart(False, range(len(slots)), spans),
            *(upload(each.astype(np.int32)) for each in (np.concatenate(lists), table, slots)),
        )


def _grouped(spans: Sequence[Span]) -> Iterator[Sequence[Span]]:
    first = tokens = 0
    for index, span in enumerate(spans):
        if tokens and tokens + span.start + span.rows > MAX_TOKENS:
            yield spans[first:index]
            first, tokens = index, 0
        tokens += span.start + span.rows
    yield spans[first:]
