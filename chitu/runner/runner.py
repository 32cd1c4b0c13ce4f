"""Runs a step on one rank: the forward pass, sampling, and drafts for the next step."""

import time
from concurrent.futures import Future
from typing import Protocol

from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import Span
from chitu.protocol.messages import Vocabulary
from chitu.protocol.step import KVTransfers, Step, StepFuture, StepResult, StepRunner
from chitu.runner.constraints import GrammarCache
from chitu.runner.graph import GraphRunner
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
        graph: GraphRunner,
        kv_cache: KVCache,
        vocabulary: Vocabulary,
        drafter: Drafter,
        profiler: Profiler,
    ) -> None:
        self._device, self._graph, self._kv_cache = model.ops.device, graph, kv_cache
        self._drafter, self._profiler = drafter, profiler
        self._vocab_size = min(vocabulary.size, model.vocab_size)  # the embedding may be padded
        self._sampler = Sampler(model, self._vocab_size, profiler)
        self._grammars = GrammarCache(vocabulary, model.vocab_size)
        self._states: dict[int, RequestState] = {}  # by slot
        self._previous: PendingStep | None = None

    def __call__(self, step: Step) -> StepFuture:
        with self._profiler.step(step):
            began, previous = time.perf_counter(), self._previous
            if previous and previous.drafts_on_host:
                previous.result()
            self._prepare(step)
            batch = StepBatch.of(step, self._states, previous)
            hidden = self._forward(batch, previous)
            if previous:
                previous.result()
            batch.mark_computed()

            samples = self._sampler(batch, hidden)
            next_inputs = self._drafter.draft_on_device(batch, hidden, samples.tokens)
            self._previous = PendingStep(
                self._device,
                self._drafter,
                samples,
                next_inputs or NextInputs.without_drafts(samples),
                self._grammars.take_compiled(),
                began,
            )
            return self._previous

    def _prepare(self, step: Step) -> None:
        self._grammars.update(step.grammars)
        for new in step.new_requests:
            state = RequestState.of(new, self._grammars, self._device, self._vocab_size)
            self._states[new.slot] = state
        self._kv_cache.prepare(step)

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

    def __init__(self, graph: GraphRunner, kv_cache: KVCache, profiler: Profiler) -> None:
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
