"""A request as the scheduler and its policies see it."""

from collections.abc import Sequence

from chitu.config.schema import JUMP, InferConfig
from chitu.protocol.messages import Request
from chitu.scheduler.block_manager import BlockTable

# MERGED chitu.scheduler.job
# A request as the scheduler and its policies see it.


class Job:
    """A request has known tokens and planned ones, and each step narrows the gap."""

    __slots__ = (
        "admitted_at",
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
        "served",
        "tokens",
    )

    def __init__(
        self, request: Request, lease: BlockTable, drafts: int, number: int, now: float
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
        self.admitted_at = 0  # the number of the step that last admitted it
        self.cached_tokens: int | None = None  # of its prompt, when it was first admitted
        self.queued: float | None = None  # seconds until then

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def reach(self, positions: int) -> int:
        """The positions that need pages after it computes this many: drafting writes ahead."""
        end = self.planned + positions
        return min(end + self.drafts, self.most - 1) if self.drafts and end >= self.known else end


# MERGED chitu.scheduler.budget
# How many tokens a step may compute: a chunk of prompts, and each running request's next ones.

AUTO_LEAST = 32  # fewer cost as much, as the weights must be read anyway
AUTO_SECONDS = 0.3  # for a step that other users are waiting on


class TokenBudget:
    def __init__(self, config: InferConfig, max_seq_len: int) -> None:
        setting = config.prefill_chunk_size
        self._drafts = config.mtp_size - 1
        self.most_drafts = max(self._drafts, JUMP if config.jump_forward else 0)
        self.splits = setting is not None  # whether a prompt may take several steps
        self.most = config.chunk or max_seq_len
        self._adapts = setting == "auto" and config.device != "cuda"  # there, any chunk is quick
        self._shared = 2 * AUTO_LEAST if self._adapts else self.most

    def drafts(self, request: Request) -> int:
        return self.most_drafts if request.grammar else self._drafts

    def tokens(self, *, decoding: bool) -> int:
        return self._shared if decoding else self.most

    def observe(self, tokens: int, seconds: float) -> None:
        """Follows the measured speed, which depends on model, machine and context length."""
        if self._adapts and tokens and seconds > 0:
            fitting = int(tokens * AUTO_SECONDS / seconds)
            # A quick step on a few tokens understates the speed, so it never lowers the budget.
            if seconds > AUTO_SECONDS or fitting > self._shared:
                self._shared = min(max(fitting, AUTO_LEAST), self.most)
