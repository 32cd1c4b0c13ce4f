"""A deadline for an engine's next sign of life."""

import asyncio
from collections.abc import Callable

_TICKS = 10


class Watchdog:
    """Calls `on_timeout` when an answer has been due for `timeout` seconds.

    It counts ticks and reads no clock, so time that this process spends suspended (Ctrl-Z, a
    closed laptop) is not held against the engine. While nothing is due it does not tick.
    """

    def __init__(self, timeout: float, on_timeout: Callable[[], None]) -> None:
        self._interval = timeout / _TICKS
        self._on_timeout = on_timeout
        self._timer: asyncio.TimerHandle | None = None
        self._silent_ticks = 0

    def expect(self) -> None:
        """An answer is due. A deadline that is already running stays as it is."""
        if self._timer is None:
            self._silent_ticks = 0
            self._schedule()

    def heard(self) -> None:
        self._silent_ticks = 0

    def rest(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._tick)

    def _tick(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks > _TICKS:
            self._on_timeout()
        else:
            self._schedule()
