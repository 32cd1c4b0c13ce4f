"""One rank's view of the job: the groups that it is in."""

import logging
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.distributed as dist

from chitu.config.layout import Axis, Layout
from chitu.distributed.group import Group, Team
from chitu.distributed.rendezvous import Meeting
from chitu.distributed.shared import SharedMemory
from chitu.distributed.transport import Transport
from chitu.distributed.wire import Wire
from chitu.errors import ChituError
from chitu.ops.cpu.builds import load_build
from chitu.ops.device import Device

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
    meeting: Meeting, layout: Layout, device: Device, seconds: float, *, has_kernels: bool
) -> Ranks:
    """A collective fails after `seconds`. Shared memory needs the native CPU kernels."""
    rank, local_size = meeting.place.rank, meeting.place.local_size

    def wire(name: str, members: range, between: Device) -> Wire:
        store = dist.PrefixStore(f"{name} {members}", meeting.store)
        where = (members.index(rank), len(members))
        return Wire(store, *where, host=meeting.host, device=between, seconds=seconds)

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
