"""Ranks that work together, and their collectives."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from chitu.config.layout import Axis, Layout
from chitu.distributed.rendezvous import Rendezvous
from chitu.distributed.transports import Pending, Shape, SharedMemory, TorchTransport, Transport
from chitu.errors import ChituError
from chitu.ops.cpu.native import load_build
from chitu.ops.device import Device

# MERGED chitu.distributed.group
# Ranks that work together, and their collectives.

LARGE = 1 << 13  # values; from here on, each rank sums a part, to move less in two exchanges


@dataclass(frozen=True)
class Group:
    """Without transports it can still say who holds what, which is all that planning needs."""

    index: int = 0
    size: int = 1
    wire: TorchTransport | None = None
    quickest: Transport | None = None
    between_hosts: Transport | None = None  # where the others link GPUs

    def shard(self, total: int, unit: int = 1, *, of: int | None = None) -> range:
        """A rank's part of `total` runs of `unit`. With too few to go round, ranks repeat them."""
        index = self.index if of is None else of
        first = total * index // self.size
        return range(first * unit, max(total * (index + 1) // self.size, first + 1) * unit)

    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        if self.size == 1:
            return lambda: list(parts)
        assert self.quickest
        return self.quickest.exchange(parts, shapes)

    def all_gather(self, x: Tensor, rows: Sequence[int]) -> Pending[Tensor]:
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

    def all_reduce(self, x: Tensor) -> None:
        """In place. On CPU, both ways give the same bits."""
        if self.wire and self.wire.on_gpus:
            self.wire.all_reduce(x)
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


# MERGED chitu.distributed.ranks
# One rank's view of the job: the groups that it is in.

log = logging.getLogger(__name__)

LINKED: tuple[Axis, ...] = ("tp", "dp", "stage", "pp")  # the other axes only cut weights


@dataclass(frozen=True)
class Ranks:
    layout: Layout = field(default_factory=Layout)
    rank: int = 0
    linked: dict[range, Group] = field(default_factory=dict)  # by members; empty when planning

    def group(self, axis: Axis) -> Group:
        members = self.layout.members(axis, self.rank)
        return self.linked.get(members) or Group(members.index(self.rank), len(members))

    def team(self, axis: Axis) -> Team:
        return Team(self.group(axis), self.group("dp" if axis == "stage" else "one"))


def link_ranks(
    meeting: Rendezvous, layout: Layout, device: Device, seconds: float, *, has_kernels: bool
) -> Ranks:
    """A collective fails after `seconds`. Shared memory needs the native CPU kernels."""
    rank, local_size = meeting.place.rank, meeting.place.local_size

    def wire(name: str, members: range, between: Device) -> TorchTransport:
        store = dist.PrefixStore(f"{name} {members}", meeting.store)
        where = (members.index(rank), len(members))
        return TorchTransport(store, *where, host=meeting.host, device=between, seconds=seconds)

    linked = {}
    for axis in LINKED:
        members = layout.members(axis, rank)
        if len(members) == 1 or members in linked:
            continue
        index, size, plain = members.index(rank), len(members), wire("wire", members, device)
        quickest: Transport = plain
        one_node = members[0] // local_size == members[-1] // local_size
        if one_node and has_kernels and axis != "pp":
            store = dist.PrefixStore(f"shared {members}", meeting.store)
            native = load_build("generic")
            quickest = SharedMemory(store, index, size, native=native, seconds=seconds)
        hosts = wire("hosts", members, Device()) if device.queues and axis == "dp" else None
        linked[members] = Group(index, size, plain, quickest, hosts)
    return Ranks(layout, rank, linked)


def check_links(ranks: Ranks, device: Device) -> None:
    """Sends a megabyte both ways over every link, and checks that it arrives whole."""

    def pattern(source: int, target: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(source * ranks.layout.world + target)
        return torch.rand(1 << 18, generator=generator).to(device.place)

    for members, group in ranks.linked.items():
        sent = [pattern(ranks.rank, other) for other in members]
        for transport in dict.fromkeys(cast(list[Transport], [group.wire, group.quickest])):
            received = transport.exchange(sent, [part.shape for part in sent])()
            for other, part in zip(members, received, strict=True):
                if not part.equal(pattern(other, ranks.rank)):
                    raise ChituError(
                        f"infer.p2p_check: data from rank {other} reached rank {ranks.rank} damaged"
                    )
    log.info("infer.p2p_check: every link of rank %d carries data whole", ranks.rank)
