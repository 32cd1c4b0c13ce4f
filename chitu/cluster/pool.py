"""The router's connections to its workers: sessions, heartbeats and reconnection."""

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
from chitu.frontend.backend import Watchdog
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
from chitu.utils.async_socket import AsyncSocket
from chitu.utils.processes import backoff
from chitu.utils.sockets import (
    WILDCARDS,
    Sockets,
    address,
    address_towards,
    port_of,
    send,
)

log = logging.getLogger(__name__)

# A worker that listens on localhost does so in IPv4, whatever else the name resolves to.
_LOOPBACK = WILDCARDS | {"localhost": "127.0.0.1"}
_ZERO_GAUGES = {"running": 0, "waiting": 0, "cache_usage": 0}  # the rest are counters
_HEARTBEATS_PER_TIMEOUT = 10
_LONGEST_RETRY_DELAY = 10.0  # seconds


class WorkerClient:
    """One worker, as its router sees it."""

    def __init__(self, role: Role, spec: Address, timeout: float) -> None:
        self.role, self.spec, self._timeout = role, spec, timeout
        self.host = _LOOPBACK.get(spec.host.lower(), spec.host)
        self.address = address(self.host, spec.port)
        self.welcome: Welcome | None = None  # the latest that was accepted
        self.healthy = self.draining = False
        self.session = 0
        self.running: dict[int, int] = {}  # the token count of each attempt, by its id
        self._reported, self._earlier = Load(), Load()  # by this process, and by those before it
        self._commands: zmq.Socket[bytes] | None = None
        self._sent, self._received = count(), count()
        self._error: asyncio.Future[str] = asyncio.Future()
        self._watchdog = Watchdog(timeout, lambda: self.disconnect(f"no answer for {timeout:g} s"))

    @property
    def load(self) -> Load:
        return sum_loads([self._earlier, self._reported])

    def status(self) -> dict[str, str | int | bool | None]:
        return {
            "address": self.address,
            "role": self.role,
            "pid": self.welcome.pid if self.welcome else None,
            "healthy": self.healthy and not self.draining,
            "running": len(self.running),
        }

    def send(self, command: Submit | Abort | Flush | None) -> None:
        if self.healthy and self._commands:
            send(self._commands, Order(self.session, next(self._sent), command))

    def accept(self, welcome: Welcome) -> None:
        if self.welcome and self.welcome.pid != welcome.pid:
            self._earlier, self._reported = self.load, Load()
        self.welcome, self.healthy, self.draining = welcome, True, False
        self._watchdog.feed()
        log.info("%s worker %s has joined", self.role, self.address)

    def on_outputs(self, message: Outputs) -> list[Output]:
        if message.number != next(self._received):
            self.disconnect("some of its tokens were lost")
        self._watchdog.feed()
        return message.outputs if self.healthy else []

    def on_stats(self, stats: Stats) -> None:
        if self.healthy:
            self._reported, self.draining = stats.load, stats.draining

    def disconnect(self, error: str) -> None:
        if self.healthy:
            log.warning("%s worker %s is lost: %s", self.role, self.address, error)
        self.healthy, self.session = False, 0
        self._reported = replace(self._reported, **_ZERO_GAUGES)
        if not self._error.done():
            self._error.set_result(error)

    async def stay_connected(
        self,
        sockets: Sockets,
        ports: tuple[int, int],
        on_disconnect: Callable[["WorkerClient", str], None],
    ) -> NoReturn:
        """Reconnects for ever. A Hello waits for its worker, so only quick failures back off."""
        delay = 0.0
        while True:
            started = time.monotonic()
            try:
                own_host = await asyncio.to_thread(address_towards, self.host, self.spec.port)
                with sockets.call(zmq.PUSH, self.host, self.spec.port) as commands:
                    hello = Hello(time.time_ns(), own_host, *ports)
                    error = await self._run_session(commands, hello)
            except (OSError, zmq.ZMQError) as cause:
                error = f"it can't be reached ({cause})"
            on_disconnect(self, error)
            uptime = time.monotonic() - started
            delay = backoff(delay, uptime, 0.05, _LONGEST_RETRY_DELAY)
            await asyncio.sleep(delay - uptime)

    async def _run_session(self, commands: zmq.Socket[bytes], hello: Hello) -> str:
        self._commands, self.session, self._error = commands, hello.session, asyncio.Future()
        self._sent, self._received = count(), count()
        closed = "the connection was closed, as it is when a worker ends or has another key"
        with (
            commands.get_monitor_socket(
                zmq.EVENT_DISCONNECTED, f"inproc://{id(self)}-{self.session}"
            ) as events,
            closing(AsyncSocket(events, None, lambda _: self.disconnect(closed))),
        ):
            send(commands, hello)
            self._watchdog.arm()
            interval = self._timeout / _HEARTBEATS_PER_TIMEOUT
            try:
                while not self._error.done():
                    await asyncio.wait([self._error], timeout=interval)
                    self.send(None)  # a heartbeat
            finally:
                self._watchdog.disarm()
                self._commands = None
                commands.disable_monitor()
        return self._error.result()


