"""The step loop: schedule, execute, update.

Rank 0 schedules for every rank, and the others follow. Steps that have been started wait in one
queue. Overlap scheduling and pipeline parallelism only make that queue deeper.
"""

import logging
import time
from collections import deque
from collections.abc import Iterator
from typing import NoReturn, Protocol

import msgspec
import zmq

from chitu.config.schema import MetricsConfig
from chitu.engine.executor import Executor
from chitu.engine.sharing import CoreLock
from chitu.protocol.messages import (
    Abort,
    Command,
    Flush,
    Load,
    MemoryGrant,
    MemoryNeeds,
    Notice,
    Output,
    Report,
    Request,
    Submit,
    Vocabulary,
)
from chitu.protocol.step import Step, StepFuture, StepResult
from chitu.runner.profiler import Profiler
from chitu.utils.machine import collect_if_due
from chitu.utils.sockets import readable

log = logging.getLogger(__name__)


class Scheduling(Protocol):
    """A DPScheduler, or for a model that embeds or scores, a PoolingScheduler."""

    def add(self, request: Request, now: float) -> None: ...

    def remove(self, request_id: int) -> None: ...

    def flush_cache(self, owner: str) -> None: ...

    def schedule(self, now: float) -> list[Step] | None: ...

    def update(self, results: list[StepResult]) -> list[Output]: ...

    def load(self) -> Load: ...

    @property
    def idle(self) -> bool: ...


class Engine:
    def __init__(
        self, scheduler: Scheduling, executor: Executor, profiler: Profiler, queue_depth: int
    ) -> None:
        self.scheduler, self.executor, self.timer = scheduler, executor, PhaseTimer(profiler)
        self._queue_depth = queue_depth
        # Each entry has one step for each data-parallel rank.
        self._pending: deque[tuple[list[Step], StepFuture]] = deque()
        self._finished: list[Step] = []  # by the latest call

    def step(self) -> list[Output]:
        """Starts steps until the queue is full, and then finishes the oldest."""
        scheduler, executor, timer = self.scheduler, self.executor, self.timer
        timer.start()
        while len(self._pending) < self._queue_depth and (steps := scheduler.schedule(timer.now)):
            timer.lap("plan", steps)
            self._pending.append((steps, executor.execute(steps)))
            timer.lap("start", steps)
        if not self._pending:
            self._finished = []
            return []
        self._finished, future = self._pending.popleft()
        results = executor.collect(self._finished, future)
        timer.lap("wait", self._finished)
        outputs = scheduler.update(results)
        timer.lap("update", self._finished)
        return outputs

    @property
    def ran_model(self) -> bool:
        """In the latest step."""
        return any(step.computes for step in self._finished)

    @property
    def poll_timeout(self) -> float | None:
        """Seconds to wait for a command before the next step. None is no limit."""
        if self.scheduler.idle:
            return None
        if not self._finished:  # it only holds KV for other workers, but must report that it lives
            return 0.2
        busy = self.ran_model or any(step.computes for steps, _ in self._pending for step in steps)
        return 0 if busy else 0.001


def run_engine(
    engine: Engine,
    frontend: "FrontendSocket",
    stats: "StatsLogger",
    core_lock: CoreLock | None = None,
) -> NoReturn:
    """The main loop of rank 0."""
    scheduler = engine.scheduler
    while True:
        for command in frontend.commands(engine.poll_timeout):
            match command:
                case Submit(requests):
                    for request in requests:
                        scheduler.add(request, time.monotonic())
                case Abort(ids):
                    for request_id in ids:
                        scheduler.remove(request_id)
                case Flush(owner):
                    scheduler.flush_cache(owner)
        if core_lock and not scheduler.idle:
            core_lock.acquire()
        outputs = engine.step()
        load = scheduler.load()
        frontend.send(Report(outputs, load))
        if core_lock:
            core_lock.end_step(has_more=engine.poll_timeout == 0)
        if engine.ran_model:
            stats.record(load, engine.timer.totals)
        if scheduler.idle:
            collect_if_due()


def run_follower(executor: Executor) -> NoReturn:
    """The main loop of every other rank. It starts a step even if the one before is not done."""
    pending: deque[tuple[Step, StepFuture]] = deque()
    while True:
        if pending and pending[0][1].done():
            step, future = pending.popleft()
            executor.send_result(step, future.result())
        elif not pending or executor.has_step():
            step = executor.receive_step()
            pending.append((step, executor.runner(step)))


class FrontendSocket:
    """Rank 0's connection to the front end."""

    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0  # never block, never drop
        self._socket.connect(address)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)

    def send(self, notice: Notice) -> None:
        self._socket.send(self._encoder.encode(notice))

    def ask_for_memory(self, needs: MemoryNeeds) -> int:
        self.send(needs)
        return msgspec.msgpack.decode(self._socket.recv(), type=MemoryGrant).size

    def receive_vocabulary(self) -> Vocabulary:
        return msgspec.msgpack.decode(self._socket.recv(), type=Vocabulary)

    def commands(self, timeout: float | None) -> Iterator[Command]:
        """Yields all that have arrived, after waiting up to `timeout` seconds for the first."""
        if timeout != 0:
            self._socket.poll(None if timeout is None else round(timeout * 1000))
        while readable(self._socket):
            yield self._decoder.decode(self._socket.recv())


class PhaseTimer:
    """Times the phases of the loop, for the log and the trace. One begins as the last one ends."""

    def __init__(self, profiler: Profiler) -> None:
        self.totals = dict.fromkeys(("plan", "start", "wait", "update"), 0.0)  # seconds
        self.now = time.monotonic()  # when the current phase began
        self._profiler = profiler

    def start(self) -> None:
        self.now = time.monotonic()

    def lap(self, phase: str, steps: list[Step]) -> None:
        began, self.now = self.now, time.monotonic()
        self.totals[phase] += self.now - began
        if self._profiler.enabled:
            self._profiler.add_phase(phase, began, self.now, steps)
            if phase == "update":
                self._profiler.flush()


class StatsLogger:
    """Logs throughput and load at intervals of busy time, so an idle engine logs nothing."""

    def __init__(self, config: MetricsConfig) -> None:
        self._config = config
        self._steps = 0  # since the last line
        self._last_load = Load()
        self._last_totals: dict[str, float] = {}

    def record(self, load: Load, totals: dict[str, float]) -> None:
        """Is called after each step. `totals` has the seconds of each phase since the start."""
        self._steps += 1
        config, last = self._config, self._last_load
        busy = sum(totals.values()) - sum(self._last_totals.values())
        due = self._steps >= config.log_steps if config.log_steps else busy >= config.log_interval
        if not due:
            return
        prompt = load.prompt_tokens - last.prompt_tokens
        cached = load.cached_tokens - last.cached_tokens
        prefilled = load.prefilled_tokens - last.prefilled_tokens
        generated = load.generated_tokens - last.generated_tokens
        line = (
            f"{prefilled / busy:.1f} prompt and {generated / busy:.1f} output tokens/s; "
            f"{load.running} running, {load.waiting} waiting; cache {load.cache_usage:.1%} held; "
            f"prefix hit rate {cached / max(prompt, 1):.1%}"
        )
        if config.log_phases:
            spent = {name: total - self._last_totals.get(name, 0) for name, total in totals.items()}
            each = [f"{name} {1000 * seconds / self._steps:.2f}" for name, seconds in spent.items()]
            line += f"; ms a step: {', '.join(each)}"
        log.info(line)
        self._steps, self._last_load, self._last_totals = 0, load, totals.copy()
