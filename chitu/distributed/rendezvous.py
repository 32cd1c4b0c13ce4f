"""How ranks find each other, through a torch.distributed store, and exchange control messages."""

import logging
import socket
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import msgspec
import torch.distributed as dist
import zmq

from chitu.config.layout import RankInfo, RendezvousAddress
from chitu.errors import ChituError
from chitu.utils.machine import lasting_path
from chitu.utils.sockets import address_towards, open_socket

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Rendezvous:
    place: RankInfo
    store: dist.Store
    host: str  # this rank's address, as the others reach it


def rendezvous_with(
    rank_info: RankInfo, world: int, facts: dict[str, Any], timeout: float
) -> Rendezvous:
    """Waits for every rank, and checks that all have the same `facts`."""
    deadline, at = time.monotonic() + timeout, rank_info.rendezvous
    try:
        store = _tcp_store(at, rank_info.rank, deadline) if at else _file_store(rank_info.folder)
        store.set_timeout(timedelta(seconds=timeout))
        _check_facts(store, rank_info.rank, world, facts, deadline)
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise ChituError(
            f"rank {rank_info.rank} lost the rendezvous; see rank 0's log ({cause})"
        ) from None
    host = address_towards(at.host, at.port) if at and rank_info.local_size < world else "127.0.0.1"
    return Rendezvous(rank_info, store, host)


def _file_store(folder: str) -> dist.Store:
    """It outlives the folder, which the launcher removes once the ranks are ready.

    NCCL goes on polling the store, and a FileStore opens its path at every call.
    """
    return dist.FileStore(lasting_path(f"{folder}/store"), -1)


def _tcp_store(at: RendezvousAddress, rank: int, deadline: float) -> dist.Store:
    listener = None
    if rank == 0 and not at.borrowed:
        try:  # or the library would listen on every interface
            family = socket.getaddrinfo(at.host, at.port)[0][0]
            listener = socket.create_server((at.host, at.port), family=family).detach()
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]  # the rest repeats the address
            raise ChituError(
                f"can't listen on {at.host}:{at.port} ({cause}): infer.rendezvous "
                "takes an address of node 0, and a free port"
            ) from None
    else:
        _wait_for_listener(at, deadline)
    store = dist.TCPStore(
        at.host,
        at.port,
        is_master=listener is not None,
        wait_for_workers=False,
        master_listen_fd=listener,
    )
    return dist.PrefixStore(f"chitu {at.attempt}", store)


def _wait_for_listener(at: RendezvousAddress, deadline: float) -> None:
    log.info("waiting for rank 0 at %s:%d", at.host, at.port)
    while True:
        try:
            return socket.create_connection((at.host, at.port), timeout=5).close()
        except OSError as error:  # its name, too, may not resolve until it is up
            if time.monotonic() > deadline:
                raise ChituError(
                    f"rank 0 did not answer at {at.host}:{at.port} within "
                    f"infer.rendezvous_timeout ({error})"
                ) from None
            time.sleep(0.2)


def _check_facts(
    store: dist.Store, rank: int, world: int, facts: dict[str, Any], deadline: float
) -> None:
    def refuse(reason: str) -> NoReturn:
        store.set("refusal", reason)
        time.sleep(0.5)  # so that the others find out too, while the store is there
        raise ChituError(reason)

    if store.add(f"claims {rank}", 1) > 1:
        refuse(f"rank {rank} has joined twice: each node needs its own infer.node_rank")
    store.set(f"facts {rank}", encoded := msgspec.json.encode(facts).decode())
    ours, missing = msgspec.json.decode(encoded), list(range(world))
    while missing:
        for other in [other for other in missing if store.check([f"facts {other}"])]:
            missing.remove(other)
            theirs = msgspec.json.decode(store.get(f"facts {other}"))
            for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                refuse(
                    f"{key} is {ours.get(key)} on rank {rank} and {theirs.get(key)} on rank "
                    f"{other}: it must be the same on every node"
                )
        if store.check(["refusal"]):
            raise ChituError(store.get("refusal").decode())
        if missing and time.monotonic() > deadline:
            raise ChituError(f"ranks {missing} did not join within infer.rendezvous_timeout")
        time.sleep(0.02)


class ControlChannel:
    """Messages between rank 0 and each other rank, over ZeroMQ. Sending never blocks.

    Rank 0 can send to a rank only after it has received from it.
    """

    def __init__(self, rendezvous: Rendezvous, name: str) -> None:
        rank_info, host = rendezvous.place, rendezvous.host
        self._is_root = rank_info.rank == 0
        self._inbox: defaultdict[int, deque[bytes]] = defaultdict(deque)
        self._socket = open_socket(zmq.Context(), zmq.ROUTER if self._is_root else zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._socket.ipv6 = ":" in host
        if self._is_root:
            tcp = f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*"
            self._socket.bind(tcp if rank_info.rendezvous else f"ipc://{rank_info.folder}/{name}")
            rendezvous.store.set(name, self._socket.get_string(zmq.LAST_ENDPOINT))
        else:
            self._socket.routing_id = str(rank_info.rank).encode()
            self._socket.connect(rendezvous.store.get(name).decode())

    def send(self, message: object, to: int = 0) -> None:
        address = [str(to).encode()] if self._is_root else []
        self._socket.send_multipart([*address, msgspec.msgpack.encode(message)])

    def receive(self, kind: type[T], source: int = 0) -> T:
        while not self._inbox[source]:
            sender, data = self._next()
            self._inbox[sender].append(data)
        return msgspec.msgpack.decode(self._inbox[source].popleft(), type=kind)

    def has_message(self, source: int = 0) -> bool:
        return bool(self._inbox[source] or self._socket.poll(0))

    def drain(self, kind: Any) -> Iterator[tuple[int, Any]]:
        """Yields every message that has arrived, with its sender. It does not wait."""
        while self._socket.poll(0):
            sender, data = self._next()
            yield sender, msgspec.msgpack.decode(data, type=kind)

    def close(self) -> None:
        """Waits a moment for the last messages to leave."""
        self._socket.close(linger=500)
        self._socket.context.term()

    def _next(self) -> tuple[int, bytes]:
        *sender, data = self._socket.recv_multipart()
        return int(sender[0]) if sender else 0, data
