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
        self._in_flight: deque[tuple[list[Step], Outcome]] = deque()
        self._latest: list[Step] = []
        self.phases = dict.fromkeys(("plan", "start", "wait", "update"), 0.0)  # seconds, in total

    @property
    def has_stepped(self) -> bool:
        """Whether the last advance computed anything."""
        return any(step.seats for step in self._latest)

    @property
    def pause(self) -> float | None:
        """Seconds that it may wait for commands before it advances. None is for ever."""
        if self.scheduler.idle:
            return None
        if not self._latest:  # it only keeps parcels, but the front should hear that it lives
            return 0.2
        coming = any(step.seats for steps, _ in self._in_flight for step in steps)
        return 0 if self.has_stepped or coming else 0.001  # it is polling fetches

    def advance(self) -> list[Output]:
        """Fills the queue with steps, and waits for the earliest one."""
        self._lap = time.monotonic()
        while len(self._in_flight) < self._depth and (steps := self.scheduler.schedule(self._lap)):
            self._crew.hand_out(steps)
            self._spent("plan")
            self._in_flight.append((steps, self._run(steps[0])))
            self._spent("start")
        if not self._in_flight:
            self._latest = []
            return []
        self._latest, outcome = self._in_flight.popleft()
        results = self._crew.results(self._latest, own=outcome.result())
        self._spent("wait")
        outputs = self.scheduler.update(results)
        self._spent("update")
        return outputs

    def _spent(self, phase: str) -> None:
        began, self._lap = self._lap, time.monotonic()
        self.phases[phase] += self._lap - began


def on_a_thread(run: Run) -> Run:
    """Gives a CPU what a GPU has: a queue that works while the next step is planned."""
    worker = ThreadPoolExecutor(1, "runner")
    return lambda step: worker.submit(lambda: run(step).result())


def follow(crew: Crew, run: Run) -> NoReturn:
    """Every other rank. It starts a step as soon as that comes, even if the last is not done."""
    in_flight: deque[tuple[Step, Outcome]] = deque()
    while True:
        if in_flight and in_flight[0][1].done():
            step, outcome = in_flight.popleft()
            crew.report(step, outcome.result())
        elif not in_flight or crew.step_has_come():
            in_flight.append((step := crew.next_step(), run(step)))
