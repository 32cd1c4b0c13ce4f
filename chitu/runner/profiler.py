"""Writes a rank's steps, their parts and their kernels to a file in Chrome's trace format."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import msgspec
import torch

from chitu.config.schema import DebugConfig
from chitu.errors import ChituError
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.reference import Ops
from chitu.protocol.step import Step
from chitu.utils.paths import expand_home

log = logging.getLogger(__name__)

_NO_SPAN = nullcontext()
_FOOTER = b"\n]}\n"


class Profiler:
    """Every rank has one. It does nothing until it is started with debug.trace_dir set."""

    def __init__(self, config: DebugConfig, rank: int) -> None:
        self.enabled = False
        self._config = config
        self._kernels: Callable[[], AbstractContextManager[None]] = nullcontext
        if config.trace_dir:  # now, so that a bad folder is refused before the model loads
            self._file = _TraceFile(config.trace_dir, rank, round(config.trace_mib * 2**20))

    def start(self, ops: Ops) -> None:
        """Comes after graph capture and warm-up, which a trace leaves out."""
        self.enabled = bool(self._config.trace_dir)
        if not (self.enabled and self._config.trace_kernels):
            return
        if isinstance(ops, CpuOps):
            ops.watch_kernels()
            self._kernels = partial(self._native_kernels, ops)
        else:
            self._kernels = partial(
                self._torch_kernels, on_gpu=ops.device.torch_device.type == "cuda"
            )

    def span(self, name: str, **args: int) -> AbstractContextManager[None]:
        """Times a part of the runner's work."""
        return self._span(name, args) if self.enabled else _NO_SPAN

    def step(self, step: Step) -> AbstractContextManager[None]:
        """Times a whole step and each kernel in it, and then writes the file."""
        return self._step(step) if self.enabled else _NO_SPAN

    def add_phase(self, name: str, began: float, ended: float, steps: Sequence[Step]) -> None:
        """Adds a phase of the step loop, which has timed it in seconds. It must be enabled."""
        self._file.add("loop", name, round(began * 1e9), round(ended * 1e9), _size(steps))

    def flush(self) -> None:
        self._file.flush()

    @contextmanager
    def _span(self, name: str, args: Mapping[str, int]) -> Iterator[None]:
        began = time.monotonic_ns()
        yield
        self._file.add("runner", name, began, time.monotonic_ns(), args)

    @contextmanager
    def _step(self, step: Step) -> Iterator[None]:
        with self._kernels(), self._span("step", _size([step])):
            yield
        self.flush()

    @contextmanager
    def _native_kernels(self, ops: CpuOps) -> Iterator[None]:
        yield
        for name, rows, began, ended in ops.kernel_times():  # even once full, or they pile up
            self._file.add("kernel", name, began, ended, {"rows": rows})

    @contextmanager
    def _torch_kernels(self, *, on_gpu: bool) -> Iterator[None]:
        """A profile for each step, as torch keeps a profile in memory until it ends."""
        if self._file.is_full:
            yield
            return
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU]) as profile:
            yield
        assert profile.profiler and profile.profiler.kineto_results
        shift = time.monotonic_ns() - time.time_ns()  # torch's times are the wall clock's
        for event in profile.profiler.kineto_results.events():
            is_cuda = event.device_type().name == "CUDA"
            track = f"stream {event.device_resource_id()}" if is_cuda else ""
            began = event.start_ns() + shift
            self._file.add("kernel", event.name(), began, began + event.duration_ns(), {}, track)


def _size(steps: Sequence[Step]) -> Mapping[str, int]:
    """As scheduled: the rows include room for drafts."""
    return {
        "requests": sum(len(step.slots) for step in steps),
        "rows": sum(sum(step.counts) for step in steps),
    }


class _TraceFile:
    """Valid JSON after every flush, since a rank may exit without notice. It is thread-safe.

    Times are nanoseconds of the monotonic clock, which the ranks of a machine share.
    """

    def __init__(self, folder: str, rank: int, limit: int) -> None:
        """The file never exceeds `limit` bytes."""
        self._pid, self._limit = os.getpid(), limit
        self._pending: deque[dict[str, Any]] = deque()
        self._tracks: dict[str, int] = {}
        self._lock = threading.RLock()
        self.is_full = False
        first = msgspec.json.encode(self._metadata("process_name", 0, f"rank {rank}"))
        self._size = len(head := b'{"traceEvents":[\n' + first)
        try:
            # A cluster's workers each have a rank 0.
            self.path = expand_home(folder) / f"rank-{rank}.{self._pid}.json"
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(head + _FOOTER)
        except OSError as error:
            raise ChituError(f"cannot write to debug.trace_dir={folder}: {error}") from None
        log.info("tracing to %s", self.path)

    def add(
        self, kind: str, name: str, began: int, ended: int, args: Mapping[str, int], track: str = ""
    ) -> None:
        """Adds a span to the named track, or else to that of the calling thread."""
        if not self.is_full:
            where = {
                "pid": self._pid,
                "tid": self._track_id(track or threading.current_thread().name),
            }
            times = {"ts": began / 1000, "dur": (ended - began) / 1000}
            self._pending.append(dict(ph="X", cat=kind, name=name, args=args, **where, **times))

    def flush(self) -> None:
        with self._lock:
            events = [self._pending.popleft() for _ in range(len(self._pending))]
            if self.is_full or not events:
                return None
            data = b",\n" + msgspec.json.encode(events)[1:-1]
            if self._size + len(data) + len(_FOOTER) > self._limit:
                return self._stop("it has reached debug.trace_mib")
            try:
                self._append(data)
            except OSError as error:
                with suppress(OSError):
                    self._append(b"")
                self._stop(str(error))

    def _append(self, data: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._size)
            file.write(data + _FOOTER)
            file.truncate()
        self._size += len(data)

    def _stop(self, reason: str) -> None:
        self.is_full = True
        log.warning("the trace %s ends here: %s", self.path, reason)

    def _track_id(self, track: str) -> int:
        with self._lock:
            if track not in self._tracks:
                self._tracks[track] = len(self._tracks) + 1
                self._pending.append(self._metadata("thread_name", self._tracks[track], track))
            return self._tracks[track]

    def _metadata(self, what: str, tid: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": what, "pid": self._pid, "tid": tid, "args": {"name": name}}
