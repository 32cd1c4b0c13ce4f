"""The plan for one step, from the scheduler to the runner, and what comes back.

A running request has a slot: a row of the runner's token and page tables. Steps run in the order
planned, so a slot or a page may be given out again while an earlier step still uses it.
"""

from typing import Protocol

from msgspec import Struct, field

from chitu.protocol.messages import KVHandle, Logprob, Request


class NewRequest(Struct, frozen=True):
    """A request that starts, or resumes after preemption."""

    slot: int
    request: Request
    generated: list[int]
    cached: int  # positions that it need not compute
    score_prompt: bool


class Pages(Struct, frozen=True):
    """Entries of a slot's page table, from index `first` on."""

    group: int
    slot: int
    first: int
    pages: list[int]


class Copy(Struct, frozen=True):
    """A page to copy before the forward pass. All are read before any is written."""

    group: int
    source: int
    target: int


class Fetch(Struct, frozen=True):
    """Part of a parcel, for a slot that has the pages but no request yet."""

    id: int
    slot: int
    kv_handle: KVHandle
    start: int  # earlier positions are cached


class Transfers(Struct):
    """In this order, with the forward pass between `unpack` and `pack`. All are by request id."""

    forget: list[int] = field(default_factory=list)  # fetches and parcels
    fetch: list[Fetch] = field(default_factory=list)  # they go on between steps
    unpack: list[int] = field(default_factory=list)  # every rank has fetched its part
    pack: list[tuple[int, int, int]] = field(default_factory=list)  # id, slot and positions


class Step(Struct):
    """Computes up to `counts` more positions of each slot, and samples where it catches up.

    The runner keeps the tokens that it samples, so a step can be planned before they are seen.
    What a count leaves beyond the known tokens is room for the drafts that the last step made.
    """

    slots: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    pages: list[Pages] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    reading: bool = False  # some data-parallel rank has prompt tokens
    # For the stages of a pipeline that don't sample: each slot's first position, and its tokens.
    starts: list[int] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    transfers: Transfers | None = None  # if so, each of the step's ranks reports
    # By number: a grammar to compile beside the steps, or None to forget it. A request is seated
    # only once its grammar is reported as compiled.
    grammars: dict[int, str | None] = field(default_factory=dict)


class StepResult(Struct):
    """Everything is by slot."""

    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    drafts: dict[int, list[int]] = field(default_factory=dict)  # for the next step to verify
    errors: dict[int, str] = field(default_factory=dict)
    refusals: dict[int, str] = field(default_factory=dict)  # errors that are the request's fault
    grammar_seconds: dict[int, float] = field(default_factory=dict)  # of CPU time
    proposed_drafts: int = 0
    accepted_drafts: int = 0
    seconds: float = 0.0
    # By a grammar's number, once: the CPU time that one of its first steps may take.
    compiled: dict[int, float] = field(default_factory=dict)
    # By request id.
    fetched: dict[int, int] = field(default_factory=dict)  # bytes
    unfetched: dict[int, str] = field(default_factory=dict)  # why it failed
    holders: list[tuple[str, int]] = field(default_factory=list)  # of the parcels just packed


class Outcome(Protocol):
    """A step that has been started."""

    def done(self) -> bool: ...

    def result(self) -> StepResult:
        """Waits for it."""
