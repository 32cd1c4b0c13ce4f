"""One step, as the scheduler sends it to the runner, and the result that comes back.

A running request has a slot, which is its row in the runner's page tables. Steps run in the order
in which they were scheduled, so a slot or a page may be reassigned while a pending step uses it.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from chitu.protocol.messages import KVHandle, Request, TokenLogprob

ImageKey = tuple[tuple[str, ...], bytes]  # a request's extra keys, and an image's digest


class NewRequest(Struct, frozen=True):
    """A request that starts, or resumes after preemption."""

    slot: int
    request: Request
    generated: list[int]
    cached: int  # positions whose KV is already in its pages
    needs_prompt_logprobs: bool
    adapter_slot: int = 0  # if the request has an adapter


class PageTableUpdate(Struct, frozen=True):
    """New entries of a slot's page table, from index `first` on."""

    group: int
    slot: int
    first: int
    pages: list[int]


class PageCopy(Struct, frozen=True):
    """Is made before the forward pass. All sources are read before any target is written."""

    group: int
    source: int
    target: int


class KVFetch(Struct, frozen=True):
    """KV to fetch from another worker, for a slot that has pages but does not run yet."""

    request_id: int
    slot: int
    kv_handle: KVHandle
    start: int  # earlier positions are in the prefix cache


class DiskPage(NamedTuple):
    """A page of the KV cache, and its file."""

    name: str
    group: int
    page: int
    stamp: float  # the time at which a file that is written counts as last used


class KVTransfers(Struct):
    """Work for a KV connector, by request id and in this order. `pack` follows the forward pass."""

    release: list[int] = field(default_factory=list)  # cancels a fetch, or drops an export
    fetch: list[KVFetch] = field(default_factory=list)  # these continue in the background
    unpack: list[int] = field(default_factory=list)  # fetched by every rank: write it to the pages
    pack: list[tuple[int, int, int]] = field(default_factory=list)  # (id, slot, positions)
    # For the prefix cache on disk, where a load's own number takes the place of a request's id.
    write: list[DiskPage] = field(default_factory=list)
    flush: list[str] = field(default_factory=list)  # owners' folders
    read: dict[int, list[DiskPage]] = field(default_factory=dict)


class DraftCosts(Struct, frozen=True):
    """What drafting costs in a step, in tokens that the step would make in that time without it.

    The scheduler measures them, so that all ranks draft alike. At 0, drafters go to their limit.
    """

    row: float = 0.0  # of verifying one draft
    forward: float = 0.0  # of one forward pass of the drafter, for all the requests in it
    excluded: frozenset[int] = frozenset()  # slots whose grammars make a draft too costly
    overspent: bool = False  # drafting has lately cost more than it has gained


class TowerWork(NamedTuple):
    """The tower's layers from `start` to `end`, for an image of a slot's request."""

    slot: int
    image: int
    start: int
    end: int
    cost: int  # in prompt tokens


class Step(Struct):
    """Computes up to `counts[i]` more positions of `slots[i]`, and samples after the last token.

    The runner keeps the tokens that it samples, so a step can be scheduled before the scheduler has
    seen them. A count that goes past the last token leaves room for the previous step's drafts.
    """

    slots: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    pages: list[PageTableUpdate] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    has_prefill: bool = False  # on any data-parallel rank
    draft_costs: DraftCosts | None = None  # None: the step is too busy for speculation
    released: list[int] = field(default_factory=list)  # slots whose requests have left
    flushed: list[str] = field(default_factory=list)  # owners whose text must be forgotten
    # For the pipeline stages that don't sample: each slot's first position, and its tokens.
    starts: list[int] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    transfers: KVTransfers | None = None  # if set, every rank of the step sends a result
    # By grammar id: a source to compile in the background, or None to drop it. A request is
    # admitted only after a result has reported its grammar as compiled.
    grammars: dict[int, str | None] = field(default_factory=dict)
    # In this order, before the forward pass. An image's embeddings are kept until it is dropped.
    dropped_images: list[ImageKey] = field(default_factory=list)
    tower: list[TowerWork] = field(default_factory=list)

    @property
    def computes(self) -> bool:
        """Some steps only poll for KV transfers or grammars."""
        return bool(self.slots or self.tower)


class StepResult(Struct):
    # By slot.
    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[TokenLogprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[TokenLogprob]] = field(default_factory=dict)
    drafts: dict[int, list[int]] = field(default_factory=dict)  # for a pipeline's next step
    pooled: dict[int, bytes] = field(default_factory=dict)  # as in Output
    errors: dict[int, str] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)  # errors that are the request's fault
    grammar_seconds: dict[int, float] = field(default_factory=dict)  # of CPU time
    # For the whole step.
    proposed_drafts: int = 0
    accepted_drafts: int = 0
    rows: int = 0
    seconds: float = 0.0
    draft_seconds: float = 0.0  # of those
    draft_passes: int = 0  # that the drafter made in that time; 0 if it did other work too
    drafter_ready: bool = True  # False while it needs more steps to load, if only empty ones
    # By grammar id, reported once: the CPU time that one of its first masks may take.
    compiled: dict[int, float] = field(default_factory=dict)
    # By request id.
    fetched: dict[int, int] = field(default_factory=dict)  # bytes
    fetch_errors: dict[int, str] = field(default_factory=dict)
    # The host and port at which each rank serves the KV that it has packed.
    kv_addresses: list[tuple[str, int]] = field(default_factory=list)


class StepFuture(Protocol):
    """A step that has been started."""

    def done(self) -> bool: ...

    def result(self) -> StepResult:
        """Waits for the step."""


StepRunner = Callable[[Step], StepFuture]  # starts a step on one rank, and does not wait for it
