"""Where tensors live, and copies to and from there that don't make the host wait."""

import mmap
from collections.abc import Sequence
from math import prod
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.utils.machine import prefer_huge_pages

HUGE_PAGE = 2 << 20


class DeviceEvent(Protocol):
    """A point in a device's queue of work."""

    def query(self) -> bool:
        """Whether the work before it has completed."""

    def synchronize(self) -> None:
        """Waits until it has."""


class _CompletedEvent:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Device:
    """The CPU, where nothing has to be copied. `Gpu` overrides it."""

    torch_device = torch.device("cpu")
    is_async = False  # a call returns before its work is done

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return untouched_zeros(shape, dtype)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, x: Tensor) -> Tensor:
        """A copy on the host, which may be read once an event recorded after it has completed."""
        return x

    def record_event(self) -> DeviceEvent:
        return _CompletedEvent()

    def select(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """These rows, which ascend; without a copy if they are adjacent."""
        if not rows or rows[-1] - rows[0] < len(rows):
            return x[rows[0] : rows[-1] + 1] if rows else x[:0]
        return x[self.upload(np.array(rows))]


def untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory until they are written, on huge pages where there are any."""
    size = prod(shape) * dtype.itemsize
    if not size:
        return torch.zeros(shape, dtype=dtype)
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    memory = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE)
    everything = torch.frombuffer(memory, dtype=torch.uint8)
    start = -everything.data_ptr() % HUGE_PAGE if slack else 0
    if slack:  # whole pages only: a huge page over the tail would be mostly waste
        prefer_huge_pages(memory, start, size - size % HUGE_PAGE)
    return everything[start : start + size].view(dtype).view(shape)
