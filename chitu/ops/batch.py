"""What the host knows about a step's rows. GPU attention plans from it, outside any graph."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

_MAX_DECODE_ROWS = 16  # a longer span goes to the prefill kernel


class Span(NamedTuple):
    """One request's rows in a step, which are consecutive positions. Spans are packed in order."""

    slot: int
    start: int  # the position of the first row
    rows: int
    shifted: bool = False  # the device will add to `start` the drafts that the last step accepted


class AttentionMetadata:
    """Splits a step into decode rows, and the prefill rows after them. A graph has one kind."""

    def __init__(self, *, recorded: bool, prefill_spans: int = 0) -> None:
        """A graph with `prefill_spans` takes up to that many spans of any kind, all as prefill."""
        self.decode = AttentionPart(recorded)
        self.prefill = AttentionPart(recorded, max_spans=prefill_spans or None)

    def refill(self, spans: Sequence[Span], rows: int) -> None:
        if self.prefill.max_spans:
            self.prefill.refill(range(rows), spans)
            return
        split = len(spans) if self.decode.recorded else _first_prefill(spans)
        decode_rows = rows - sum(span.rows for span in spans[split:])
        self.decode.refill(range(decode_rows), spans[:split])
        self.prefill.refill(range(decode_rows, rows), spans[split:])

    def without_prefill(self) -> "AttentionMetadata":
        result = AttentionMetadata(recorded=False)
        result.decode = self.decode
        return result


def _first_prefill(spans: Sequence[Span]) -> int:
    """A library's prefill takes positions from the host, so shifted spans count as decode."""
    first = max((i + 1 for i, span in enumerate(spans) if span.shifted), default=0)
    long = (i for i in range(first, len(spans)) if spans[i].rows > _MAX_DECODE_ROWS)
    return next(long, len(spans))


class _KernelPlan(Protocol):
    def refill(self, part: "AttentionPart") -> None: ...


_P = TypeVar("_P", bound=_KernelPlan)


@dataclass
class AttentionPart:
    """The rows of a step that go to one attention kernel. Any beyond its spans are padding."""

    recorded: bool  # in a graph, so neither its row count nor a plan's addresses may change
    rows: range = range(0)
    spans: Sequence[Span] = ()
    max_spans: int | None = None  # None: as many as it has rows
    _plans: dict[Hashable, Any] = field(default_factory=dict)

    def plan(self, key: Hashable, make: Callable[[], _P]) -> _P:
        """A kernel's plan for these rows. It is made on first use, and refilled at every step."""
        if key not in self._plans:
            self._plans[key] = make()
            self._plans[key].refill(self)
        plan: _P = self._plans[key]
        return plan

    def refill(self, rows: range, spans: Sequence[Span]) -> None:
        self.rows, self.spans = rows, spans
        for plan in self._plans.values() if rows else ():
            plan.refill(self)
