"""Process groups for tensor, data, expert and pipeline parallelism, and their collectives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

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
from chitu.ops.cpu.builds import load_build
from chitu.ops.device import Device

# From this many values on, an all-reduce is a reduce-scatter and an all-gather, which move less.
TWO_SHOT_SIZE = 1 << 13
_COMMUNICATING_AXES: tuple[Axis, ...] = ("tp", "dp", "stage", "pp")  # the others only shard weights


@dataclass(frozen=True)
class Group:
    """A process group. Without transports it can still shard, which is all that planning needs."""

    index: int = 0
    size: int = 1
    torch_transport: TorchTransport | None = None
    transport: Transport | None = None  # for all-to-alls: shared memory where possible
    cpu_transport: Transport | None = None  # for CPU tensors, where the others link GPUs

    @property
    def reducer(self) -> TorchTransport | None:
        """The transport that does the sums itself, unless they must be in rank order."""
        link = self.torch_transport
        return link if link and link.sums_in_any_order else None

    @property
    def _gpu_transport(self) -> TorchTransport | None:
        link = self.torch_transport
        return link if link and link.on_gpus else None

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
        """Every rank's rows, in rank order. NCCL's own takes only equal parts, as a graph has."""
        if self._gpu_transport and min(rows) == max(rows):
            return self._gpu_transport.all_gather(x)
        pending = self.exchange([x] * self.size, [(count, x.shape[1]) for count in rows])
        return lambda: torch.cat(pending())

    def all_gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's columns, in rank order. The widths are nearly equal."""
        if not self._gpu_transport:
            shapes = [(len(x), width) for width in widths]
            return torch.cat(self.exchange([x] * self.size, shapes)(), dim=1)
        if short := max(widths) - x.shape[1]:
            x = pad(x, (0, short))
        parts = self._gpu_transport.all_gather(x)().view(self.size, *x.shape)
        return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

    def all_gather_int(self, number: int) -> list[int]:
        """Every rank's number. It does not wait for a GPU."""
        if self.size == 1:
            return [number]
        link = self.cpu_transport or self
        numbers = link.exchange([torch.tensor([number])] * self.size, [(1,)] * self.size)
        return [int(each) for each in numbers()]

    def all_reduce(self, x: Tensor) -> None:
        """In place. Both algorithms that sum in rank order give the same bits."""
        if self._gpu_transport and not x.numel():
            return
        if self.reducer:
            self.reducer.all_reduce(x)()
        elif self.size == 2 or x.numel() < TWO_SHOT_SIZE:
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
    tp: Group  # those of its ranks that have the same tokens as this one

    def gather_outputs(self, y: Tensor, rows: Sequence[int], widths: Sequence[int]) -> Tensor:
        """Undoes `dp.all_gather`: the shards' outputs for this rank's own tokens, side by side."""
        if self.dp.size == 1:
            return self.group.all_gather_columns(y, widths)
        return torch.cat(self._scatter(y, rows, widths)(), dim=1)

    def reduce_scatter(self, y: Tensor, rows: Sequence[int], *, into: Tensor) -> Pending[object]:
        """Undoes `dp.all_gather`: the sum of the shards' outputs for this rank's own tokens.

        It may overwrite y.
        """
        if self.dp.size == 1 and self.group.reducer:
            total = self.group.reducer.all_reduce(y.contiguous())
            return lambda: into.copy_(total())
        if self.dp.reducer and min(rows) == max(rows):
            own = self.dp.reducer.reduce_scatter(y, into)
            return own if self.tp.size == 1 else lambda: self.tp.all_reduce(own())
        parts = self._scatter(y, rows, [y.shape[1]] * self.group.size)
        return lambda: sum_in_rank_order(parts(), into=into)

    def _scatter(
        self, y: Tensor, rows: Sequence[int], widths: Sequence[int]
    ) -> Pending[list[Tensor]]:
        """Gives each shard's output for this rank's own tokens.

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
        if axis == "stage":
            return ShardGroup(self.group(axis), self.group("dp"), self.group("tp"))
        return ShardGroup(self.group(axis), self.group("one"), self.group(axis))


def init_process_groups(
    rendezvous: Rendezvous,
    layout: Layout,
    device: Device,
    seconds: float,
    *,
    has_kernels: bool,
    symmetric: bool = False,
) -> Ranks:
    """Connects this rank's groups. Collectives time out after `seconds`.

    Shared memory needs the native CPU kernels. `symmetric` is for the GPUs of a TP group.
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
        if symmetric and axis == "tp":
            from chitu.distributed.symmetric import SymmetricAllReduce  # a slow import

            if not one_node:
                raise ChituError("infer.symmetric_memory=true needs each TP group on one node")
            store = dist.PrefixStore(f"symmetric {members}", rendezvous.store)
            torch_transport.symmetric = SymmetricAllReduce(
                store, f"tp{members[0]}", index, size, device
            )
        on_cpu = connect("cpu", members, Device()) if device.is_async and axis == "dp" else None
        groups[members] = Group(index, size, torch_transport, fastest, on_cpu)
    return Ranks(layout, rank, groups)
