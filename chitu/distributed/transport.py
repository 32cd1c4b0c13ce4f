"""The one collective that all others are made of."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")
Pending = Callable[[], T]  # waits, and gives the result
Shape = tuple[int, ...]


class Transport(Protocol):
    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        """Sends parts[i] to rank i, and receives a tensor of the same dtype and shapes[i] from it.

        At most two may be pending. Wait for them in order, and use up each result at once.
        """
