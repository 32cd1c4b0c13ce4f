"""Ranks find each other through a store of torch.distributed, and check that they agree."""

import logging
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import msgspec
import torch.distributed as dist

from chitu.config.place import Place, Rendezvous
from chitu.errors import ChituError
from chitu.sockets import address_towards

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Meeting:
    place: Place
    store: dist.Store
    host: str  # this rank's address, as the others reach it


def meet(place: Place, world: int, facts: dict[str, Any], seconds: float) -> Meeting:
    """Waits for every rank. All must have the same `facts`."""
    deadline, at = time.monotonic() + seconds, place.rendezvous
    try:
        if at:
            store = _tcp_store(at, place.rank, deadline)
        else:
            store = dist.FileStore(f"{place.folder}/store", -1)
        store.set_timeout(timedelta(seconds=seconds))
        _compare(store, place.rank, world, facts, deadline)
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise ChituError(
            f"rank {place.rank} lost the rendezvous; see rank 0's log ({cause})"
        ) from None
    host = address_towards(at.host, at.port) if at and place.local_size < world else "127.0.0.1"
    return Meeting(place, store, host)


def _tcp_store(at: Rendezvous, rank: int, deadline: float) -> dist.Store:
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


def _wait_for_listener(at: Rendezvous, deadline: float) -> None:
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


def _compare(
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
