"""The runner's record of each request, and how a step changes it.

Only this module writes a RequestState's tokens, drafts and `computed`. A step goes through it so:

    RequestState.store_drafts takes the host's drafts
    StepBatch.of              lays out the rows, perhaps before the previous step's tokens are known
    StepBatch.mark_computed   moves `computed` past those rows
    PendingStep               takes the drafts' rows back, until it is known which were accepted
    PendingStep.result        appends the tokens, and stores the device's drafts for the next step
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, repeat
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.batch import Span
from chitu.ops.device import Device
from chitu.protocol.matcher import STEP_SECONDS, TOO_COMPLEX
from chitu.protocol.messages import Request, TokenLogprob
from chitu.protocol.step import DraftCosts, NewRequest, Step, StepResult
from chitu.runner.constraints import Grammar, GrammarCache, ReasoningTracker, TokenFilter
from chitu.runner.graph import InputPatch

_NO_TOKEN = (
    "no token could be sampled: every one is ruled out, or the model's logits are not finite "
    "(float16 can overflow where bfloat16 does not)"
)
_CANNOT_GO_ON = "The output can't go on: {}"
_ALL_FILTERED = (
    "allowed_token_ids and bad_words leave no token here that the request's other fields allow."
)


@dataclass(slots=True, weakref_slot=True, eq=False)
class RequestState:
    slot: int
    request: Request
    buffer: NDArray[np.int32]  # the tokens, then any drafts, then room for the rest of the output
    length: int  # tokens that the host knows
    computed: int  # positions whose KV is in the cache
    cached: int  # of those, how many it found there
    grammar: Grammar | None = None
    prompt_logprobs: list[TokenLogprob] | None = None  # so far; None if there are none to compute
    token_filter: TokenFilter | None = None
    reasoning: ReasoningTracker | None = None
    num_drafts: int = 0  # in the buffer, or still on the device
    speculative: bool = False  # whether they count towards the acceptance rate

    @classmethod
    def of(
        cls, new: NewRequest, grammars: GrammarCache, device: Device, vocab_size: int
    ) -> "RequestState":
        request, tokens = new.request, new.request.prompt + new.generated
        buffer = np.zeros(len(request.prompt) + request.max_tokens + 1, np.int32)
        buffer[: len(tokens)] = tokens
        state = cls(new.slot, request, buffer, len(tokens), new.cached, new.cached)
        if request.grammar:
            state.grammar = grammars.start(request.grammar, new.generated)
        if new.needs_prompt_logprobs:
            state.prompt_logprobs = []
        if request.sampling.allowed_tokens or request.sampling.bad_words:
            state.token_filter = TokenFilter(request.sampling, device, vocab_size)
        if request.reasoning_budget:
            state.reasoning = ReasoningTracker(request.reasoning_budget)
        return state

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self.buffer[: self.length]

    @property
    def is_decoding(self) -> bool:
        """The same before and after the previous step's result is read."""
        return self.computed >= self.length - 1

    def output(self, length: int) -> NDArray[np.int32]:
        """What follows the prompt in the first `length` tokens, which may include drafts."""
        return self.buffer[len(self.request.prompt) : length]

    def draft_room(self, length: int) -> int:
        """How many drafts fit after `length` tokens. The last token of all is never computed."""
        return max(len(self.buffer) - length - 2, 0)

    def store_drafts(self, tokens: NDArray[np.int32] | list[int], *, speculative: bool) -> None:
        self.num_drafts = count = min(len(tokens), self.draft_room(self.length))
        self.buffer[self.length : self.length + count] = tokens[:count]
        self.speculative = speculative

    def num_samples(self, span: Span) -> int:
        """A span samples once if it reaches the last token, and once more for each draft."""
        return max(span.start + span.rows - self.length + 1, 0)


class StepBatch:
    """The requests of one step, each with its span of rows."""

    def __init__(self, states: list[RequestState], spans: list[Span], has_prefill: bool) -> None:
        self.states, self.spans, self.has_prefill = states, spans, has_prefill
        *self._first_rows, self.rows = accumulate([span.rows for span in spans], initial=0)

    @classmethod
    def of(
        cls, step: Step, by_slot: Mapping[int, RequestState], previous: "PendingStep | None"
    ) -> "StepBatch":
        unread = previous.unread if previous else {}
        shifts = previous is not None and previous.may_accept_drafts
        states, spans = [by_slot[slot] for slot in step.slots], []
        for state, count in zip(states, step.counts, strict=True):
            on_device = state in unread  # it has one token more than the host knows
            available = state.length + on_device + state.num_drafts - state.computed
            spans.append(
                Span(state.slot, state.computed, min(count, available), on_device & shifts)
            )
        return cls(states, spans, step.has_prefill)

    def __iter__(self) -> Iterator[tuple[RequestState, Span, int]]:
        """Each request's state, its span, and the span's first row in the step."""
        return zip(self.states, self.spans, self._first_rows, strict=True)

    def tokens(self, offset: int = 0) -> list[NDArray[np.int32]]:
        """For each span, the token `offset` places after each of its positions."""
        return [
            state.buffer[start + offset : start + offset + rows]
            for state, (_, start, rows, _), _ in self
        ]

    def sampled_rows(self) -> list[int]:
        """The rows whose logits are sampled, in order."""
        return [
            row
            for state, span, first in self
            for row in range(first + span.rows - state.num_samples(span), first + span.rows)
        ]

    def mark_computed(self) -> None:
        """Needs the previous step's result, which says where the shifted spans really start."""
        for index, (state, span, _) in enumerate(self):
            if span.shifted:
                self.spans[index] = Span(span.slot, state.computed, span.rows)
            state.computed += span.rows


