"""A transport on torch.distributed: NCCL between GPUs, and gloo between CPUs."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from chitu.distributed.transport import Pending, Shape
from chitu.errors import PeerLostError
from chitu.ops.device import Device


class Wire:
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

    def sum(self, x: Tensor) -> None:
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
