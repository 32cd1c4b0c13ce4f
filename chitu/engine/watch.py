"""Ranks watch each other, so that when one ends or freezes, all end and say why."""

import threading
import time
from collections.abc import Callable
from typing import NoReturn

from chitu.distributed.star import Star

SILENCE = 10.0  # seconds without a beat, at most
TICKS = 20


class Watch:
    """Rank 0 and each of the others exchange beats: None while it lives, and then its last word.

    Silence is counted in ticks, so time that the whole job spends suspended is not held against
    anyone.
    """

    def __init__(self, end: Callable[[str], NoReturn]) -> None:
        """`end` takes a fault, or "" if the job is simply over."""
        self._end = end
        self._lock = threading.Lock()  # for the socket
        self._star: Star | None = None
        self._silent: dict[int, int] = {}  # ticks, by rank

    def start(self, star: Star, rank: int, world: int, watchdog_timeout: float) -> None:
        self._star, self._silent = star, dict.fromkeys([0] if rank else range(1, world), 0)
        seconds = min(SILENCE, watchdog_timeout / 2)  # before the front, which can't name the rank
        threading.Thread(target=self._keep, args=(seconds,), daemon=True).start()

    def stop(self, last_word: str | None) -> None:
        with self._lock:
            if star := self._star:
                for rank in self._silent:
                    star.send(last_word, rank)
                star.close()
            self._star = None

    def _keep(self, seconds: float) -> None:
        while (verdict := self._tick(seconds)) is None:
            time.sleep(seconds / TICKS)
        self._end(verdict)

    def _tick(self, seconds: float) -> str | None:
        with self._lock:
            if not (star := self._star):
                return None
            for rank, last_word in star.arrivals(str | None):
                if last_word is not None:
                    return str(last_word)
                self._silent[rank] = 0
            for rank in self._silent:
                star.send(None, rank)
                self._silent[rank] += 1
                if self._silent[rank] > TICKS:
                    return f"Rank {rank} is dead, frozen or cut off: no word for {seconds:g} s."
        return None
