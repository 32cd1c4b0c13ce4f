"""Where admitted requests go: to a local engine or, through a router, to a cluster's workers."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from chitu.config.schema import InferConfig
from chitu.frontend.errors import OverloadedError, RequestError, UnavailableError
from chitu.frontend.process import EngineProcess
from chitu.protocol.messages import (
    Abort,
    Fits,
    Flush,
    Load,
    MemoryGrant,
    MemoryNeeds,
    Notice,
    Output,
    Ready,
    Report,
    Request,
    Submit,
    Vocabulary,
)
from chitu.utils.async_socket import AsyncSocket

Receiver = Callable[[Output], None]

_WATCHDOG_TICKS = 10  # in one timeout
_MAX_PIXEL_BYTES = 2**31  # of a server's unfinished requests. A tiny file may resize to 13 MB


class Backend(ABC):
    """Every request that is not aborted gets a last Output, whatever dies or hangs."""

    def __init__(self) -> None:
        self.max_queue: int | None = None  # requests beyond its slots; only a server sets a limit
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self._receivers: dict[int, Receiver] = {}
        self._pixel_bytes: dict[int, int] = {}  # by request. Some may have ended

    @property
    @abstractmethod
    def load(self) -> Load: ...

    @property
    @abstractmethod
    def slots(self) -> int:
        """Requests that can run at once."""

    @property
    def outstanding(self) -> int:
        """The number of unfinished requests."""
        return len(self._receivers)

    @abstractmethod
    async def wait_until_fits(self) -> None: ...

    @abstractmethod
    async def wait_until_ready(self, vocabulary: Vocabulary) -> Ready: ...

    @abstractmethod
    def flush(self, owner: str) -> None:
        """Empties an owner's prefix cache. Commands keep their order, so none need wait for it."""

    def probe(self) -> float:
        """Asks an idle engine for a sign of life. Gives the seconds that an answer has been due."""
        return 0.0

    def check_alive(self) -> None:
        if self.failure is not None:
            raise UnavailableError(self.failure)

    def submit(self, requests: list[Request], receiver: Receiver) -> None:
        self.check_alive()
        self._check_room(len(requests))
        self._reserve_pixels(requests)
        if requests:
            self._receivers.update((request.id, receiver) for request in requests)
            self._start(requests)

    def abort(self, ids: list[int]) -> None:
        """Ids that have finished or were aborted before are ignored."""
        if live := [id_ for id_ in ids if self._receivers.pop(id_, None)]:
            self._stop(live)

    def close(self, reason: str = "The engine was shut down.") -> None:
        """Ends every request with an error. The first reason given is the one that stays."""
        if self.failure is not None:
            return
        self.failure = reason
        self.failed.set()
        self._disconnect()
        for id_ in list(self._receivers):
            self._deliver(Output(id=id_, finish="error", error=reason))

    @abstractmethod
    def _start(self, requests: list[Request]) -> None: ...

    @abstractmethod
    def _stop(self, ids: list[int]) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

    def _check_room(self, count: int) -> None:
        if self.max_queue is None or self.outstanding + count <= self.slots + self.max_queue:
            return
        limit = f"{self.slots + self.max_queue} choices (infer.max_reqs plus serve.max_queue)"
        if count > self.slots + self.max_queue:  # trying again would not help
            raise RequestError(f"The request has {count} choices, and the server holds {limit}.")
        raise OverloadedError(f"The queue is full: the server holds {limit}. Try again shortly.")

    def _reserve_pixels(self, requests: list[Request]) -> None:
        new = {r.id: sum(len(image.pixels) for image in r.images) for r in requests if r.images}
        if self.max_queue is None or not new:
            return
        held = {id_: size for id_, size in self._pixel_bytes.items() if id_ in self._receivers}
        if held and sum(held.values()) + sum(new.values()) > _MAX_PIXEL_BYTES:
            limit = f"{_MAX_PIXEL_BYTES / 2**30:g} GiB of resized images"
            raise OverloadedError(
                f"The queue is full: the server holds {limit}. Try again shortly."
            )
        self._pixel_bytes = held | new

    def _deliver(self, output: Output) -> None:
        if receiver := self._receivers.get(output.id):  # none if an Abort is on its way
            if output.finish:
                del self._receivers[output.id]
            receiver(output)


