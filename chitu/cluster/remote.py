"""One worker as its router sees it: the session with it, its health, and calling it again."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing
from itertools import count
from typing import NoReturn

import zmq
from msgspec.structs import asdict, replace

from chitu.client.link import Link, send
from chitu.client.watchdog import Watchdog
from chitu.cluster.back_off import next_pause
from chitu.config.roles import Role
from chitu.config.schema import Address
from chitu.protocol.cluster import Hello, Order, Outputs, Stats, Welcome
from chitu.protocol.messages import Abort, Flush, Load, Output, Submit
from chitu.sockets import WILDCARDS, Sockets, address, address_towards

log = logging.getLogger(__name__)

# A worker that listens on localhost does so in IPv4, whatever else the name resolves to.
ON_THIS_MACHINE = WILDCARDS | {"localhost": "127.0.0.1"}
LEVELS = {"running": 0, "waiting": 0, "cache_usage": 0}  # a Load's other fields only grow
BEATS = 10  # in a timeout
LONGEST_BACK_OFF = 10.0  # seconds


class Remote:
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
        self, sockets: Sockets, ports: tuple[int, int], on_end: Callable[["Remote", str], None]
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
