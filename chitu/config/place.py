"""Which ranks a command starts, and where they find the others."""

from collections.abc import Mapping
from dataclasses import dataclass

from chitu.config.layout import Layout
from chitu.config.schema import Config, InferConfig
from chitu.errors import ChituError


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    borrowed: bool = False  # torchrun listens there already
    attempt: str = "0"  # it keeps its store when it restarts a job


@dataclass(frozen=True)
class Place:
    rank: int = 0
    local_size: int = 1  # ranks on this node
    rendezvous: Rendezvous | None = None  # None: the ranks meet in `folder`
    folder: str = ""  # private to the launcher's user
    # Where a cluster's workers share a node: the ranks of those before this one, and of all others.
    ranks_before: int = 0
    other_ranks: int = 0

    @property
    def local_rank(self) -> int:
        return self.rank % self.local_size

    @property
    def sharers(self) -> int:
        """The ranks that share this node's devices."""
        return self.local_size + self.other_ranks

    @property
    def neighbours(self) -> range:
        """The ranks on this node."""
        first = self.rank - self.local_rank
        return range(first, first + self.local_size)


@dataclass(frozen=True)
class Orders:
    """What a launcher tells each of its ranks."""

    config: Config
    place: Place


def places(infer: InferConfig, environment: Mapping[str, str]) -> list[Place]:
    """A node's ranks; or under torchrun, which runs the command once for each, just one."""
    layout = Layout.of(infer)
    if under_torchrun(environment):
        return [_from_torchrun(infer, layout, environment)]
    count = layout.world // infer.num_nodes
    rendezvous = parse_rendezvous(infer.rendezvous) if infer.rendezvous else None
    return [Place(infer.node_rank * count + i, count, rendezvous) for i in range(count)]


def under_torchrun(environment: Mapping[str, str]) -> bool:
    return "TORCHELASTIC_RUN_ID" in environment


def parse_rendezvous(address: str) -> Rendezvous:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ChituError(f"infer.rendezvous={address} is not HOST:PORT, as in 10.0.0.1:29500")
    return Rendezvous(host.strip("[]"), int(port))


def _from_torchrun(infer: InferConfig, layout: Layout, environment: Mapping[str, str]) -> Place:
    if infer.num_nodes > 1:
        raise ChituError("torchrun places the ranks, so leave out infer.num_nodes")
    rank, world, local_rank, local_size = (
        int(environment[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if world != layout.world:
        raise ChituError(f"torchrun started {world} ranks, and {layout} needs {layout.world}")
    if world % local_size or rank % local_size != local_rank:
        raise ChituError("torchrun must start the same number of ranks on every node")
    rendezvous = Rendezvous(
        environment["MASTER_ADDR"],
        int(environment["MASTER_PORT"]),
        environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        environment.get("TORCHELASTIC_RESTART_COUNT", "0"),
    )
    return Place(rank, local_size, rendezvous)
