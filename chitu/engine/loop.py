"""The step loop: one queue of steps in flight. Overlap and pipeline stages only make it deeper."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from chitu.engine.crew import Crew
from chitu.engine.phases import Phases, TracedPhases
from chitu.protocol.messages import Output
from chitu.protocol.step import Outcome, Step
from chitu.runner.trace import Trace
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
        self.phases = Phases()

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
        (phases := self.phases).begin()
        while len(self._in_flight) < self._depth and (steps := self.scheduler.schedule(phases.lap)):
            self._crew.hand_out(steps)
            phases.end("plan", steps)
            self._in_flight.append((steps, self._run(steps[0])))
            phases.end("start", steps)
        if not self._in_flight:
            self._latest = []
            return []
        self._latest, outcome = self._in_flight.popleft()
        results = self._crew.results(self._latest, own=outcome.result())
        phases.end("wait", self._latest)
        outputs = self.scheduler.update(results)
        phases.end("update", self._latest)
        return outputs

    def report_to(self, trace: Trace) -> None:
        self.phases, self._run = TracedPhases(trace.file), trace.of(self._run)


class _OnAThread:
    def __init__(self, run: Run) -> None:
        self._run, self._worker = run, ThreadPoolExecutor(1, "runner")

    def __call__(self, step: Step) -> Outcome:
        return self._worker.submit(lambda: self._run(step).result())

    def traced(self, trace: Trace) -> Run:
        self._run = trace.of(self._run)
        return self


def on_a_thread(run: Run) -> Run:
    """Gives a CPU what a GPU has: a queue that works while the next step is planned."""
    return _OnAThread(run)


def follow(crew: Crew, run: Run) -> NoReturn:
    """Every other rank. It starts a step as soon as that comes, even if the last is not done."""
    in_flight: deque[tuple[Step, Outcome]] = deque()
    while True:
        if in_flight and in_flight[0][1].done():
            step, outcome = in_flight.popleft()
            crew.report(step, outcome.result())
        elif not in_flight or crew.step_has_come():
            in_flight.append((step := crew.next_step(), run(step)))
