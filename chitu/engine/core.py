"""The step loop: one queue of steps in flight. Overlap and pipeline stages only make it deeper."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import msgspec
import zmq

from chitu.config.schema import MetricsConfig
from chitu.engine.executor import Executor
from chitu.engine.phases import Phases, TracedPhases
from chitu.protocol.messages import Command, Load, Notice, Output
from chitu.protocol.step import Outcome, Step
from chitu.runner.profiler import Trace
from chitu.scheduler.parallel import DPScheduler
from chitu.utils.sockets import readable

# MERGED chitu.engine.loop
# The step loop: one queue of steps in flight. Overlap and pipeline stages only make it deeper.

Run = Callable[[Step], Outcome]


class Engine:
    """Rank 0: it plans every rank's steps, and runs its own."""

    def __init__(self, scheduler: DPScheduler, crew: Executor, run: Run, *, overlap: bool) -> None:
        self.scheduler = scheduler
        self._crew, self._run = crew, run
        self._depth = max(crew.ranks.layout.pp, 2 if overlap else 1)
        self._in_flight: deque[tuple[list[Step], Outcome]] = deque()
        self._latest: list[Step] = []
        self.phases = Phases()

    @property
    def has_stepped(self) -> bool:
        """Whether the last advance computed anything."""
        return any(step.slots for step in self._latest)

    @property
    def pause(self) -> float | None:
        """Seconds that it may wait for commands before it advances. None is for ever."""
        if self.scheduler.idle:
            return None
        if not self._latest:  # it only keeps parcels, but the front should hear that it lives
            return 0.2
        coming = any(step.slots for steps, _ in self._in_flight for step in steps)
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


def follow(crew: Executor, run: Run) -> NoReturn:
    """Every other rank. It starts a step as soon as that comes, even if the last is not done."""
    in_flight: deque[tuple[Step, Outcome]] = deque()
    while True:
        if in_flight and in_flight[0][1].done():
            step, outcome = in_flight.popleft()
            crew.report(step, outcome.result())
        elif not in_flight or crew.step_has_come():
            in_flight.append((step := crew.next_step(), run(step)))


# MERGED chitu.engine.link
# The engine's end of the connection to its front.


class Link:
    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0  # never block, never drop
        self._socket.connect(address)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)

    def send(self, notice: Notice) -> None:
        self._socket.send(self._encoder.encode(notice))

    def receive(self) -> Command:
        return self._decoder.decode(self._socket.recv())

    def commands(self, *, wait: float | None) -> Iterator[Command]:
        """All that have arrived. It waits that many seconds for a first one; None is for ever."""
        if wait != 0:
            self._socket.poll(None if wait is None else round(wait * 1000))
        while readable(self._socket):
            yield self.receive()


# MERGED chitu.engine.progress
# The periodic log line.

log = logging.getLogger(__name__)


class ProgressLog:
    """Sums up each stretch of work. An idle engine logs nothing."""

    def __init__(self, config: MetricsConfig) -> None:
        self._config = config
        self._steps, self._last = 0, Load()
        self._last_phases: dict[str, float] = {}

    def note(self, load: Load, phases: dict[str, float]) -> None:
        """After each step. `phases` has the seconds that each has taken so far."""
        self._steps += 1
        config, busy = self._config, sum(phases.values()) - sum(self._last_phases.values())
        if self._steps < config.log_steps if config.log_steps else busy < config.log_interval:
            return
        prompt = load.prompt_tokens - self._last.prompt_tokens
        cached = load.cached_tokens - self._last.cached_tokens
        read = load.prefilled_tokens - self._last.prefilled_tokens
        generated = load.generated_tokens - self._last.generated_tokens
        line = (
            f"{read / busy:.1f} prompt and {generated / busy:.1f} output tokens/s; "
            f"{load.running} running, {load.waiting} waiting; cache {load.cache_usage:.1%} held; "
            f"prefix hit rate {cached / max(prompt, 1):.1%}"
        )
        if config.log_phases:
            spent = {name: total - self._last_phases.get(name, 0) for name, total in phases.items()}
            each = [f"{name} {1000 * seconds / self._steps:.2f}" for name, seconds in spent.items()]
            line += f"; ms a step: {', '.join(each)}"
        log.info(line)
        self._steps, self._last, self._last_phases = 0, load, phases.copy()
