"""The cache's tensors and page tables. Which page holds what is the scheduler's business."""

import torch

from chitu.ops.interface import PagedCache
from chitu.ops.memory import untouched_zeros
from chitu.protocol.state import CacheLayout, PagedState
from chitu.protocol.step import Step


class Storage:
    """A page is one run of memory for all its group's layers, so it moves in a single copy."""

    def __init__(
        self, states: list[PagedState], layout: CacheLayout, seats: int, dtype: torch.dtype
    ) -> None:
        self.caches: dict[str, PagedCache] = {}
        self._tables = []
        self._pages = []
        size = layout.page_size
        for group in layout.groups:
            members = [state for state in states if state.window == group.window]
            lengths = [state.elements * size for state in members]
            pages = untouched_zeros((group.pages, sum(lengths)), dtype)
            table = untouched_zeros((seats, layout.max_seq_len // size + 1), torch.int32)
            for state, part in zip(members, pages.split_with_sizes(lengths, 1), strict=True):
                *outer, width = state.shape
                self.caches[state.name] = PagedCache(
                    part.unflatten(1, (*outer, size, width)), table
                )
            self._tables.append(table.numpy())
            self._pages.append(pages.view(torch.uint8))

    def prepare(self, step: Step) -> None:
        for entry in step.pages:
            row = self._tables[entry.group][entry.seat]
            row[entry.first : entry.first + len(entry.pages)] = entry.pages
        # Page by page, setting aside only those that are overwritten before they are read.
        written = {(copy.group, copy.target) for copy in step.copies}
        overlap = written & {(c.group, c.source) for c in step.copies if c.source != c.target}
        aside = {(group, page): self._pages[group][page].clone() for group, page in overlap}
        for copy in step.copies:
            pages = self._pages[copy.group]
            pages[copy.target] = aside.get((copy.group, copy.source), pages[copy.source])
