"""Another of chitu's modules as a child process."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from chitu.errors import ChituError

# MERGED chitu.utils.processes
# Another of chitu's modules as a child process.


def start_module(
    module: str, *arguments: str, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """The child imports from the same places as this process, whatever the working folder."""
    path = os.pathsep.join(entry or "." for entry in sys.path)
    command = [sys.executable, "-P", "-m", module, *arguments]
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": path}
    return subprocess.Popen(command, env=environment, **options)


def end_with_parent() -> None:
    """For a child whose standard input is a pipe, which closes however its parent ends."""

    def follow() -> None:
        while os.read(0, 1):
            pass
        for _ in range(2):  # the second does not wait for requests
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    threading.Thread(target=follow, daemon=True).start()


# MERGED chitu.utils.command
# How every command ends.


def run_command(
    command: Callable[[list[str]], None], argv: list[str], *, serves: bool = False
) -> None:
    """An error that the user can fix is one line, and a signal unwinds so that children stop.

    SIGTERM is how a command that `serves` is meant to end. Any other has not done its work.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if serves else 128 + signal.SIGTERM))
    try:
        command(argv)
    except ChituError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


# MERGED chitu.frontend.watchdog
# A deadline for an engine's next sign of life.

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


# MERGED chitu.cluster.back_off
# How long to wait before trying a worker again.

STEADY = 60.0  # seconds of health after which earlier faults are forgiven


def next_pause(pause: float, lasted: float, least: float, most: float) -> float:
    """`lasted` is how long the try after the last `pause` went well. All are seconds."""
    return least if lasted > STEADY else min(max(2 * pause, least), most)
