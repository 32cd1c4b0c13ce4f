"""An event loop on a thread of its own, for callers that block."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

import uvloop

from chitu.client.errors import UnavailableError

T = TypeVar("T")


class BackgroundLoop:
    """Works whether or not the caller is inside a loop, as a notebook is.

    A caller that stops waiting, by Ctrl-C or otherwise, cancels what it was waiting for.
    """

    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="chitu", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():
            work.close()
            raise UnavailableError("This LLM has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        queue: SimpleQueue[tuple[T] | None] = SimpleQueue()

        async def pump() -> None:
            async for item in items:
                queue.put((item,))

        future = asyncio.run_coroutine_threadsafe(pump(), self._loop)
        future.add_done_callback(lambda _: queue.put(None))
        try:
            while entry := queue.get():
                yield entry[0]
            future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        self._loop.run_forever()
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._loop.close()
