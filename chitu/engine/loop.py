"""The step loop: one queue of steps in flight, one deep without overlap and two deep with it."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from chitu.protocol.messages import Output
from chitu.protocol.step import Step, StepResult
from chitu.scheduler.scheduler import Scheduler


class Engine:
    def __init__(
        self, scheduler: Scheduler, run: Callable[[Step], StepResult], *, overlap: bool
    ) -> None:
        self.scheduler = scheduler
        self._run = run
        self._depth = 2 if overlap else 1
        self._worker = ThreadPoolExecutor(1, "runner") if overlap else None
        self._in_flight: deque[Callable[[], StepResult]] = deque()

    def advance(self) -> list[Output]:
        """Fills the queue with steps, and waits for the earliest one."""
        while len(self._in_flight) < self._depth and (
            step := self.scheduler.schedule(time.monotonic())
        ):
            run = partial(self._run, step)
            self._in_flight.append(self._worker.submit(run).result if self._worker else run)
        return self.scheduler.update(self._in_flight.popleft()()) if self._in_flight else []
