"""What an attention kernel is given, whoever wrote it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from chitu.ops.batch import Part
from chitu.ops.interface import Heads, PagedCache


@dataclass(frozen=True)
class AttentionArgs:
    """One layer's queries for one part of a step. The tensors have only that part's rows."""

    q: Tensor
    slots: Tensor
    positions: Tensor
    part: Part
    cache: PagedCache
    values: range
    scale: float
    window: int | None
    chosen: Tensor | None = None  # each row's entries. Only our own kernel is given any

    @property
    def heads(self) -> Heads:
        return Heads(self.q.shape[1], self.cache.data.shape[1], self.q.shape[2], self.values)

    @property
    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        """Views of the cache: [pages, heads, page_size, width]."""
        data = self.cache.data
        return data[..., : self.q.shape[2]], data[..., self.values.start : self.values.stop]


Attend = Callable[[AttentionArgs], Tensor]
