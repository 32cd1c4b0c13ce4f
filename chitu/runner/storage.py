"""The cache's tensors and page tables. Which page holds what is the scheduler's business."""

import torch

from chitu.ops.interface import PagedCache
from chitu.ops.memory import untouched_zeros
from chitu.protocol.state import CacheLayout, PagedState
from chitu.protocol.step import Step


class Storage:
    def __init__(
        self, states: list[PagedState], layout: CacheLayout, seats: int, dtype: torch.dtype
    ) -> None:
        self.caches: dict[str, PagedCache] = {}
        self._tables = []
        self._tensors = []
        for group in layout.groups:
            table = untouched_zeros(
                (seats, layout.max_seq_len // layout.page_size + 1), torch.int32
            )
            tensors = []
            for state in states:
                if state.window == group.window:
                    *outer, width = state.shape
                    data = untouched_zeros((group.pages, *outer, layout.page_size, width), dtype)
                    self.caches[state.name] = PagedCache(data, table)
                    tensors.append(data)
            self._tables.append(table.numpy())
            self._tensors.append(tensors)

    def prepare(self, step: Step) -> None:
        for entry in step.pages:
            row = self._tables[entry.group][entry.seat]
            row[entry.first : entry.first + len(entry.pages)] = entry.pages
        for group in {copy.group for copy in step.copies}:
            moves = [(copy.source, copy.target) for copy in step.copies if copy.group == group]
            sources, targets = torch.tensor(moves).T
            for data in self._tensors[group]:
                data[targets] = data[sources]
