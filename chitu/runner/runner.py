"""Runs a step on one rank: drafting, the forward pass and sampling."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import Span
from chitu.protocol.messages import Vocabulary
from chitu.protocol.step import DraftCosts, KVTransfers, Step, StepFuture, StepResult, StepRunner
from chitu.runner.constraints import GrammarCache
from chitu.runner.graph import Graph
from chitu.runner.kv_cache import KVCache
from chitu.runner.profiler import Profiler
from chitu.runner.sampler import Sampler
from chitu.runner.state import Drafter, NextInputs, PendingStep, RequestState, StepBatch


class Runner:
    """Starts a step without waiting for it.

    It waits for the previous step only after the next forward pass is queued, so the device never
    idles. That pass takes its newest tokens straight from the device. Sampling comes after the
    wait, since grammars and penalties need every token on the host.
    """

    def __init__(
        self,
        model: Decoder,
        graph: Graph,
        kv_cache: KVCache,
        vocabulary: Vocabulary,
        drafter: Drafter,
        profiler: Profiler,
    ) -> None:
        self._device, self._graph, self._kv_cache = model.ops.device, graph, kv_cache
        self._drafter, self._drafter_ready, self._profiler = drafter, False, profiler
        self._vocab_size = min(vocabulary.size, model.vocab_size)  # the embedding may be padded
        self._sampler = Sampler(model, self._vocab_size, profiler)
        self._grammars = GrammarCache(vocabulary, model.vocab_size)
        self._states: dict[int, RequestState] = {}  # by slot
        self._previous: PendingStep | None = None

    def __call__(self, step: Step) -> StepFuture:
        with self._profiler.step(step):
            began, previous, result = time.perf_counter(), self._previous, StepResult()
            released = self._prepare(step)
            if previous and previous.verifies_on_host:
                previous.result()
            draft = partial(self._draft_on_host, costs=step.draft_costs, result=result)
            # A pipeline's first stage needs the drafts, so there they go out with the result.
            if not step.tokens:
                self._load_drafter(step, result)
                draft(self._decoding(step), wait_for=previous)
            batch = StepBatch.of(step, self._states, previous)
            hidden = self._forward(batch, previous)
            if previous:
                previous.result()
                began = max(began, previous.finished or began)
            batch.mark_computed()
            self._tell_drafter(released, step.flushed)

            samples = self._sampler(batch, hidden)
            with self._timing_drafter(result):
                next_inputs = self._drafter.draft_on_device(
                    batch, hidden, samples.tokens, step.draft_costs
                )
            result.rows, result.compiled = batch.rows, self._grammars.take_compiled()
            self._previous = PendingStep(
                self._device,
                self._drafter,
                samples,
                next_inputs or NextInputs.without_drafts(samples),
                result,
                began,
                draft if step.tokens else None,
            )
            return self._previous

    def _prepare(self, step: Step) -> list[RequestState]:
        """Returns the requests that have left."""
        self._grammars.update(step.grammars)
        released = [state for slot in step.released if (state := self._states.pop(slot, None))]
        for new in step.new_requests:
            state = RequestState.of(new, self._grammars, self._device, self._vocab_size)
            self._states[new.slot] = state
        self._kv_cache.prepare(step)
        return released

    def _decoding(self, step: Step) -> list[RequestState]:
        """The requests that have room for drafts."""
        states = (self._states[slot] for slot in step.slots)
        return [s for s, n in zip(states, step.counts, strict=True) if n > 1 and s.is_decoding]

    def _load_drafter(self, step: Step, result: StepResult) -> None:
        if not self._drafter_ready and (step.draft_costs or not step.slots):
            with self._timing_drafter(result):
                self._drafter_ready = self._drafter.load_some(len(step.slots))
        result.drafter_ready = self._drafter_ready

    def _draft_on_host(
        self,
        states: list[RequestState],
        costs: DraftCosts | None,
        result: StepResult,
        wait_for: PendingStep | None = None,
    ) -> None:
        if not (states and self._drafter.needs_host(states, costs)):
            return
        if wait_for:
            wait_for.result()
        with self._timing_drafter(result), self._profiler.span("drafting", requests=len(states)):
            for state, draft in self._drafter.draft_on_host(states, costs).items():
                state.store_drafts(draft.tokens, speculative=draft.speculative)

    def _tell_drafter(self, released: list[RequestState], flushed: list[str]) -> None:
        """Only once the previous step is read, when all ranks know the same of each request."""
        for state in released:
            self._drafter.release(state)
        for owner in flushed:
            self._drafter.forget(owner)

    @contextmanager
    def _timing_drafter(self, result: StepResult) -> Iterator[None]:
        began = time.perf_counter()
        yield
        result.draft_seconds += time.perf_counter() - began
        result.draft_passes += self._drafter.take_passes()

    def _forward(self, batch: StepBatch, previous: PendingStep | None) -> Tensor:
        every_row = self._drafter.needs_hidden_states
        first_outputs = [
            0 if every_row or state.prompt_logprobs is not None else state.length - 1
            for state in batch.states
        ]
        tokens, patch = batch.tokens(), previous.patch(batch) if previous else None
        with self._profiler.span("forward", requests=len(batch.spans), rows=batch.rows):
            return self._graph.run(
                batch.spans, tokens, first_outputs, patch, has_prefill=batch.has_prefill
            )


class PipelineStageRunner:
    """Runs a stage before the last. It keeps no request state: such a step carries its tokens."""

    def __init__(self, graph: Graph, kv_cache: KVCache, profiler: Profiler) -> None:
        self._graph, self._kv_cache, self._profiler = graph, kv_cache, profiler
        self._empty_result: Future[StepResult] = Future()
        self._empty_result.set_result(StepResult())

    def __call__(self, step: Step) -> StepFuture:
        with self._profiler.step(step):
            self._kv_cache.prepare(step)
            spans = list(map(Span, step.slots, step.starts, step.counts))
            with self._profiler.span("forward", requests=len(spans), rows=sum(step.counts)):
                self._graph.run(spans, step.tokens, has_prefill=step.has_prefill)
        return self._empty_result


class KVConnector(Protocol):
    """The runner's half of a KV connector. It moves what its SchedulerConnector asks for."""

    def before_step(self, transfers: KVTransfers) -> None:
        """Starts loads in the background, and writes the finished ones to their pages."""

    def after_step(self, transfers: KVTransfers, future: StepFuture) -> StepFuture:
        """Saves KV that the step computes, and adds the transfers' progress to its result."""


def with_connector(runner: StepRunner, connector: KVConnector) -> StepRunner:
    def run(step: Step) -> StepFuture:
        if not step.transfers:
            return runner(step)
        connector.before_step(step.transfers)
        return connector.after_step(step.transfers, runner(step))

    return run