def sum_loads(loads: list[Load]) -> Load:
    return Load(**{key: sum(getattr(load, key) for load in loads) for key in asdict(loads[0])})


class WorkerPool:
    """All of a router's workers, and the two sockets on which they send outputs and stats."""

    def __init__(
        self,
        config: ReplicaConfig,
        on_output: Callable[[WorkerClient, Output], None],
        on_change: Callable[[WorkerClient], None],
    ) -> None:
        """`on_change` is called for each worker that joins or is lost."""
        router, self._disaggregated = config.router, config.router.pd_disaggregation.enabled
        listed = listed_workers(config)
        self.roles = list(listed)
        self.workers = [WorkerClient(r, each, config.timeout) for r in listed for each in listed[r]]
        self.mismatch = ""  # why a worker was last rejected
        self._on_output, self._on_change = on_output, on_change
        self._facts: dict[str, tuple[str, str]] = {}  # each value, and who stated it
        self._last_errors: dict[WorkerClient, str] = {}
        self._tasks: list[asyncio.Task[None]] = []

        self._sockets, host = Sockets(config.key_file), _listening_host(self.workers)
        tokens = self._sockets.listen(
            zmq.PULL, host, router.token_port, "dp_config.router.token_port"
        )
        stats = self._sockets.listen(
            zmq.PULL, host, router.stats_port, "dp_config.router.stats_port"
        )
        self._ports = (port_of(tokens), port_of(stats))
        self._readers = [
            AsyncSocket(stats, Stats, self._on_stats),
            AsyncSocket(tokens, Welcome | Outputs, self._on_tokens),
        ]

    def connect(self, facts: dict[str, str]) -> None:
        """Workers must have the router's facts, and otherwise those of the first to join."""
        self._facts = {key: (value, "the router") for key, value in facts.items()}
        loops = (
            worker.stay_connected(self._sockets, self._ports, self._on_disconnect)
            for worker in self.workers
        )
        self._tasks = list(map(asyncio.create_task, loops))

    def healthy(self, role: Role) -> list[WorkerClient]:
        return [w for w in self.workers if w.role == role and w.healthy and not w.draining]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for reader in self._readers:
            reader.close()
            reader.socket.close()

    def _find(self, session: int) -> WorkerClient | None:
        return next((worker for worker in self.workers if worker.session == session), None)

    def _on_stats(self, stats: Stats) -> None:
        if worker := self._find(stats.session):
            worker.on_stats(stats)

    def _on_tokens(self, message: Welcome | Outputs) -> None:
        if not (worker := self._find(message.session)):
            return
        if isinstance(message, Outputs):
            for output in worker.on_outputs(message):
                self._on_output(worker, output)
        elif difference := self._find_mismatch(worker, message):
            self.mismatch = f"the worker at {worker.address} does not belong here: {difference}"
            worker.disconnect(difference)
        else:
            self._last_errors.pop(worker, None)
            worker.accept(message)
            self._on_change(worker)

    def _find_mismatch(self, worker: WorkerClient, welcome: Welcome) -> str:
        if welcome.wire_version != WIRE_VERSION:
            return f"its wire version is {welcome.wire_version}, and the router's {WIRE_VERSION}"
        if welcome.disaggregates != self._disaggregated:
            return "dp_config.router.pd_disaggregation.enabled must be as the router has it"
        theirs = welcome.ready.facts
        for key, (value, source) in self._facts.items():
            if theirs.get(key) != value:
                return f"{key} is {theirs.get(key)} there, and {value} on {source}"
        self._facts = {key: (value, worker.address) for key, value in theirs.items()} | self._facts
        return ""

    def _on_disconnect(self, worker: WorkerClient, error: str) -> None:
        if self._last_errors.get(worker) != error:  # once, not at every try
            log.info("still connecting to the worker at %s: %s", worker.address, error)
        self._last_errors[worker] = error
        self._on_change(worker)


def _listening_host(workers: list[WorkerClient]) -> str:
    """Loopback, unless a worker may be elsewhere."""
    ipv6 = any(":" in worker.host for worker in workers)
    with suppress(OSError):  # a name that does not resolve yet
        found = (socket.getaddrinfo(worker.host, None) for worker in workers)
        if all(ip_address(each[4][0]).is_loopback for addresses in found for each in addresses):
            return "::1" if ipv6 else "127.0.0.1"
    return "::" if ipv6 else "0.0.0.0"
