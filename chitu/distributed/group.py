"""Process groups for tensor, data, expert and pipeline parallelism, and their collectives."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from chitu.config.layout import Axis, Layout
from chitu.distributed.rendezvous import Rendezvous
from chitu.distributed.transports import (
    Pending,
    Shape,
    SharedMemoryTransport,
    TorchTransport,
    Transport,
)
from chitu.errors import ChituError
from chitu.ops.cpu.native import load_build
from chitu.ops.device import Device

log = logging.getLogger(__name__)

# From this many values on, an all-reduce is a reduce-scatter and an all-gather, which move less.
_TWO_SHOT_SIZE = 1 << 13
_COMMUNICATING_AXES: tuple[Axis, ...] = ("tp", "dp", "stage", "pp")  # the others only shard weights


@dataclass(frozen=True)
class Group:
    """A process group. Without transports it can still shard, which is all that planning needs."""

    index: int = 0
    size: int = 1
    torch_transport: TorchTransport | None = None
    transport: Transport | None = None  # for all-to-alls: shared memory where possible
    cpu_transport: Transport | None = None  # for CPU tensors, where the others link GPUs

    def shard(self, total: int, unit: int = 1, *, of: int | None = None) -> range:
        """A rank's part of `total` items, each `unit` wide. Too few items are replicated."""
        index = self.index if of is None else of
        first = total * index // self.size
        return range(first * unit, max(total * (index + 1) // self.size, first + 1) * unit)

    def exchange(self, parts: Sequence[Tensor], shapes: Sequence[Shape]) -> Pending[list[Tensor]]:
        if self.size == 1:
            return lambda: list(parts)
        assert self.transport
        return self.transport.exchange(parts, shapes)

    def all_gather(self, x: Tensor, rows: Sequence[int]) -> Pending[Tensor]:
        """Every rank's rows, in rank order."""
        pending = self.exchange([x] * self.size, [(count, x.shape[1]) for count in rows])
        return lambda: torch.cat(pending())

    def all_gather_int(self, number: int) -> list[int]:
        """Every rank's number. It does not wait for a GPU."""
        if self.size == 1:
            return [number]
        link = self.cpu_transport or self
        numbers = link.exchange([torch.tensor([number])] * self.size, [(1,)] * self.size)
        return [int(each) for each in numbers()]

    def all_reduce(self, x: Tensor) -> None:
        """In place. On CPU, both algorithms give the same bits."""
        if self.torch_transport and self.torch_transport.on_gpus:
            self.torch_transport.all_reduce(x)
        elif self.size == 2 or x.numel() < _TWO_SHOT_SIZE:
            sum_in_rank_order(self.exchange([x] * self.size, [x.shape] * self.size)(), into=x)
        else:
            parts = x.view(-1).tensor_split(self.size)
            own = parts[self.index]
            sum_in_rank_order(self.exchange(parts, [own.shape] * self.size)(), into=own)
            totals = self.exchange([own] * self.size, [part.shape for part in parts])()
            for part, total in zip(parts, totals, strict=True):
                part.copy_(total)

    def send_to_next(self, x: Tensor) -> None:
        assert self.torch_transport
        if len(x):
            self.torch_transport.send(x, self.index + 1)

    def receive_from_previous(self, into: Tensor) -> None:
        assert self.torch_transport
        if len(into):
            self.torch_transport.receive(into, self.index - 1)


@dataclass(frozen=True)
class ShardGroup:
    """The ranks that shard a layer's weights, for the tokens of one or more data-parallel ranks."""

    group: Group
    dp: Group  # the data-parallel ranks whose tokens it serves

    def scatter(
        self, y: Tensor, rows: Sequence[int], widths: Sequence[int]
    ) -> Pending[list[Tensor]]:
        """Undoes `dp.all_gather`: gives each shard's output for this rank's own tokens.

        y is this shard's output for all tokens. `rows` is by DP rank, and `widths` by shard.
        """
        parts, each = y.split_with_sizes(list(rows)), self.group.size // self.dp.size
        shapes = [(rows[self.dp.index], width) for width in widths]
        return self.group.exchange([part for part in parts for _ in range(each)], shapes)


def sum_in_rank_order(parts: Sequence[Tensor], *, into: Tensor) -> None:
    """A library's all-reduce picks its order by size, so batching would change the bits."""
    if len(parts) == 1:
        into.copy_(parts[0])
        return
    torch.add(parts[0], parts[1], out=into)
    for part in parts[2:]:
        into += part


@dataclass(frozen=True)
class Ranks:
    """One rank's view of the parallel layout: the groups that it is in."""

    layout: Layout = field(default_factory=Layout)
    rank: int = 0
    groups: dict[range, Group] = field(default_factory=dict)  # by members; empty when planning

    def group(self, axis: Axis) -> Group:
        members = self.layout.members(axis, self.rank)
        return self.groups.get(members) or Group(members.index(self.rank), len(members))

    def shard_group(self, axis: Axis) -> ShardGroup:
        return ShardGroup(self.group(axis), self.group("dp" if axis == "stage" else "one"))


def init_process_groups(
    rendezvous: Rendezvous, layout: Layout, device: Device, seconds: float, *, has_kernels: bool
) -> Ranks:
    """Connects this rank's groups. Collectives time out after `seconds`.

    Shared memory needs the native CPU kernels.
    """
    rank, local_size = rendezvous.place.rank, rendezvous.place.local_size

    def connect(name: str, members: range, on: Device) -> TorchTransport:
        store = dist.PrefixStore(f"{name} {members}", rendezvous.store)
        where = (members.index(rank), len(members))
        return TorchTransport(store, *where, host=rendezvous.host, device=on, seconds=seconds)

    groups = {}
    for axis in _COMMUNICATING_AXES:
        members = layout.members(axis, rank)
        if len(members) == 1 or members in groups:
            continue
        index, size, torch_transport = (
            members.index(rank),
            len(members),
            connect("torch", members, device),
        )
        fastest: Transport = torch_transport
        one_node = members[0] // local_size == members[-1] // local_size
        if one_node and has_kernels and axis != "pp":
            store = dist.PrefixStore(f"shared {members}", rendezvous.store)
            native = load_build("generic")
            fastest = SharedMemoryTransport(store, index, size, native=native, seconds=seconds)
        on_cpu = connect("cpu", members, Device()) if device.is_async and axis == "dp" else None
        groups[members] = Group(index, size, torch_transport, fastest, on_cpu)
    return Ranks(layout, rank, groups)


def check_p2p(ranks: Ranks, device: Device) -> None:
    """Sends a megabyte both ways over every link, and checks that it arrives whole."""

    def pattern(source: int, target: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(source * ranks.layout.world + target)
        return torch.rand(1 << 18, generator=generator).to(device.torch_device)

    for members, group in ranks.groups.items():
        sent = [pattern(ranks.rank, other) for other in members]
        for transport in dict.fromkeys(
            cast(list[Transport], [group.torch_transport, group.transport])
        ):
            received = transport.exchange(sent, [part.shape for part in sent])()
            for other, part in zip(members, received, strict=True):
                if not part.equal(pattern(other, ranks.rank)):
                    raise ChituError(
                        f"infer.p2p_check: data from rank {other} reached rank {ranks.rank} damaged"
                    )
    log.info("infer.p2p_check: every link of rank %d carries data whole", ranks.rank)
