"""A router's workers, the ports that they answer on, and whether they belong together."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address

import zmq

from chitu.client.link import Link
from chitu.cluster.remote import Remote
from chitu.config.roles import Role, listed_workers
from chitu.config.schema import ReplicaConfig
from chitu.protocol.cluster import WIRE_VERSION, Outputs, Stats, Welcome
from chitu.protocol.messages import Output
from chitu.sockets import Sockets, port_of

log = logging.getLogger(__name__)


class Fleet:
    def __init__(
        self,
        config: ReplicaConfig,
        on_output: Callable[[Remote, Output], None],
        on_change: Callable[[Remote], None],
    ) -> None:
        """`on_change` hears of each worker that joins or is lost."""
        router, self._splits = config.router, config.router.pd_disaggregation.enabled
        listed = listed_workers(config)
        self.roles = list(listed)
        self.workers = [Remote(r, each, config.timeout) for r in listed for each in listed[r]]
        self.mismatch = ""  # why a worker was last turned away
        self._on_output, self._on_change = on_output, on_change
        self._facts: dict[str, tuple[str, str]] = {}  # each with whose it is
        self._faults: dict[Remote, str] = {}
        self._tasks: list[asyncio.Task[None]] = []

        self._sockets, host = Sockets(config.key_file), _listening_host(self.workers)
        tokens = self._sockets.listen(
            zmq.PULL, host, router.token_port, "dp_config.router.token_port"
        )
        stats = self._sockets.listen(
            zmq.PULL, host, router.stats_port, "dp_config.router.stats_port"
        )
        self._ports = (port_of(tokens), port_of(stats))
        self._links = [
            Link(stats, Stats, self._on_stats),
            Link(tokens, Welcome | Outputs, self._on_tokens),
        ]

    def call(self, facts: dict[str, str]) -> None:
        """Workers must have the router's facts, and otherwise those of the first to join."""
        self._facts = {key: (value, "the router") for key, value in facts.items()}
        keepers = (worker.keep(self._sockets, self._ports, self._on_end) for worker in self.workers)
        self._tasks = list(map(asyncio.create_task, keepers))

    def healthy(self, role: Role) -> list[Remote]:
        return [w for w in self.workers if w.role == role and w.healthy and not w.draining]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for link in self._links:
            link.close()
            link.socket.close()

    def _find(self, session: int) -> Remote | None:
        return next((worker for worker in self.workers if worker.session == session), None)

    def _on_stats(self, stats: Stats) -> None:
        if worker := self._find(stats.session):
            worker.note(stats)

    def _on_tokens(self, message: Welcome | Outputs) -> None:
        if not (worker := self._find(message.session)):
            return
        if isinstance(message, Outputs):
            for output in worker.take(message):
                self._on_output(worker, output)
        elif difference := self._difference(worker, message):
            self.mismatch = f"the worker at {worker.address} does not belong here: {difference}"
            worker.give_up(difference)
        else:
            self._faults.pop(worker, None)
            worker.accept(message)
            self._on_change(worker)

    def _difference(self, worker: Remote, welcome: Welcome) -> str:
        if welcome.wire_version != WIRE_VERSION:
            return f"its wire version is {welcome.wire_version}, and the router's {WIRE_VERSION}"
        if welcome.disaggregates != self._splits:
            return "dp_config.router.pd_disaggregation.enabled must be as the router has it"
        theirs = welcome.ready.facts
        for key, (value, whose) in self._facts.items():
            if theirs.get(key) != value:
                return f"{key} is {theirs.get(key)} there, and {value} on {whose}"
        self._facts = {key: (value, worker.address) for key, value in theirs.items()} | self._facts
        return ""

    def _on_end(self, worker: Remote, fault: str) -> None:
        if self._faults.get(worker) != fault:  # once, not at every try
            log.info("still calling the worker at %s: %s", worker.address, fault)
        self._faults[worker] = fault
        self._on_change(worker)


def _listening_host(workers: list[Remote]) -> str:
    """Loopback, unless a worker may be elsewhere."""
    six = any(":" in worker.host for worker in workers)
    with suppress(OSError):  # a name that does not resolve yet
        found = (socket.getaddrinfo(worker.host, None) for worker in workers)
        if all(ip_address(each[4][0]).is_loopback for addresses in found for each in addresses):
            return "::1" if six else "127.0.0.1"
    return "::" if six else "0.0.0.0"