class SamplePoint(NamedTuple):
    """A place at which a token is sampled, assuming that the drafts before it are right."""

    state: RequestState
    length: int  # tokens before it
    grammar: Grammar | None  # after those tokens

    def banned_tokens(self) -> list[int]:
        """The tokens that would complete a bad word here, or stop the output before min_tokens."""
        state, length, grammar = self
        banned = state.token_filter.word_endings(state.output(length)) if state.token_filter else []
        too_short = length - len(state.request.prompt) < state.request.min_tokens
        if too_short and not (grammar and grammar.complete):
            return list(state.request.stop_tokens.union(banned))
        return banned

    def is_dead_end(self) -> bool:
        """Whether the token filter, with the request's other constraints, leaves no token."""
        if not self.state.token_filter:
            return False
        left = np.flatnonzero(self.state.token_filter.allowed)
        if self.grammar:
            left = left[self.grammar.allowed()[left] > 0]
        return bool(np.isin(left, self.banned_tokens()).all())


class Samples(NamedTuple):
    """What the sampler has queued on the device. Read the logprobs only once the step is done."""

    points: list[list[SamplePoint]]  # for each request that samples
    tokens: Tensor  # [points]; -1 where there was none to choose
    logprobs: Iterator[TokenLogprob]  # for the points of the requests that ask
    prompt_logprobs: Iterator[tuple[RequestState, TokenLogprob]]


@dataclass(frozen=True)
class NextInputs:
    """The next step's tokens, still on the device, for the requests that sampled."""

    states: list[RequestState]
    tokens: Tensor  # [states, 1 + most drafts]: the newest token, and then drafts
    num_drafts: list[int]
    accepted: Tensor | None = None  # [states]: the drafts that this step accepted

    @classmethod
    def without_drafts(cls, samples: Samples) -> "NextInputs":
        """They are not read if the step had drafts: see PendingStep.verifies_on_host."""
        states = [points[0].state for points in samples.points]
        return cls(states, samples.tokens[:, None], [0] * len(states))


class Draft(NamedTuple):
    tokens: NDArray[np.int32] | list[int]
    speculative: bool = True  # False if they are certain, as those that a grammar forces


class Drafter(Protocol):
    """Proposes tokens for a step to verify. A wrong draft costs time and changes nothing.

    It may draft on the device, before the host has seen a step's tokens, or on the host afterwards.
    It may give a request any number of drafts up to the scheduler's limit. The defaults give none.
    Every rank must draft alike, so it may read no clock. `costs` is None in a step that is too busy
    for drafts that may be wrong.
    """

    needs_hidden_states: bool = False  # of every row, and not only of the sampled ones

    def draft_on_device(
        self, batch: StepBatch, hidden: Tensor, sampled: Tensor, costs: DraftCosts | None
    ) -> NextInputs | None:
        """Sees every step. `sampled` has a token for each of `batch.sampled_rows()`."""
        return None

    def needs_host(self, states: Collection[RequestState], costs: DraftCosts | None) -> bool:
        """Whether `draft_on_host` may draft for any of these. If so, steps do not overlap."""
        return False

    def draft_on_host(
        self, states: Sequence[RequestState], costs: DraftCosts | None
    ) -> dict[RequestState, Draft]:
        """Drafts that replace the device's, for some of these requests."""
        return {}

    def observe(self, state: RequestState, proposed: int, accepted: int) -> None:
        """Is told how a request's speculative drafts fared, whoever made them."""
        return

    def release(self, state: RequestState) -> None:
        """Is told of a request that has ended or been preempted."""
        return

    def forget(self, owner: str) -> None:
        """Drops all that it has kept of this owner's earlier requests."""
        return

    def load_some(self, decoding: int) -> bool:
        """Does a part of any loading that the start left over. Returns whether it is ready."""
        return True

    def take_passes(self) -> int:
        """Its forward passes since the last call, or 0 if other work would distort their time."""
        return 0


