"""The batches that wait because the disk can't be written, which is why this is in memory."""

import time
from dataclasses import dataclass

from chitu.server.batches.records import Problem

FIRST_SECONDS, MAX_SECONDS = 1.0, 16.0


@dataclass(frozen=True)
class _Pause:
    cause: Problem
    seconds: float
    until: float


class Pauses:
    def __init__(self) -> None:
        self._by_id: dict[str, _Pause] = {}

    def extend(self, id_: str, error: OSError) -> None:
        """Begins a pause, or makes it twice as long as the last."""
        last = self._by_id.get(id_)
        seconds = min(2 * last.seconds, MAX_SECONDS) if last else FIRST_SECONDS
        message = (
            f"The batch is paused, as the server can't write to serve.storage_dir: "
            f"{error.strerror}. It goes on by itself once the folder can be written."
        )
        cause = Problem("storage_unavailable", message)
        self._by_id[id_] = _Pause(cause, seconds, time.monotonic() + seconds)

    def end(self, id_: str) -> None:
        """If one pause ends there is room again, and the others only wait for their turn."""
        if id_ in self._by_id:
            self._by_id.clear()

    def cause(self, id_: str) -> Problem | None:
        pause = self._by_id.get(id_)
        return pause.cause if pause else None

    def is_due(self, id_: str) -> bool:
        pause = self._by_id.get(id_)
        return pause is None or pause.until <= time.monotonic()
