"""The step loop: one queue of steps in flight. Overlap and pipeline stages only make it deeper."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from chitu.engine.crew import Crew
from chitu.protocol.messages import Output
from chitu.protocol.step import Step, StepResult
from chitu.scheduler.balancer import Balancer

Run = Callable[[Step], StepResult]


class Engine:
    """Rank 0: it plans every rank's steps, and runs its own."""

    def __init__(self, scheduler: Balancer, crew: Crew, run: Run, *, overlap: bool) -> None:
        self.scheduler = scheduler
        self._crew, self._run = crew, run
        self._depth = max(crew.ranks.layout.pp, 2 if overlap else 1)
        self._worker = ThreadPoolExecutor(1, "runner") if overlap else None
        self._in_flight: deque[Callable[[], StepResult]] = deque()

    def advance(self) -> list[Output]:
        """Fills the queue with steps, and waits for the earliest one."""
        while len(self._in_flight) < self._depth and (
            steps := self.scheduler.schedule(time.monotonic())
        ):
            self._crew.hand_out(steps)
            self._in_flight.append(self._start(steps[0]))
        if not self._in_flight:
            return []
        return self.scheduler.update(self._crew.results(own=self._in_flight.popleft()()))

    def _start(self, step: Step) -> Callable[[], StepResult]:
        if self._worker:
            return self._worker.submit(self._run, step).result
        result = self._run(step)
        return lambda: result


def follow(crew: Crew, run: Run) -> NoReturn:
    """Every other rank."""
    while True:
        crew.report(run(crew.next_step()))
