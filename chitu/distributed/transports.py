"""Links between ranks: torch's collectives, and an all-to-all through shared memory."""

import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from math import prod
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from chitu.errors import ChituError, PeerLostError
from chitu.ops.cpu.builds import Native
from chitu.ops.device import Device
from chitu.ops.gpu.device import Gpu
from chitu.utils.machine import open_anonymous_file

if TYPE_CHECKING:
    from chitu.distributed.symmetric import SymmetricAllReduce

T = TypeVar("T")
Pending = Callable[[], T]  # waits, and gives the result
Shape = tuple[int, ...]

# A shared buffer is a ring of slots, one for each exchange. A rank that starts exchange n has
# finished n - 2, so every rank has started n - 2, and none still reads n - 4.
SLOTS = 4
_SLOT_BYTES = 1 << 33  # of address space; only what is written takes memory


class Transport(Protocol):
    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        """Sends parts[i] to rank i, and receives a tensor of the same dtype and shapes[i] from it.

        At most two may be pending. Wait for them in order, and consume each result at once.
        """


class TorchTransport:
    """NCCL between GPUs, or gloo between CPUs. It avoids torch's default group, which is global.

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
        self._size, self._device, self.on_gpus = size, device, device.is_async
        self.symmetric: SymmetricAllReduce | None = None  # takes the smaller all-reduces
        self._sending: deque[tuple[Any, Tensor]] = deque()
        timeout = timedelta(seconds=seconds)
        backends: Any = dist
        with _as_peer_lost():
            if device.torch_device.type != "cpu":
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

    @property
    def sums_in_any_order(self) -> bool:
        """Whether the library may do the sums. It picks their order by the tensor's size."""
        return self.on_gpus and not (isinstance(self._device, Gpu) and self._device.batch_invariant)

    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        sent = torch.cat([part.flatten() for part in parts])
        sizes = [prod(shape) for shape in shapes]
        received = sent.new_empty(sum(sizes))
        with _as_peer_lost():
            work = self._group.alltoall_base(received, sent, sizes, [p.numel() for p in parts])

        def wait() -> list[Tensor]:
            with _as_peer_lost():
                work.wait()
            pieces = received.split_with_sizes(sizes)
            return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]

        return wait

    def all_gather(self, x: Tensor) -> Pending[Tensor]:
        """[rows, ...] on every rank to [ranks × rows, ...]."""
        gathered = x.new_empty(self._size * len(x), *x.shape[1:])
        return self._start(gathered, self._group._allgather_base, gathered, x.contiguous())

    def reduce_scatter(self, x: Tensor, into: Tensor) -> Pending[Tensor]:
        """[ranks × rows, ...] to the sum of this rank's [rows, ...], in any order."""
        return self._start(into, self._group._reduce_scatter_base, into, x.contiguous())

    def all_reduce(self, x: Tensor) -> Pending[Tensor]:
        """In place, and in any order."""
        if self.symmetric and self.symmetric.takes(x):
            self.symmetric(x)
            return lambda: x
        return self._start(x, self._group.allreduce, [x])

    def send(self, x: Tensor, to: int) -> None:
        """Returns at once, so that a stage can start its next step while its successor is busy."""
        with _as_peer_lost():
            if self.on_gpus:
                self._group.send([x], to, 0).wait()
                return
            if len(self._sending) > self._size:  # more than can be in flight: this one is over
                self._sending.popleft()[0].wait()
            copy = x.clone()
            self._sending.append((self._group.send([copy], to, 0), copy))

    def receive(self, into: Tensor, source: int) -> None:
        with _as_peer_lost():
            self._group.recv([into], source, 0).wait()

    def _start(self, result: Tensor, call: Callable[..., Any], *arguments: Any) -> Pending[Tensor]:
        if not result.numel():  # then it is empty on every rank
            return lambda: result
        with _as_peer_lost():
            work = call(*arguments)

        def wait(_keep_alive: object = arguments) -> Tensor:
            with _as_peer_lost():
                work.wait()
            return result

        return wait


@contextmanager
def _as_peer_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError(f"the link to another rank failed: {error}") from None


class _SendBuffer:
    """One rank's outgoing data: its count of exchanges, each part's offset, and the slots."""

    def __init__(self, file: int, ranks: int) -> None:
        header = 8 * (16 + SLOTS * ranks)
        header += -header % mmap.PAGESIZE
        try:
            os.ftruncate(file, size := header + SLOTS * _SLOT_BYTES)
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


class SharedMemoryTransport:
    """For CPU ranks on one node. The memory is anonymous, so it is freed however the ranks end."""

    def __init__(
        self, store: dist.Store, index: int, size: int, *, native: Native, seconds: float
    ) -> None:
        self._index, self._native, self._seconds = index, native, seconds
        own, path = open_anonymous_file()
        weakref.finalize(self, os.close, own)
        store.set(str(index), path)
        self._buffers = []
        for rank in range(size):
            try:
                file = os.open(store.get(str(rank)), os.O_RDWR)
            except FileNotFoundError:
                raise PeerLostError(f"member {rank} of a group has ended") from None
            self._buffers.append(_SendBuffer(file, size))
            os.close(file)
        self._counters = [buffer.counter for buffer in self._buffers]
        self._exchanges = 0

    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        self._exchanges += 1
        number, slot, own = self._exchanges, self._exchanges % SLOTS, self._buffers[self._index]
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
                buffer.view(slot, buffer.starts.item(slot, self._index), shape, parts[0].dtype)
                for buffer, shape in zip(self._buffers, shapes, strict=True)
            ]

        return wait
