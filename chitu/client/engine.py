"""One engine as the front sees it: the requests that it holds, its load, and whether it lives."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from chitu.client.backend import Backend
from chitu.client.link import Link
from chitu.client.process import EngineProcess
from chitu.client.watchdog import Watchdog
from chitu.config.schema import InferConfig
from chitu.protocol.messages import (
    Abort,
    Fits,
    Flush,
    Load,
    Notice,
    Ready,
    Report,
    Request,
    Submit,
    Vocabulary,
)


class Engine(Backend):
    def __init__(self, process: EngineProcess, config: InferConfig) -> None:
        super().__init__()
        self.on_report: Callable[[], None] = lambda: None  # once its outputs are delivered
        self._process, self._seats, self._load = process, config.max_reqs, Load()
        self._handshake: asyncio.Queue[Fits | Ready | None] = asyncio.Queue()
        self._link = Link(process.socket, Notice, self._on_notice)
        seconds = config.watchdog_timeout
        stuck = f"The engine took over {seconds:g} s for a step (infer.watchdog_timeout)."
        self._watchdog = Watchdog(seconds, lambda: self._give_up(stuck))
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch_exit, args=(loop,), daemon=True).start()

    @property
    def load(self) -> Load:
        return self._load

    @property
    def seats(self) -> int:
        return self._seats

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

    def flush(self, owner: str) -> None:
        self.check_alive()
        self._ask(Flush(owner))

    def _start(self, requests: list[Request]) -> None:
        self._ask(Submit(requests))

    def _stop(self, ids: list[int]) -> None:
        self._ask(Abort(ids))

    def _disconnect(self) -> None:
        self._link.close()
        self._watchdog.rest()
        self._handshake.put_nowait(None)

    def _ask(self, command: Submit | Abort | Flush) -> None:
        # An Abort is owed a Report too, so clients that give up early can't hide a stuck engine.
        self._watchdog.expect()
        self._link.send(command)

    def _on_notice(self, notice: Notice) -> None:
        match notice:
            case Report():
                self._load = notice.load
                for output in notice.outputs:
                    self._deliver(output)
                if self._receivers:
                    self._watchdog.heard()
                else:
                    self._watchdog.rest()
                self.on_report()
            case _:
                self._handshake.put_nowait(notice)

    def _give_up(self, reason: str) -> None:
        self.close(reason)
        self._process.kill()

    def _watch_exit(self, loop: asyncio.AbstractEventLoop) -> None:
        reason = self._process.wait() or "The engine has ended."
        with suppress(RuntimeError):  # the loop has closed: nobody is left to tell
            loop.call_soon_threadsafe(self.close, reason)
