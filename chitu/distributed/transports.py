"""The one collective that all others are made of."""

import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from math import prod
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from chitu.errors import ChituError, PeerLostError
from chitu.ops.cpu.native import Native
from chitu.ops.device import Device

# MERGED chitu.distributed.transport
# The one collective that all others are made of.

T = TypeVar("T")
Pending = Callable[[], T]  # waits, and gives the result
Shape = tuple[int, ...]


class Transport(Protocol):
    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        """Sends parts[i] to rank i, and receives a tensor of the same dtype and shapes[i] from it.

        At most two may be pending. Wait for them in order, and use up each result at once.
        """


# MERGED chitu.distributed.wire
# A transport on torch.distributed: NCCL between GPUs, and gloo between CPUs.


class TorchTransport:
    """A process group of its own: the library's default one would be a global.

    On GPUs a wait holds up the device's queue and not the host, so a graph can capture it.
    """

    def __init__(
        self,
        store: dist.Store,
        index: int,
        size: int,
        *,
        host: str,
        device: Device,
        seconds: float,
    ) -> None:
        self._size, self.on_gpus = size, device.queues
        self._sending: deque[tuple[Any, Tensor]] = deque()
        timeout = timedelta(seconds=seconds)
        backends: Any = dist
        with _peer_faults():
            if device.place.type != "cpu":
                options = backends.ProcessGroupNCCL.Options()
                options._timeout = timeout
                self._group = backends.ProcessGroupNCCL(store, index, size, options)
            elif os.environ.get("GLOO_SOCKET_IFNAME"):
                self._group = backends.ProcessGroupGloo(store, index, size, timeout)
            else:  # left to itself, gloo listens wherever the host name resolves to
                options = backends.ProcessGroupGloo._Options()
                options._timeout = timeout
                options._devices = [backends.ProcessGroupGloo.create_device(hostname=host)]
                self._group = backends.ProcessGroupGloo(store, index, size, options)

    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        sent = torch.cat([part.flatten() for part in parts])
        sizes = [prod(shape) for shape in shapes]
        received = sent.new_empty(sum(sizes))
        with _peer_faults():
            work = self._group.alltoall_base(received, sent, sizes, [p.numel() for p in parts])

        def wait() -> list[Tensor]:
            with _peer_faults():
                work.wait()
            pieces = received.split_with_sizes(sizes)
            return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

        return wait

    def all_reduce(self, x: Tensor) -> None:
        """In place, and in whatever order is quickest."""
        if x.numel():
            with _peer_faults():
                self._group.allreduce([x]).wait()

    def send(self, x: Tensor, to: int) -> None:
        """Returns at once, so that a stage can start its next step while its successor is busy."""
        with _peer_faults():
            if self.on_gpus:
                self._group.send([x], to, 0).wait()
                return
            if len(self._sending) > self._size:  # more than can be in flight: this one is over
                self._sending.popleft()[0].wait()
            copy = x.clone()
            self._sending.append((self._group.send([copy], to, 0), copy))

    def receive(self, into: Tensor, source: int) -> None:
        with _peer_faults():
            self._group.recv([into], source, 0).wait()


@contextmanager
def _peer_faults() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"the link to another rank failed: {error}") from None


# MERGED chitu.distributed.shared
# A transport through shared memory, for CPU ranks on one node.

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
