"""A transport through shared memory, for CPU ranks on one node."""

import mmap
import os
import weakref
from collections.abc import Sequence
from math import prod

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from chitu.distributed.transport import Pending, Shape
from chitu.errors import ChituError, PeerLostError
from chitu.ops.cpu.builds import Native

# Who posts exchange n has finished n - 2, so all have posted that, and have used up n - 4.
SLOTS = 4
SLOT = 1 << 33  # bytes; only what is written takes memory


class Mailbox:
    """One rank's outgoing parts: a count of its posts, where each part starts, and the slots."""

    def __init__(self, file: int, ranks: int) -> None:
        header = 8 * (16 + SLOTS * ranks)
        header += -header % mmap.PAGESIZE
        try:
            os.ftruncate(file, size := header + SLOTS * SLOT)
            memory = mmap.mmap(file, 0)
        except OSError as error:
            raise ChituError(
                f"can't map shared memory ({error.strerror}): it takes {size >> 30} GiB of "
                "addresses for each rank, though little memory, so lift `ulimit -v` and `ulimit -f`"
            ) from None
        words = np.frombuffer(memory, np.int64, 16 + SLOTS * ranks)
        self.counter = words.ctypes.data
        self.starts = words[16:].reshape(SLOTS, ranks)
        self.slots = torch.frombuffer(memory, dtype=torch.uint8, offset=header).chunk(SLOTS)

    def view(self, slot: int, start: int, shape: Shape, dtype: torch.dtype) -> Tensor:
        return self.slots[slot].view(dtype)[start : start + prod(shape)].view(shape)


class SharedMemory:
    """The memory has no name, so that it goes with the last process, however that ends."""

    def __init__(
        self, store: dist.Store, index: int, size: int, *, native: Native, seconds: float
    ) -> None:
        self._index, self._native, self._seconds = index, native, seconds
        own = os.memfd_create("chitu")
        weakref.finalize(self, os.close, own)
        store.set(str(index), f"/proc/{os.getpid()}/fd/{own}")
        self._boxes = []
        for rank in range(size):
            try:
                file = os.open(store.get(str(rank)), os.O_RDWR)
            except FileNotFoundError:
                raise PeerLostError(f"member {rank} of a group has ended") from None
            self._boxes.append(Mailbox(file, size))
            os.close(file)
        self._counters = [box.counter for box in self._boxes]
        self._posts = 0

    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        self._posts += 1
        number, slot, own = self._posts, self._posts % SLOTS, self._boxes[self._index]
        starts, end = {}, 0  # a part for several ranks is written once
        for part in parts:
            if id(part) not in starts:
                own.view(slot, end, part.shape, part.dtype).copy_(part)
                starts[id(part)], end = end, end + part.numel()
        own.starts[slot] = [starts[id(part)] for part in parts]
        self._native.announce(own.counter, number)

        def wait() -> list[Tensor]:
            if (late := self._native.await_all(self._counters, number, self._seconds)) >= 0:
                raise PeerLostError(f"member {late} of a group missed a collective")
            return [
                box.view(slot, box.starts.item(slot, self._index), shape, parts[0].dtype)
                for box, shape in zip(self._boxes, shapes, strict=True)
            ]

        return wait
