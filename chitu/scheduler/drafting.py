"""Measures what speculation costs on this machine, at each load, from the steps that it serves."""

from dataclasses import dataclass

from chitu.config.schema import InferConfig
from chitu.protocol.step import DraftCosts, StepResult

_FREE_ROWS = 16  # until it is measured, reading the weights is taken to cost as much as so many
_LEAST_WEIGHT = 4.0  # of the estimate of a row's cost against a measurement, in squared rows
_MEMORY = 0.98  # of that weight, from one step to the next
_FORWARD_WEIGHT = 0.25  # of the latest time of a drafter's pass
_DECAY = 0.998  # of a cost that a step does not measure, so that a slow spell is forgotten
_MIN_COST = 0.02  # noise may make a row seem free, and decay a pass
_MAX_ROW_COST = 0.85  # from here on no draft is sure enough to pay
_MOST_DEBT, _MOST_CREDIT = 8.0, 4.0  # tokens: the past counts for no more than this
_ALLOWANCE = 0.005  # tokens that drafting may lose for each request in a step
_IDLE_COST = 0.1  # a drafter that takes less, and proposes nothing, has only looked


@dataclass(slots=True)
class _Costs:
    """Of steps with about one number of requests: in tokens, as DraftCosts has them."""

    row: float
    forward: float = 0.0
    weight: float = _LEAST_WEIGHT

    def observe_rows(self, rows: int, tokens: float) -> None:
        """A step had so many rows more than the one before, and took so many tokens' time more.

        Such differences are free of drift in the machine's speed and in the context's length.
        """
        self.weight = max(_MEMORY * self.weight, _LEAST_WEIGHT) + rows**2
        if rows:
            slope = min(max(tokens / rows, -1), 2)  # a stall is not the rows' cost
            self.row += rows**2 / self.weight * (slope - self.row)
        else:
            self.row *= _DECAY

    def observe_pass(self, tokens: float | None) -> None:
        if tokens is None:
            self.forward = max(self.forward * _DECAY, min(self.forward, _MIN_COST))
        elif self.forward:
            self.forward += _FORWARD_WEIGHT * min(tokens - self.forward, self.forward)
        else:
            self.forward = tokens


class DraftBudget:
    """Under infer.mtp_size=auto, tells the drafters their costs. They know their own chances."""

    def __init__(self, config: InferConfig) -> None:
        self._drafts, self._adaptive = config.max_drafts > 0, config.mtp_size == "auto"
        self.loading = self._drafts and config.drafter == "self"  # it needs steps for that
        self._by_load: dict[int, _Costs] = {}
        self._previous = (0, 0, 0.0)  # a step's requests, rows, and seconds without its drafting
        self._balance = _MOST_CREDIT  # tokens that drafts have gained, less what they cost

    def costs(self, requests: int, excluded: frozenset[int], *, busy: bool) -> DraftCosts | None:
        """For a step that decodes so many. A `busy` one has no arithmetic or pages to spare."""
        if not self._adaptive:
            return DraftCosts(excluded=excluded) if self._drafts else None
        if busy or not requests or (costs := self._costs(requests)).row > _MAX_ROW_COST:
            return None
        return DraftCosts(max(costs.row, _MIN_COST), costs.forward, excluded, self._balance < 0)

    def observe(self, requests: int, result: StepResult) -> None:
        """`requests` is 0 for a step that did more than decode."""
        self.loading &= not result.drafter_ready
        rows, seconds = result.rows, result.seconds - result.draft_seconds
        earlier, self._previous = self._previous, (requests, rows, seconds)
        if not (self._adaptive and requests and seconds > 0):
            return
        costs, passes = self._costs(requests), result.draft_passes
        token = seconds / (requests + max(costs.row, 0) * (rows - requests))  # its seconds
        if earlier[0] == requests:
            costs.observe_rows(rows - earlier[1], (seconds - earlier[2]) / token)
        costs.observe_pass(result.draft_seconds / passes / token if passes else None)
        spent = result.draft_seconds / token + max(costs.row, 0) * result.proposed_drafts
        gain = result.accepted_drafts - spent if result.proposed_drafts or spent > _IDLE_COST else 0
        balance = self._balance + gain + _ALLOWANCE * requests
        self._balance = min(max(balance, -_MOST_DEBT), _MOST_CREDIT)

    def _costs(self, requests: int) -> _Costs:
        guess = requests / (requests + _FREE_ROWS)
        return self._by_load.setdefault(requests.bit_length(), _Costs(guess))
