"""What the host knows of a step's rows. A GPU's attention plans from it, outside any graph."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

SHORT = 16  # rows, at most, of a run that counts as decoding


class Run(NamedTuple):
    """A slot's rows."""

    slot: int
    start: int  # the first one's position, unless `unsure`
    rows: int
    unsure: bool = False  # the device will add a number of accepted drafts


class Plan(Protocol):
    def refill(self, part: "Part") -> None: ...


P = TypeVar("P", bound=Plan)


@dataclass
class Part:
    """The rows of a step that one kernel takes. Any beyond its runs only pad."""

    recorded: bool  # so its rows never change, and nor may the address of anything planned
    rows: range = range(0)
    runs: Sequence[Run] = ()
    _plans: dict[Hashable, Any] = field(default_factory=dict)

    def plan(self, key: Hashable, make: Callable[[], P]) -> P:
        """It is made at the first need, and from then on kept in step with the rows."""
        if key not in self._plans:
            self._plans[key] = make()
            self._plans[key].refill(self)
        plan: P = self._plans[key]
        return plan

    def refill(self, rows: range, runs: Sequence[Run]) -> None:
        self.rows, self.runs = rows, runs
        for plan in self._plans.values() if rows else ():
            plan.refill(self)


class AttentionMetadata:
    """Decoding comes first, and then the reading of prompts. A recording has only decoding."""

    def __init__(self, *, recorded: bool) -> None:
        self.decoding, self.reading = Part(recorded), Part(recorded)

    def refill(self, runs: Sequence[Run], rows: int) -> None:
        cut = len(runs) if self.decoding.recorded else _first_prompt(runs)
        edge = rows - sum(run.rows for run in runs[cut:])
        self.decoding.refill(range(edge), runs[:cut])
        self.reading.refill(range(edge, rows), runs[cut:])


def _first_prompt(runs: Sequence[Run]) -> int:
    sure = max((i + 1 for i, run in enumerate(runs) if run.unsure), default=0)
    return next((i for i in range(sure, len(runs)) if runs[i].rows > SHORT), len(runs))
