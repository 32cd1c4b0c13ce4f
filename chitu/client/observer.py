"""The times of each choice, for whoever keeps metrics."""

import time
from collections.abc import Sequence
from typing import Protocol


class Observer(Protocol):
    """Called for each choice, on the event loop and on the path of every token."""

    def queued(self, seconds: float, /) -> None: ...

    def first_token(self, seconds_since_submit: float, /) -> None: ...

    def next_tokens(self, seconds_since_last: float, count: int, /) -> None: ...

    def finished(self, seconds_since_submit: float, reason: str, /) -> None:
        """`reason` is `stop`, `length`, `tool_calls`, `abort` or `error`."""


class Stopwatch:
    """Times one choice from its submission, and tells the observers."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._start = self._last = time.monotonic()
        self.queued = 0.0
        self.first_token: float | None = None
        self.total = 0.0
        self.reason = ""

    def waited(self, seconds: float) -> None:
        self.queued = seconds
        for observer in self._observers:
            observer.queued(seconds)

    def tokens(self, count: int, now: float) -> None:
        if self.first_token is None:
            self.first_token = now - self._start
            for observer in self._observers:
                observer.first_token(self.first_token)
        else:
            for observer in self._observers:
                observer.next_tokens(now - self._last, count)
        self._last = now

    def stop(self, reason: str) -> None:
        self.total, self.reason = time.monotonic() - self._start, reason
        for observer in self._observers:
            observer.finished(self.total, reason)
