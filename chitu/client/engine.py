"""One engine as the front sees it: the requests that it holds, its load, and whether it lives."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from chitu.client.errors import OverloadedError, RequestError, UnavailableError
from chitu.client.link import Link
from chitu.client.process import EngineProcess
from chitu.client.watchdog import Watchdog
from chitu.protocol.messages import (
    Abort,
    Fits,
    Flush,
    Load,
    Notice,
    Output,
    Ready,
    Report,
    Request,
    Submit,
    Vocabulary,
)

Receiver = Callable[[Output], None]


class Engine:
    """Every request that is not aborted gets a last Output, even if the engine dies or hangs."""

    def __init__(self, process: EngineProcess, watchdog_timeout: float) -> None:
        self.load = Load()
        self.capacity: int | None = None  # of unfinished requests; only a server sets one
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self._process = process
        self._receivers: dict[int, Receiver] = {}
        self._handshake: asyncio.Queue[Fits | Ready | None] = asyncio.Queue()
        self._link = Link(process.socket, self._on_notice)
        stuck = f"The engine took over {watchdog_timeout:g} s for a step (infer.watchdog_timeout)."
        self._watchdog = Watchdog(watchdog_timeout, lambda: self._give_up(stuck))
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch_exit, args=(loop,), daemon=True).start()

    @property
    def outstanding(self) -> int:
        """The number of unfinished requests."""
        return len(self._receivers)

    async def wait_until_fits(self) -> None:
        await self._handshake.get()
        self.check_alive()
        self._process.start_remaining()

    async def wait_until_ready(self, vocabulary: Vocabulary) -> Ready:
        self.check_alive()
        self._link.send(vocabulary)
        ready = await self._handshake.get()
        self.check_alive()
        assert isinstance(ready, Ready)
        self._process.remove_folder()
        return ready

    def check_alive(self) -> None:
        if self.failure is not None:
            raise UnavailableError(self.failure)

    def submit(self, requests: list[Request], receiver: Receiver) -> None:
        self.check_alive()
        self._check_room(len(requests))
        if requests:
            self._receivers.update((request.id, receiver) for request in requests)
            self._ask(Submit(requests))

    def abort(self, ids: list[int]) -> None:
        """Ids that have finished or were aborted before are passed over."""
        if live := [id_ for id_ in ids if self._receivers.pop(id_, None)]:
            self._ask(Abort(live))

    def flush(self) -> None:
        """Empties the prefix cache. Commands keep their order, so there is no need to wait."""
        self.check_alive()
        self._ask(Flush())

    def close(self, reason: str = "The engine was shut down.") -> None:
        """Ends every request with an error. The first reason given is the one that stays."""
        if self.failure is not None:
            return
        self.failure = reason
        self.failed.set()
        self._link.close()
        self._watchdog.rest()
        self._handshake.put_nowait(None)
        for id_ in list(self._receivers):
            self._deliver(Output(id=id_, finish="error", error=reason))

    def _check_room(self, count: int) -> None:
        if self.capacity is None or self.outstanding + count <= self.capacity:
            return
        limit = f"{self.capacity} choices (infer.max_reqs plus serve.max_queue)"
        if count > self.capacity:  # trying again would not help
            raise RequestError(f"The request has {count} choices, and the server holds {limit}.")
        raise OverloadedError(f"The queue is full: the server holds {limit}. Try again shortly.")

    def _ask(self, command: Submit | Abort | Flush) -> None:
        # An Abort is owed a Report too, so clients that give up early can't hide a stuck engine.
        self._watchdog.expect()
        self._link.send(command)

    def _on_notice(self, notice: Notice) -> None:
        match notice:
            case Report():
                self.load = notice.load
                for output in notice.outputs:
                    self._deliver(output)
                if self._receivers:
                    self._watchdog.heard()
                else:
                    self._watchdog.rest()
            case _:
                self._handshake.put_nowait(notice)

    def _deliver(self, output: Output) -> None:
        if receiver := self._receivers.get(output.id):  # none if an Abort is on its way
            if output.finish:
                del self._receivers[output.id]
            receiver(output)

    def _give_up(self, reason: str) -> None:
        self.close(reason)
        self._process.kill()

    def _watch_exit(self, loop: asyncio.AbstractEventLoop) -> None:
        reason = self._process.wait() or "The engine has ended."
        with suppress(RuntimeError):  # the loop has closed: nobody is left to tell
            loop.call_soon_threadsafe(self.close, reason)
