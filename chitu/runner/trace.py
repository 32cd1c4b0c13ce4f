"""The profiler. It wraps a rank's parts once they are built, so it costs nothing until then."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch

from chitu.config.schema import DebugConfig
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.interface import Ops
from chitu.protocol.step import Outcome, Step
from chitu.runner.graph import Piece
from chitu.runner.trace_file import Args, TraceFile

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
        "requests": sum(len(step.seats) for step in steps),
        "rows": sum(sum(step.counts) for step in steps),
    }


def size_of_pass(pieces: Sequence[Piece], *_: object) -> Args:
    return {"requests": len(pieces), "rows": sum(len(piece.tokens) for piece in pieces)}
