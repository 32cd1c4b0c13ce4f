"""Where tensors live, and how the host's numbers get there and back without a wait."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.memory import untouched_zeros


class Mark(Protocol):
    """A point in a device's queue of work."""

    def query(self) -> bool:
        """Whether the device has passed it."""

    def synchronize(self) -> None:
        """Waits until it has."""


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Device:
    """The host itself, where nothing has to move. ops/gpu/card.py has the other kind."""

    place = torch.device("cpu")
    queues = False  # a call returns before its work is done

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return untouched_zeros(shape, dtype)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, x: Tensor) -> Tensor:
        """On the host. It may be read once a later mark is passed."""
        return x

    def mark(self) -> Mark:
        return _Passed()

    def select(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """These rows, which ascend; without a copy if they are adjacent."""
        if not rows or rows[-1] - rows[0] < len(rows):
            return x[rows[0] : rows[-1] + 1] if rows else x[:0]
        return x[self.upload(np.array(rows))]
