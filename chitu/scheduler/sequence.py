"""A request as the scheduler and its policies see it."""

from chitu.protocol.messages import Request
from chitu.scheduler.block_manager import BlockTable


class Sequence:
    """There is no prefill or decode phase. A sequence has tokens that are not computed yet, and
    each step computes some of them. A step that reaches the last one samples another.

    Steps are scheduled before earlier ones return, so a sequence has three lengths:

        num_computed    positions computed by the steps that have returned
        num_scheduled   the same, once the pending steps have returned too
        num_expected    tokens that it will have by then

    The last two assume that every pending draft is accepted, and are rolled back if one is not.
    """

    __slots__ = (
        "adapter_slot",
        "admitted_step",
        "arrival",
        "arrival_order",
        "block_table",
        "cached_tokens",
        "draft_tokens",
        "images_end",
        "max_drafts",
        "max_len",
        "num_computed",
        "num_expected",
        "num_scheduled",
        "queue_seconds",
        "request",
        "served",
        "tokens",
    )

    def __init__(
        self,
        request: Request,
        block_table: BlockTable,
        max_drafts: int,
        arrival_order: int,
        now: float,
    ) -> None:
        self.request, self.block_table = request, block_table
        self.tokens = request.prompt + request.generated
        self.max_len = len(request.prompt) + max(request.max_tokens, 1)
        self.images_end = request.images[-1].end if request.images else 0
        self.max_drafts = max_drafts  # that one step may verify
        self.arrival_order, self.arrival = arrival_order, now
        self.served = now  # when it was last in a step
        self.adapter_slot = 0  # while it has a slot, if its request has an adapter
        self.admitted_step = 0  # the number of the step that last admitted it
        self.cached_tokens: int | None = None  # its prefix cache hit, when first admitted
        self.queue_seconds: float | None = None  # until it was first admitted
        self.reset()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.request.prompt_logprobs is not None and not self.generated

    def reset(self) -> None:
        """Forgets all that was computed or scheduled."""
        self.num_computed = self.num_scheduled = 0
        self.num_expected = len(self.tokens)
        self.draft_tokens: list[int] | tuple[()] = ()  # from the latest step that has returned

    def roll_back(self, rejected: int) -> None:
        """Takes back positions that were scheduled for drafts which were not accepted."""
        self.num_computed -= rejected
        self.num_scheduled -= rejected
        self.num_expected -= rejected

    def capacity_needed(self, count: int, write_ahead: int) -> int:
        """The positions that need pages if it computes `count` more. MTP writes past them."""
        end = self.num_scheduled + count
        if write_ahead and end >= self.num_expected:
            return min(end + write_ahead, self.max_len - 1)
        return end
