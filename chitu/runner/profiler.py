"""The profiler. It wraps a rank's parts once they are built, so it costs nothing until then."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import msgspec
import torch

from chitu.config.schema import DebugConfig
from chitu.errors import ChituError
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.interface import Ops
from chitu.protocol.step import Outcome, Step
from chitu.runner.graph import Piece

# MERGED chitu.runner.trace_file
# A file in Chrome's trace format, which is whole after every write: ranks end without notice.

log = logging.getLogger(__name__)

END = b"\n]}\n"
Args = Mapping[str, int]


class TraceFile:
    """Threads may share it. Times are nanoseconds of the monotonic clock, as on every rank."""

    def __init__(self, folder: str, rank: int, limit: int) -> None:
        """It takes no more than `limit` bytes."""
        self._pid, self._limit = os.getpid(), limit
        self._pending: deque[dict[str, Any]] = deque()
        self._tracks: dict[str, int] = {}
        self._lock = threading.RLock()
        self.is_full = False
        first = msgspec.json.encode(self._label("process_name", 0, f"rank {rank}"))
        self._size = len(head := b'{"traceEvents":[\n' + first)
        try:
            # A cluster's workers each have a rank 0.
            self.path = Path(folder).expanduser() / f"rank-{rank}.{self._pid}.json"
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(head + END)
        except (OSError, RuntimeError) as error:
            raise ChituError(f"cannot write to debug.trace_dir={folder}: {error}") from None
        log.info("tracing to %s", self.path)

    def add(self, kind: str, name: str, began: int, ended: int, args: Args, lane: str = "") -> None:
        """A span, in the calling thread's lane unless another is named."""
        if not self.is_full:
            place = {"pid": self._pid, "tid": self._track(lane or threading.current_thread().name)}
            times = {"ts": began / 1000, "dur": (ended - began) / 1000}
            self._pending.append(dict(ph="X", cat=kind, name=name, args=args, **place, **times))

    def flush(self) -> None:
        with self._lock:
            events = [self._pending.popleft() for _ in range(len(self._pending))]
            if self.is_full or not events:
                return None
            data = b",\n" + msgspec.json.encode(events)[1:-1]
            if self._size + len(data) + len(END) > self._limit:
                return self._stop("it has reached debug.trace_mib")
            try:
                self._extend(data)
            except OSError as error:
                with suppress(OSError):
                    self._extend(b"")
                self._stop(str(error))

    def _extend(self, data: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._size)
            file.write(data + END)
            file.truncate()
        self._size += len(data)

    def _stop(self, reason: str) -> None:
        self.is_full = True
        log.warning("the trace %s ends here: %s", self.path, reason)

    def _track(self, lane: str) -> int:
        with self._lock:
            if lane not in self._tracks:
                self._tracks[lane] = len(self._tracks) + 1
                self._pending.append(self._label("thread_name", self._tracks[lane], lane))
            return self._tracks[lane]

    def _label(self, what: str, track: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": what, "pid": self._pid, "tid": track, "args": {"name": name}}


# MERGED chitu.runner.trace
# The profiler. It wraps a rank's parts once they are built, so it costs nothing until then.

Run = Callable[[Step], Outcome]


@runtime_checkable
class Traceable(Protocol):
    def traced(self, trace: "Trace") -> Run:
        """Itself, with spans for what it does."""


class Trace:
    def __init__(self, config: DebugConfig, rank: int) -> None:
        assert config.trace_dir
        self.file = TraceFile(config.trace_dir, rank, round(config.trace_mib * 2**20))
        self._with_kernels = config.trace_kernels

    def of(self, run: Run) -> Run:
        assert isinstance(run, Traceable)
        return run.traced(self)

    def probe(
        self, part: object, method: str, name: str, describe: Callable[..., Args] = lambda *_: {}
    ) -> None:
        """Makes a span of each call of that object's method. `describe` is given its arguments."""
        call = getattr(part, method)

        def timed(*arguments: Any, **options: Any) -> Any:
            began = time.monotonic_ns()
            result = call(*arguments, **options)
            self.file.add("runner", name, began, time.monotonic_ns(), describe(*arguments))
            return result

        object.__setattr__(part, method, timed)  # it may be frozen

    def steps(self, run: Run, ops: Ops) -> Run:
        """Makes a span of each step and of each kernel in it, and then writes them."""
        kernels = self._kernels(ops)

        def timed(step: Step) -> Outcome:
            with kernels():
                began = time.monotonic_ns()
                outcome = run(step)
                self.file.add("runner", "step", began, time.monotonic_ns(), size_of([step]))
            self.file.flush()
            return outcome

        return timed

    def _kernels(self, ops: Ops) -> Callable[[], AbstractContextManager[None]]:
        if not self._with_kernels:
            return nullcontext
        if not isinstance(ops, CpuOps):
            return partial(self._torch_kernels, on_gpu=ops.device.place.type == "cuda")
        ops.watch_kernels()
        return partial(self._native_kernels, ops)

    @contextmanager
    def _native_kernels(self, ops: CpuOps) -> Iterator[None]:
        yield
        for name, rows, began, ended in ops.kernel_times():  # even once full, or they pile up
            self.file.add("kernel", name, began, ended, {"rows": rows})

    @contextmanager
    def _torch_kernels(self, *, on_gpu: bool) -> Iterator[None]:
        """A profile for each step, as torch keeps a profile in memory until it ends."""
        if self.file.is_full:
            yield
            return
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU]) as profile:
            yield
        assert profile.profiler and profile.profiler.kineto_results
        shift = time.monotonic_ns() - time.time_ns()  # torch's times are the wall clock's
        for event in profile.profiler.kineto_results.events():
            on_card = event.device_type().name == "CUDA"
            lane = f"stream {event.device_resource_id()}" if on_card else ""
            began = event.start_ns() + shift
            self.file.add("kernel", event.name(), began, began + event.duration_ns(), {}, lane)


def size_of(steps: Sequence[Step]) -> Args:
    """As planned: the rows include room for drafts."""
    return {
        "requests": sum(len(step.slots) for step in steps),
        "rows": sum(sum(step.counts) for step in steps),
    }


def size_of_pass(pieces: Sequence[Piece], *_: object) -> Args:
    return {"requests": len(pieces), "rows": sum(len(piece.tokens) for piece in pieces)}