class EngineClient(Backend):
    """The backend for a local engine. It fails when that engine exits or stops answering."""

    def __init__(self, process: EngineProcess, config: InferConfig) -> None:
        super().__init__()
        self.on_report: Callable[[], None] = lambda: None  # after a step's outputs are delivered
        self._process, self._slots, self._load = process, config.total_slots, Load()
        self._handshake: asyncio.Queue[MemoryNeeds | Fits | Ready | None] = asyncio.Queue()
        self._socket = AsyncSocket(process.socket, Notice, self._on_notice)
        seconds = config.watchdog_timeout
        stuck = f"The engine took over {seconds:g} s for a step (infer.watchdog_timeout)."
        self._watchdog = Watchdog(seconds, lambda: self._kill(stuck))
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch_exit, args=(loop,), daemon=True).start()

    @property
    def load(self) -> Load:
        return self._load

    @property
    def slots(self) -> int:
        return self._slots

    async def wait_for_needs(self) -> MemoryNeeds:
        """An engine that shares its server asks for memory, and waits for `grant`."""
        needs = await self._handshake.get()
        self.check_alive()
        assert isinstance(needs, MemoryNeeds)
        return needs

    def grant(self, size: int) -> None:
        self.check_alive()
        self._socket.send(MemoryGrant(size))

    async def wait_until_fits(self) -> None:
        await self._handshake.get()
        self.check_alive()
        self._process.start_remaining()

    async def wait_until_ready(self, vocabulary: Vocabulary) -> Ready:
        self.check_alive()
        self._socket.send(vocabulary)
        ready = await self._handshake.get()
        self.check_alive()
        assert isinstance(ready, Ready)
        self._slots = ready.slots  # which may depend on the device
        self._process.remove_folder()
        return ready

    def flush(self, owner: str) -> None:
        self.check_alive()
        self._send(Flush(owner))

    def probe(self) -> float:
        if self._watchdog.waiting_since is None:
            self._send(Abort([]))
            return 0.0
        return time.monotonic() - self._watchdog.waiting_since

    def _start(self, requests: list[Request]) -> None:
        self._send(Submit(requests))

    def _stop(self, ids: list[int]) -> None:
        self._send(Abort(ids))

    def _disconnect(self) -> None:
        self._socket.close()
        self._watchdog.disarm()
        self._handshake.put_nowait(None)

    def _send(self, command: Submit | Abort | Flush) -> None:
        # A Report follows an Abort too, so clients that leave early can't hide a stuck engine.
        self._watchdog.arm()
        self._socket.send(command)

    def _on_notice(self, notice: Notice) -> None:
        match notice:
            case Report():
                self._load = notice.load
                for output in notice.outputs:
                    self._deliver(output)
                if self._receivers:
                    self._watchdog.feed()
                else:
                    self._watchdog.disarm()
                self.on_report()
            case _:
                self._handshake.put_nowait(notice)

    def _kill(self, reason: str) -> None:
        self.close(reason)
        self._process.kill()

    def _watch_exit(self, loop: asyncio.AbstractEventLoop) -> None:
        reason = self._process.wait() or "The engine has ended."
        with suppress(RuntimeError):  # the loop has closed: nobody is left to tell
            loop.call_soon_threadsafe(self.close, reason)


def engine_clients(processes: list[EngineProcess]) -> list[Backend]:
    return [EngineClient(process, process.config.infer) for process in processes]


class Watchdog:
    """Calls `on_timeout` when an answer has been due for `timeout` seconds.

    It counts ticks and reads no clock, so time that this process spends suspended (Ctrl-Z, a
    closed laptop) is not held against the peer. While nothing is due it does not tick.
    """

    def __init__(self, timeout: float, on_timeout: Callable[[], None]) -> None:
        self._interval = timeout / _WATCHDOG_TICKS
        self._on_timeout = on_timeout
        self._timer: asyncio.TimerHandle | None = None
        self._silent_ticks = 0
        self.waiting_since: float | None = None  # only for reports

    def arm(self) -> None:
        """An answer is due. A deadline that is already running stays as it is."""
        if self._timer is None:
            self.feed()
            self._schedule()

    def feed(self) -> None:
        """An answer came: the deadline starts again."""
        self._silent_ticks, self.waiting_since = 0, time.monotonic()

    def disarm(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.waiting_since = None

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)

    def _tick(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks > _WATCHDOG_TICKS:
            self._on_timeout()
        else:
            self._schedule()
