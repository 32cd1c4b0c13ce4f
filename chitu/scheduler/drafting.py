"""Measures what speculation costs on this machine, at each load, from the steps that it serves."""

from collections import defaultdict
from dataclasses import dataclass

from chitu.config.schema import InferConfig
from chitu.protocol.step import DraftCosts, StepResult

_FREE_ROWS = 16  # until it is measured, reading the weights is taken to cost as much as so many
_PRIOR_WEIGHT = 8.0  # of that guess, in squared rows
_MEMORY = 0.98  # of a measurement, from one step to the next
_FORWARD_WEIGHT = 0.25  # of the latest time of a drafter's pass
_FORWARD_DECAY = (
    0.995  # in a step with no pass, so that a slow spell does not end drafting for good
)
_MIN_ROW_COST = 0.02  # noise may make a row seem free
_MAX_ROW_COST = 0.85  # from here on no draft is sure enough to pay


@dataclass(slots=True)
class _Measured:
    """For steps with about one number of requests. Costs are in tokens, as DraftCosts has them."""

    # The sums of a regression through 0, of the change in a step's cost on the change in its rows.
    # Changes from one step to the next are free of drift in the machine's speed and in the context.
    squares: float = 0.0
    products: float = 0.0
    forward: float = 0.0

    def row(self, requests: int) -> float:
        guess = requests / (requests + _FREE_ROWS)
        fit = (self.products + _PRIOR_WEIGHT * guess) / (self.squares + _PRIOR_WEIGHT)
        return max(fit, _MIN_ROW_COST)


class DraftBudget:
    """Under infer.mtp_size=auto, tells the drafters their costs. They know their own chances."""

    def __init__(self, config: InferConfig) -> None:
        self._drafts, self._adaptive = config.max_drafts > 0, config.mtp_size == "auto"
        self.loading = self._drafts and config.drafter == "self"  # it needs steps for that
        self._measured: defaultdict[int, _Measured] = defaultdict(_Measured)
        self._previous = (0, 0, 0.0)  # a step's requests, rows, and seconds without its drafting

    def costs(self, requests: int, excluded: frozenset[int], *, busy: bool) -> DraftCosts | None:
        """For a step that decodes so many. A `busy` one has no arithmetic or pages to spare."""
        if not self._adaptive:
            return DraftCosts(excluded=excluded) if self._drafts else None
        measured = self._measured[requests.bit_length()]
        if busy or (row := measured.row(requests)) > _MAX_ROW_COST:
            return None
        return DraftCosts(row, measured.forward, excluded)

    def observe(self, requests: int, result: StepResult) -> None:
        """`requests` is 0 for a step that did more than decode."""
        self.loading &= not result.drafter_ready
        seconds = result.seconds - result.draft_seconds
        earlier, self._previous = self._previous, (requests, result.rows, seconds)
        if not (self._adaptive and requests and seconds > 0):
            return
        measured = self._measured[requests.bit_length()]
        token = seconds / (requests + measured.row(requests) * (result.rows - requests))  # seconds
        measured.squares *= _MEMORY
        measured.products *= _MEMORY
        if earlier[0] == requests and (rows := result.rows - earlier[1]):
            slope = (seconds - earlier[2]) / token / rows
            measured.squares += rows**2
            measured.products += rows**2 * min(max(slope, -1), 2)  # a stall is not the rows' cost
        if result.draft_passes:
            latest, usual = result.draft_seconds / result.draft_passes / token, measured.forward
            measured.forward += _FORWARD_WEIGHT * min(latest - usual, usual) if usual else latest
        else:
            measured.forward *= _FORWARD_DECAY
