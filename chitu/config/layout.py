"""A job's ranks: how they are numbered and grouped, and which of them a command starts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from chitu.config.schema import Config, InferConfig
from chitu.errors import ChituError

# A stage is tp × dp ranks. Its experts see the same ranks as etp × ep. `one` is a rank alone.
Axis = Literal["one", "tp", "dp", "etp", "ep", "stage", "pp"]


class Division(NamedTuple):
    """Something of which each rank along an axis takes an equal part."""

    axis: Axis
    total: int
    what: str
    repeats: bool = False  # or several ranks take the same one


@dataclass(frozen=True)
class Layout:
    """The sizes of tensor, data, pipeline and expert parallelism."""

    tp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, infer: InferConfig) -> "Layout":
        return cls(infer.tp_size, infer.dp_size, infer.pp_size, infer.ep_size)

    def __str__(self) -> str:
        sizes = [f"infer.{axis}_size={size}" for axis, size in vars(self).items() if size > 1]
        return " ".join(sizes) or "one rank"

    @property
    def stage(self) -> int:
        return self.tp * self.dp

    @property
    def world(self) -> int:
        return self.stage * self.pp

    def members(self, axis: Axis, rank: int) -> range:
        """The ranks that differ from this one only along `axis`."""
        etp = self.stage // self.ep
        step, size = {
            "one": (1, 1),
            "tp": (1, self.tp),
            "dp": (self.tp, self.dp),
            "etp": (1, etp),
            "ep": (etp, self.ep),
            "stage": (1, self.stage),
            "pp": (self.stage, self.pp),
        }[axis]
        first = rank - rank // step % size * step
        return range(first, first + size * step, step)

    def index(self, axis: Axis, rank: int) -> int:
        return self.members(axis, rank).index(rank)

    def check(self, divisions: Collection[Division]) -> None:
        if not (fault := self._first_uneven(divisions)):
            return
        largest = min(max(division.total for division in divisions), 256)
        advice = []
        for axis in ("tp", "dp", "ep"):
            others = {size: replace(self, **{axis: size}) for size in range(1, largest + 1)}
            sizes = [
                str(size)
                for size, other in others.items()
                if other.stage % other.ep == 0 and not other._first_uneven(divisions)
            ]
            advice += [f"infer.{axis}_size of {', '.join(sizes)}"] if sizes else []
        raise ChituError(
            f"{self} can't divide {fault.total} {fault.what} among "
            f"{len(self.members(fault.axis, 0))} ranks. "
            + (f"What divides: {'; or '.join(advice)}" if advice else "Use fewer ranks")
        )

    def _first_uneven(self, divisions: Collection[Division]) -> Division | None:
        for division in divisions:
            ranks = len(self.members(division.axis, 0))
            if division.total % ranks and not (division.repeats and ranks % division.total == 0):
                return division
        return None


def split_layers(infer: InferConfig, layers: int, head: float, together: int = 1) -> list[range]:
    """Each stage's layers. The last also runs the head, which costs as much as `head` layers.

    The last `together` layers can't be parted.
    """
    stages, counts, most = infer.pp_size, infer.pp_layer_partition, layers - together + 1
    if stages > most:
        raise ChituError(f"infer.pp_size={stages} is too many stages: 1 to {most} would do")
    if counts and counts[-1] < together:
        raise ChituError(
            f"infer.pp_layer_partition must end with at least {together}: "
            "those layers share their keys and values"
        )
    if counts and sum(counts) != layers:
        raise ChituError(
            f"infer.pp_layer_partition has {sum(counts)} layers, and the model {layers}"
        )
    edges = [0]
    for stage in range(stages - 1):
        left, after = layers - edges[-1], stages - stage - 1
        even = min(max(round((left + head) / (after + 1)), 1), left - after)
        even = min(even, max((left - together) // after, 1)) if together > 1 else even
        edges.append(edges[-1] + (counts[stage] if counts else even))
    return list(map(range, edges, [*edges[1:], layers]))


@dataclass(frozen=True)
class RendezvousAddress:
    host: str
    port: int
    borrowed: bool = False  # torchrun listens there already
    attempt: str = "0"  # it keeps its store when it restarts a job


@dataclass(frozen=True)
class RankInfo:
    """Which rank a process is, and how it finds the others."""

    rank: int = 0
    local_size: int = 1  # ranks on this node
    rendezvous: RendezvousAddress | None = None  # None: the ranks meet in `folder`
    folder: str = ""  # private to the launcher's user
    # Where a cluster's workers share a node: the ranks of those before this one, and of all others.
    ranks_before: int = 0
    other_ranks: int = 0
    shared_folder: str = ""  # of all of a server's engines, if it has several

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_size

    @property
    def sharers(self) -> int:
        """The ranks that share this node's devices."""
        return self.local_size + self.other_ranks

    @property
    def engine_address(self) -> str:
        """Of the socket between the front end and rank 0."""
        return f"ipc://{self.folder}/engine"

    @property
    def neighbours(self) -> range:
        """The ranks on this node."""
        first = self.rank - self.local_rank
        return range(first, first + self.local_size)


@dataclass(frozen=True)
class LaunchArgs:
    """What a launcher tells each of its ranks."""

    config: Config
    place: RankInfo
    weight_files: list[bytes]  # paths, to read ahead


def places(infer: InferConfig, environment: Mapping[str, str]) -> list[RankInfo]:
    """A node's ranks; or under torchrun, which runs the command once for each, just one."""
    layout = Layout.of(infer)
    if under_torchrun(environment):
        return [_from_torchrun(infer, layout, environment)]
    count = layout.world // infer.num_nodes
    rendezvous = parse_rendezvous(infer.rendezvous) if infer.rendezvous else None
    return [RankInfo(infer.node_rank * count + i, count, rendezvous) for i in range(count)]


def under_torchrun(environment: Mapping[str, str]) -> bool:
    return "TORCHELASTIC_RUN_ID" in environment


def parse_rendezvous(address: str) -> RendezvousAddress:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ChituError(f"infer.rendezvous={address} is not HOST:PORT, as in 10.0.0.1:29500")
    return RendezvousAddress(host.strip("[]"), int(port))


def _from_torchrun(infer: InferConfig, layout: Layout, environment: Mapping[str, str]) -> RankInfo:
    if infer.num_nodes > 1:
        raise ChituError("torchrun places the ranks, so leave out infer.num_nodes")
    rank, world, local_rank, local_size = (
        int(environment[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if world != layout.world:
        raise ChituError(f"torchrun started {world} ranks, and {layout} needs {layout.world}")
    if world % local_size or rank % local_size != local_rank:
        raise ChituError("torchrun must start the same number of ranks on every node")
    rendezvous = RendezvousAddress(
        environment["MASTER_ADDR"],
        int(environment["MASTER_PORT"]),
        environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        environment.get("TORCHELASTIC_RESTART_COUNT", "0"),
    )
    return RankInfo(rank, local_size, rendezvous)


def with_layout(config: Config, layout: Layout) -> Config:
    sizes: dict[str, Any] = {f"{axis}_size": size for axis, size in vars(layout).items()}
    infer = replace(config.infer, **sizes, pp_layer_partition=None)
    return replace(config, infer=infer)
