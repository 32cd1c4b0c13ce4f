"""Where the step loop's time goes: in sum for the log, and span by span for a trace."""

import time
from collections.abc import Sequence

from chitu.protocol.step import Step
from chitu.runner.profiler import TraceFile, size_of


class Phases:
    """Each phase begins where the last one ended."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("plan", "start", "wait", "update"), 0.0)  # in total
        self.lap = time.monotonic()

    def begin(self) -> None:
        self.lap = time.monotonic()

    def end(self, phase: str, steps: Sequence[Step]) -> None:
        began, self.lap = self.lap, time.monotonic()
        self.seconds[phase] += self.lap - began


class TracedPhases(Phases):
    def __init__(self, file: TraceFile) -> None:
        super().__init__()
        self._file = file

    def end(self, phase: str, steps: Sequence[Step]) -> None:
        began = self.lap
        super().end(phase, steps)
        self._file.add("loop", phase, round(began * 1e9), round(self.lap * 1e9), size_of(steps))
        if phase == "update":
            self._file.flush()
