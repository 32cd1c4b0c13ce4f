"""The step loop: one queue of steps in flight. Overlap and pipeline stages only make it deeper."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from chitu.engine.crew import Crew
from chitu.protocol.messages import Output
from chitu.protocol.step import Outcome, Step
from chitu.scheduler.balancer import Balancer

Run = Callable[[Step], Outcome]


class Engine:
    """Rank 0: it plans every rank's steps, and runs its own."""

    def __init__(self, scheduler: Balancer, crew: Crew, run: Run, *, overlap: bool) -> None:
        self.scheduler = scheduler
        self._crew, self._run = crew, run
        self._depth = max(crew.ranks.layout.pp, 2 if overlap else 1)
        self._in_flight: deque[Outcome] = deque()

    def advance(self) -> list[Output]:
        """Fills the queue with steps, and waits for the earliest one."""
        while len(self._in_flight) < self._depth and (
            steps := self.scheduler.schedule(time.monotonic())
        ):
            self._crew.hand_out(steps)
            self._in_flight.append(self._run(steps[0]))
        if not self._in_flight:
            return []
        return self.scheduler.update(self._crew.results(own=self._in_flight.popleft().result()))


def on_a_thread(run: Run) -> Run:
    """Gives a CPU what a GPU has: a queue that works while the next step is planned."""
    worker = ThreadPoolExecutor(1, "runner")
    return lambda step: worker.submit(lambda: run(step).result())


def follow(crew: Crew, run: Run) -> NoReturn:
    """Every other rank. It starts a step as soon as that comes, even if the last is not done."""
    in_flight: deque[Outcome] = deque()
    while True:
        if in_flight and in_flight[0].done():
            crew.report(in_flight.popleft().result())
        elif not in_flight or crew.step_has_come():
            in_flight.append(run(crew.next_step()))
