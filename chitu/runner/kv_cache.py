"""The KV cache's tensors and page tables. The scheduler decides which page holds what."""

import numpy as np
import torch

from chitu.ops.reference import Ops
from chitu.ops.transposed_keys import can_transpose
from chitu.ops.types import PagedCache
from chitu.protocol.cache import CacheLayout, PagedState, PageGroup
from chitu.protocol.step import PageTableUpdate, Step


class KVCache:
    """A page is contiguous across all the layers of its group, so it moves in a single copy."""

    def __init__(
        self,
        ops: Ops,
        states: list[PagedState],
        layout: CacheLayout,
        slots: int,
        dtype: torch.dtype,
    ) -> None:
        self.caches: dict[str, PagedCache] = {}
        self.pages: list[torch.Tensor] = []  # for each group, uint8 [pages, bytes of a page]
        self._device = device = ops.device
        self.page_size = size = layout.page_size
        shape = (len(layout.groups), slots, layout.max_seq_len // size + 1)
        self._tables, self._host_tables = (
            device.zeros(shape, torch.int32),
            np.zeros(shape, np.int32),
        )
        for group, table, host in zip(layout.groups, self._tables, self._host_tables, strict=True):
            members = [state for state in states if state.window == group.window]
            lengths = [state.page_bytes(size, dtype.itemsize) for state in members]
            aligned = [length + -length % 16 for length in lengths]
            pages = device.zeros((group.pages, sum(aligned)), torch.uint8)
            parts = pages.split_with_sizes(aligned, 1)
            for state, part, length in zip(members, parts, lengths, strict=True):
                *outer, width = state.shape
                data = part[:, :length].view(torch.float32 if state.kept else dtype)
                data = data.unflatten(1, (*outer, state.entries(size), width))
                transposed = ops.transposes_keys and can_transpose(state, size, dtype)
                self.caches[state.name] = PagedCache(
                    data, table, host, state.stride, size, transposed
                )
            self.pages.append(pages)

    @classmethod
    def unshared(
        cls, ops: Ops, states: list[PagedState], layout: CacheLayout, dtype: torch.dtype
    ) -> "KVCache":
        """For an `unshared_layout`, with every slot's pages in its table. It needs no scheduler."""
        each = layout.groups[0].max_per_request
        slots = layout.groups[0].pages // each
        cache = cls(ops, states, layout, slots, dtype)
        tables = [
            PageTableUpdate(group, slot, 0, list(range(slot * each, (slot + 1) * each)))
            for group in range(len(layout.groups))
            for slot in range(slots)
        ]
        cache.prepare(Step(pages=tables))
        return cache

    def prepare(self, step: Step) -> None:
        """Applies the step's page table updates and page copies."""
        if step.pages:
            self._update_tables(step.pages)
        # Copies go page by page, so a source that is also a target is cloned first.
        written = {(copy.group, copy.target) for copy in step.copies}
        overlap = written & {(c.group, c.source) for c in step.copies if c.source != c.target}
        cloned = {(group, page): self.pages[group][page].clone() for group, page in overlap}
        for copy in step.copies:
            pages = self.pages[copy.group]
            pages[copy.target] = cloned.get((copy.group, copy.source), pages[copy.source])

    def _update_tables(self, entries: list[PageTableUpdate]) -> None:
        _, slots, width = self._host_tables.shape
        host, changed = self._host_tables.reshape(-1), []
        for entry in entries:
            first = (entry.group * slots + entry.slot) * width + entry.first
            host[first : first + len(entry.pages)] = entry.pages
            changed.append(np.arange(first, first + len(entry.pages)))
        indices, upload = np.concatenate(changed), self._device.upload
        self._tables.view(-1)[upload(indices)] = upload(host[indices])


def unshared_layout(
    states: list[PagedState], slots: int, longest: int, page_size: int
) -> CacheLayout:
    """Gives each slot pages of its own for `longest` tokens."""
    each, windows = longest // page_size + 1, dict.fromkeys(state.window for state in states)
    return CacheLayout(page_size, tuple(PageGroup(w, each * slots, each) for w in windows), longest)
