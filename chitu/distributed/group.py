"""Ranks that work together, and their collectives."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from chitu.distributed.transport import Pending, Shape, Transport
from chitu.distributed.wire import Wire

LARGE = 1 << 13  # values; from here on, each rank sums a part, to move less in two exchanges


@dataclass(frozen=True)
class Group:
    """Without transports it can still say who holds what, which is all that planning needs."""

    index: int = 0
    size: int = 1
    wire: Wire | None = None
    quickest: Transport | None = None
    between_hosts: Transport | None = None  # where the others link GPUs

    def share(self, total: int, unit: int = 1, *, of: int | None = None) -> range:
        """A rank's part of `total` runs of `unit`. With too few to go round, ranks repeat them."""
        index = self.index if of is None else of
        first = total * index // self.size
        return range(first * unit, max(total * (index + 1) // self.size, first + 1) * unit)

    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        if self.size == 1:
            return lambda: list(parts)
        assert self.quickest
        return self.quickest.exchange(parts, shapes)

    def gather(self, x: Tensor, rows: Sequence[int]) -> Pending[Tensor]:
        """Every rank's rows, in rank order."""
        pending = self.exchange([x] * self.size, [(count, x.shape[1]) for count in rows])
        return lambda: torch.cat(pending())

    def tell(self, number: int) -> list[int]:
        """Every rank's number. It does not wait for a GPU."""
        if self.size == 1:
            return [number]
        link = self.between_hosts or self
        told = link.exchange([torch.tensor([number])] * self.size, [(1,)] * self.size)
        return [int(each) for each in told()]

    def sum(self, x: Tensor) -> None:
        """In place. On CPU, both ways give the same bits."""
        if self.wire and self.wire.on_gpus:
            self.wire.sum(x)
        elif self.size == 2 or x.numel() < LARGE:
            add_up(self.exchange([x] * self.size, [x.shape] * self.size)(), into=x)
        else:
            parts = x.view(-1).tensor_split(self.size)
            own = parts[self.index]
            add_up(self.exchange(parts, [own.shape] * self.size)(), into=own)
            totals = self.exchange([own] * self.size, [part.shape for part in parts])()
            for part, total in zip(parts, totals, strict=True):
                part.copy_(total)

    def send_to_next(self, x: Tensor) -> None:
        assert self.wire
        if len(x):
            self.wire.send(x, self.index + 1)

    def receive_from_previous(self, into: Tensor) -> None:
        assert self.wire
        if len(into):
            self.wire.receive(into, self.index - 1)


@dataclass(frozen=True)
class Team:
    """A group that splits some weights, and serves the rows of one or more data-parallel ranks."""

    group: Group
    peers: Group  # this rank's counterpart in each of those

    def hand_back(
        self, y: Tensor, rows: Sequence[int], widths: Sequence[int]
    ) -> Pending[list[Tensor]]:
        """y has every peer's rows. Gives what each of the group made of this rank's own."""
        parts, each = y.split_with_sizes(list(rows)), self.group.size // self.peers.size
        shapes = [(rows[self.peers.index], width) for width in widths]
        return self.group.exchange([part for part in parts for _ in range(each)], shapes)


def add_up(parts: Sequence[Tensor], *, into: Tensor) -> None:
    """In rank order. An all-reduce picks its order by size, so batching would change bits."""
    if len(parts) == 1:
        into.copy_(parts[0])
        return
    torch.add(parts[0], parts[1], out=into)
    for part in parts[2:]:
        into += part
