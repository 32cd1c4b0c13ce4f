"""What a front sends its requests to: an engine of its own, or a router's workers."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from chitu.client.errors import OverloadedError, RequestError, UnavailableError
from chitu.protocol.messages import Load, Output, Ready, Request, Vocabulary

Receiver = Callable[[Output], None]


class Backend(ABC):
    """Every request that is not aborted gets a last Output, whatever dies or hangs."""

    def __init__(self) -> None:
        self.max_queue: int | None = None  # requests beyond its seats; only a server sets a limit
        self.failure: str | None = None
        self.failed = asyncio.Event()
        self._receivers: dict[int, Receiver] = {}

    @property
    @abstractmethod
    def load(self) -> Load: ...

    @property
    @abstractmethod
    def seats(self) -> int:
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

    def check_alive(self) -> None:
        if self.failure is not None:
            raise UnavailableError(self.failure)

    def submit(self, requests: list[Request], receiver: Receiver) -> None:
        self.check_alive()
        self._check_room(len(requests))
        if requests:
            self._receivers.update((request.id, receiver) for request in requests)
            self._start(requests)

    def abort(self, ids: list[int]) -> None:
        """Ids that have finished or were aborted before are passed over."""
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
        if self.max_queue is None or self.outstanding + count <= self.seats + self.max_queue:
            return
        limit = f"{self.seats + self.max_queue} choices (infer.max_reqs plus serve.max_queue)"
        if count > self.seats + self.max_queue:  # trying again would not help
            raise RequestError(f"The request has {count} choices, and the server holds {limit}.")
        raise OverloadedError(f"The queue is full: the server holds {limit}. Try again shortly.")

    def _deliver(self, output: Output) -> None:
        if receiver := self._receivers.get(output.id):  # none if an Abort is on its way
            if output.finish:
                del self._receivers[output.id]
            receiver(output)
