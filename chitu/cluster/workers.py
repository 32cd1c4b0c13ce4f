"""A router's workers, the ports that they answer on, and whether they belong together."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from ipaddress import ip_address
from itertools import count
from typing import NoReturn

import zmq
from msgspec.structs import asdict, replace

from chitu.config.rules import Role, listed_workers
from chitu.config.schema import Address, ReplicaConfig
from chitu.protocol.messages import (
    WIRE_VERSION,
    Abort,
    Flush,
    Hello,
    Load,
    Order,
    Output,
    Outputs,
    Stats,
    Submit,
    Welcome,
)
from chitu.utils.processes import Watchdog, next_pause
from chitu.utils.sockets import WILDCARDS, Link, Sockets, address, address_towards, port_of, send

# MERGED chitu.cluster.remote
# One worker as its router sees it: the session with it, its health, and calling it again.

log = logging.getLogger(__name__)

# A worker that listens on localhost does so in IPv4, whatever else the name resolves to.
ON_THIS_MACHINE = WILDCARDS | {"localhost": "127.0.0.1"}
LEVELS = {"running": 0, "waiting": 0, "cache_usage": 0}  # a Load's other fields only grow
BEATS = 10  # in a timeout
LONGEST_BACK_OFF = 10.0  # seconds


class WorkerClient:
    def __init__(self, role: Role, where: Address, seconds: float) -> None:
        self.role, self.where, self._seconds = role, where, seconds
        self.host = ON_THIS_MACHINE.get(where.host.lower(), where.host)
        self.address = address(self.host, where.port)
        self.welcome: Welcome | None = None  # the latest that was accepted
        self.healthy = self.draining = False
        self.session = 0
        self.legs: dict[int, int] = {}  # the requests that it works on, and their tokens
        self._reported, self._earlier = Load(), Load()  # by this process, and by those before it
        self._orders: zmq.Socket[bytes] | None = None
        self._sent, self._received = count(), count()
        self._fault: asyncio.Future[str] = asyncio.Future()
        self._watchdog = Watchdog(seconds, lambda: self.give_up(f"no answer for {seconds:g} s"))

    @property
    def load(self) -> Load:
        return total([self._earlier, self._reported])

    def order(self, command: Submit | Abort | Flush | None) -> None:
        if self.healthy and self._orders:
            send(self._orders, Order(self.session, next(self._sent), command))

    def accept(self, welcome: Welcome) -> None:
        if self.welcome and self.welcome.pid != welcome.pid:
            self._earlier, self._reported = self.load, Load()
        self.welcome, self.healthy, self.draining = welcome, True, False
        self._watchdog.heard()
        log.info("%s worker %s has joined", self.role, self.address)

    def take(self, message: Outputs) -> list[Output]:
        if message.number != next(self._received):
            self.give_up("some of its tokens were lost")
        self._watchdog.heard()
        return message.outputs if self.healthy else []

    def note(self, stats: Stats) -> None:
        if self.healthy:
            self._reported, self.draining = stats.load, stats.draining

    def give_up(self, fault: str) -> None:
        if self.healthy:
            log.warning("%s worker %s is lost: %s", self.role, self.address, fault)
        self.healthy, self.session, self._reported = False, 0, replace(self._reported, **LEVELS)
        if not self._fault.done():
            self._fault.set_result(fault)

    async def keep(
        self,
        sockets: Sockets,
        ports: tuple[int, int],
        on_end: Callable[["WorkerClient", str], None],
    ) -> NoReturn:
        """Calls it for ever. A greeting waits for its worker, so only quick faults need a pause."""
        pause = 0.0
        while True:
            began = time.monotonic()
            try:
                own_host = await asyncio.to_thread(address_towards, self.host, self.where.port)
                with sockets.call(zmq.PUSH, self.host, self.where.port) as orders:
                    fault = await self._hold_session(
                        orders, Hello(time.time_ns(), own_host, *ports)
                    )
            except (OSError, zmq.ZMQError) as error:
                fault = f"it can't be reached ({error})"
            on_end(self, fault)
            lasted = time.monotonic() - began
            pause = next_pause(pause, lasted, 0.05, LONGEST_BACK_OFF)
            await asyncio.sleep(pause - lasted)

    async def _hold_session(self, orders: zmq.Socket[bytes], hello: Hello) -> str:
        self._orders, self.session, self._fault = orders, hello.session, asyncio.Future()
        self._sent, self._received = count(), count()
        cut = "the connection was closed, as it is when a worker ends or has another key"
        with (
            orders.get_monitor_socket(
                zmq.EVENT_DISCONNECTED, f"inproc://{id(self)}-{self.session}"
            ) as events,
            closing(Link(events, None, lambda _: self.give_up(cut))),
        ):
            send(orders, hello)
            self._watchdog.expect()
            try:
                while not self._fault.done():
                    await asyncio.wait([self._fault], timeout=self._seconds / BEATS)
                    self.order(None)
            finally:
                self._watchdog.rest()
                self._orders = None
                orders.disable_monitor()
        return self._fault.result()


def total(loads: list[Load]) -> Load:
    return Load(**{key: sum(getattr(load, key) for load in loads) for key in asdict(loads[0])})


# MERGED chitu.cluster.fleet
# A router's workers, the ports that they answer on, and whether they belong together.


class WorkerPool:
    def __init__(
        self,
        config: ReplicaConfig,
        on_output: Callable[[WorkerClient, Output], None],
        on_change: Callable[[WorkerClient], None],
    ) -> None:
        """`on_change` hears of each worker that joins or is lost."""
        router, self._splits = config.router, config.router.pd_disaggregation.enabled
        listed = listed_workers(config)
        self.roles = list(listed)
        self.workers = [WorkerClient(r, each, config.timeout) for r in listed for each in listed[r]]
        self.mismatch = ""  # why a worker was last turned away
        self._on_output, self._on_change = on_output, on_change
        self._facts: dict[str, tuple[str, str]] = {}  # each with whose it is
        self._faults: dict[WorkerClient, str] = {}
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

    def healthy(self, role: Role) -> list[WorkerClient]:
        return [w for w in self.workers if w.role == role and w.healthy and not w.draining]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for link in self._links:
            link.close()
            link.socket.close()

    def _find(self, session: int) -> WorkerClient | None:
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

    def _difference(self, worker: WorkerClient, welcome: Welcome) -> str:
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

    def _on_end(self, worker: WorkerClient, fault: str) -> None:
        if self._faults.get(worker) != fault:  # once, not at every try
            log.info("still calling the worker at %s: %s", worker.address, fault)
        self._faults[worker] = fault
        self._on_change(worker)


def _listening_host(workers: list[WorkerClient]) -> str:
    """Loopback, unless a worker may be elsewhere."""
    six = any(":" in worker.host for worker in workers)
    with suppress(OSError):  # a name that does not resolve yet
        found = (socket.getaddrinfo(worker.host, None) for worker in workers)
        if all(ip_address(each[4][0]).is_loopback for addresses in found for each in addresses):
            return "::1" if six else "127.0.0.1"
    return "::" if six else "0.0.0.0"