class PendingStep:
    """A step that the device may still be running. It is a StepFuture."""

    def __init__(
        self,
        device: Device,
        drafter: Drafter,
        samples: Samples,
        next_inputs: NextInputs,
        result: StepResult,
        began: float,
        draft_next: Callable[[list[RequestState]], None] | None = None,
    ) -> None:
        """`result` has what is known so far. With `draft_next`, it will have the next drafts."""
        self._device, self._drafter, self._samples = device, drafter, samples
        self._next_inputs, self._result, self._draft_next = next_inputs, result, draft_next
        self._began = began
        self.finished: float | None = None  # when its result was read
        self._host_tokens = device.download(samples.tokens)
        self._host_next_tokens = device.download(next_inputs.tokens)
        self._event = device.record_event()
        # The requests whose newest token the host has not read, with their rows in `next_inputs`.
        self.unread = {state: row for row, state in enumerate(next_inputs.states)}
        for state, num_drafts in zip(next_inputs.states, next_inputs.num_drafts, strict=True):
            state.computed, state.num_drafts = state.length, num_drafts  # as if none were accepted

    def done(self) -> bool:
        return self._event.query()

    def result(self) -> StepResult:
        if self.finished is None:
            self._event.synchronize()
            self._read_result()
            self.unread, self.finished = {}, time.perf_counter()
            self._result.seconds = self.finished - self._began
        return self._result

    @property
    def may_accept_drafts(self) -> bool:
        return self._next_inputs.accepted is not None

    @property
    def verifies_on_host(self) -> bool:
        """Whether only its result says which drafts were accepted. The next step must read it."""
        return not self.may_accept_drafts and any(len(each) > 1 for each in self._samples.points)

    def patch(self, batch: StepBatch) -> InputPatch | None:
        """The inputs of the next step's rows that only the device has yet."""
        if not self.unread:
            return None
        indices = [
            (first_row + column, self.unread[state], column)
            for state, span, first_row in batch
            if state in self.unread
            for column in range(span.rows)
        ]
        if not indices:
            return None
        rows, sources, columns = self._device.upload(np.array(indices).T.copy())
        tokens, accepted = self._next_inputs.tokens[sources, columns], self._next_inputs.accepted
        shifts = None if accepted is None else accepted[sources]
        return InputPatch(rows, tokens.clamp(min=0), shifts)

    def _read_result(self) -> None:
        result, samples = self._result, self._samples
        for state, logprob in samples.prompt_logprobs:
            assert state.prompt_logprobs is not None
            state.prompt_logprobs.append(logprob)

        tokens, next_tokens = iter(self._host_tokens.tolist()), self._host_next_tokens.numpy()
        running = []
        for points in samples.points:
            state, count = points[0].state, len(points)
            logprobs = repeat(None) if state.request.logprobs is None else samples.logprobs
            drawn = zip(points, islice(tokens, count), islice(logprobs, count), strict=True)
            stopped = _accept_tokens(state, list(drawn), result)
            proposed = count - 1 if state.speculative else 0
            if proposed:
                accepted = len(result.tokens[state.slot]) - 1
                result.proposed_drafts += proposed
                result.accepted_drafts += accepted
                self._drafter.observe(state, proposed, accepted)
            if state.grammar:
                _report_grammar_time(state, state.grammar.take_seconds() / (1 + proposed), result)
            if state.prompt_logprobs is not None:
                result.prompt_logprobs[state.slot] = state.prompt_logprobs
                state.prompt_logprobs = None
            state.computed = state.length - 1
            if state.num_drafts:
                drafts = next_tokens[self.unread[state], 1 : 1 + state.num_drafts]
                state.store_drafts(drafts, speculative=not stopped)
            if not stopped:
                running.append(state)

        if self._draft_next:
            self._draft_next(running)
            for state in running:
                drafts = state.buffer[state.length : state.length + state.num_drafts]
                result.drafts[state.slot] = drafts.tolist()


def _report_grammar_time(state: RequestState, seconds: float, result: StepResult) -> None:
    """Ranks measure different times, so they only report. The scheduler ends a request for all."""
    result.grammar_seconds[state.slot] = seconds
    if seconds > STEP_SECONDS:
        result.refusals[state.slot] = _CANNOT_GO_ON.format(TOO_COMPLEX)


def _accept_tokens(
    state: RequestState,
    drawn: list[tuple[SamplePoint, int, TokenLogprob | None]],
    result: StepResult,
) -> bool:
    """Appends samples up to the first that differs from its draft. Returns whether one was a stop.

    A draft never enters the output: it only lets the next position's logits be ready early. Tokens
    after a stop or an error are not reported, but are kept, as the next step may be using them.
    """
    stopped = False
    for point, token, logprob in drawn:
        draft, state.grammar = state.buffer[state.length], point.grammar
        if not stopped:
            if state.grammar and state.grammar.error:
                result.refusals[state.slot] = _CANNOT_GO_ON.format(state.grammar.error)
            elif token < 0 and point.is_dead_end():
                result.refusals[state.slot] = _CANNOT_GO_ON.format(_ALL_FILTERED)
            elif token < 0:
                result.errors[state.slot] = _NO_TOKEN
            result.tokens.setdefault(state.slot, []).append(token)
            if logprob is not None:
                result.logprobs.setdefault(state.slot, []).append(logprob)
        state.buffer[state.length] = kept = max(token, 0)
        state.length += 1
        if state.grammar:
            state.grammar.advance(kept)
        stopped |= token in state.request.stop_tokens
        if token != draft:
            break
    return stopped
