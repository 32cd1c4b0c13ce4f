"""A request as the scheduler and its policies see it."""

from collections.abc import Sequence

from chitu.cache.paged import Lease
from chitu.protocol.messages import Request


class Job:
    """A request has known tokens and planned ones, and each step narrows the gap."""

    __slots__ = (
        "arrival",
        "cached_tokens",
        "computed",
        "drafted",
        "drafts",
        "known",
        "lease",
        "most",
        "number",
        "planned",
        "queued",
        "request",
        "seated_at",
        "served",
        "tokens",
    )

    def __init__(
        self, request: Request, lease: Lease, drafts: int, number: int, now: float
    ) -> None:
        self.request, self.lease = request, lease
        self.tokens = request.prompt + request.generated
        self.most = len(request.prompt) + max(request.max_tokens, 1)  # it ends with this many
        self.computed = 0  # positions, by the steps that are back
        self.drafts = drafts  # that a step may verify
        self.drafted: Sequence[int] = ()  # by the latest step that is back
        # These two count on every draft in flight being accepted, until its step is back.
        self.known = len(self.tokens)
        self.planned = 0  # positions that are computed, or will be by steps in flight
        self.number, self.arrival = number, now  # numbers count arrivals
        self.served = now  # when it was last part of a step
        self.seated_at = 0  # the number of the step that last admitted it
        self.cached_tokens: int | None = None  # of its prompt, when it was first admitted
        self.queued: float | None = None  # seconds until then

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def reach(self, positions: int) -> int:
        """The positions that need pages after it computes this many: drafting writes ahead."""
        end = self.planned + positions
        return min(end + self.drafts, self.most - 1) if self.drafts and end >= self.known else end
