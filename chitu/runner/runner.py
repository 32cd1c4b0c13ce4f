"""Starts a step: a forward pass, samples, and then drafts for the next."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

from torch import Tensor

from chitu.models.base import Decoder
from chitu.protocol.messages import Vocabulary
from chitu.protocol.step import Outcome, Step, StepResult
from chitu.runner.constraints import GrammarCompiler
from chitu.runner.drafters import HostDrafter
from chitu.runner.flight import Ahead, Flight
from chitu.runner.graph import GraphRunner, Piece
from chitu.runner.kv_cache import KVCache
from chitu.runner.mtp import MtpDrafter
from chitu.runner.profiler import Run, Trace, size_of_pass
from chitu.runner.sampler import Choice, Scores, choices_of, sample, score_prompts
from chitu.runner.state import RequestState, Span

# MERGED chitu.runner.runner
# Starts a step: a forward pass, samples, and then drafts for the next.


class Runner:
    """It never waits for the step that it starts, and for the one before only once the device has
    a forward pass to get on with. That pass takes the newest tokens from the device, and sampling,
    which grammars and penalties steer from the host, knows them all."""

    def __init__(
        self,
        model: Decoder,
        storage: KVCache,
        *,
        max_rows: int,
        buckets: Sequence[int],
        vocabulary: Vocabulary,
        drafter: HostDrafter,
        mtp: MtpDrafter | None,
    ) -> None:
        self._model, self._device, self._storage = model, model.ops.device, storage
        self._graph = GraphRunner(model, model.forward, storage.caches, max_rows, buckets)
        self._grammars = GrammarCompiler(vocabulary, model.vocab_size)
        self._drafter, self._mtp = drafter, mtp
        self._vocabulary = min(vocabulary.size, model.vocab_size)  # the embedding may be padded
        self._slots: dict[int, RequestState] = {}
        self._flight: Flight | None = None

    def __call__(self, step: Step) -> Outcome:
        began, earlier = time.perf_counter(), self._flight
        if earlier and earlier.needs_host:
            earlier.result()
        self._grammars.prepare(step.grammars)
        for new_request in step.new_requests:
            self._slots[new_request.slot] = RequestState.take(
                new_request, self._grammars, self._device, self._vocabulary
            )
        self._storage.prepare(step)
        spans = self._lay_out(step)
        patch = earlier.patch(spans) if earlier else None
        hidden = self._graph.run(list(map(self._piece, spans)), patch, reading=step.reading)
        if earlier:
            earlier.result()
        for span in spans:  # accepted drafts have moved them on
            span.start, span.end = span.slot.computed, span.slot.computed + span.end - span.start
            span.slot.computed = span.end
        self._flight = self._finish(spans, hidden, step.reading, began)
        self._flight.compiled = self._grammars.news()
        return self._flight

    def traced(self, trace: Trace) -> Run:
        trace.probe(self._graph, "run", "forward", size_of_pass)
        trace.probe(self._model, "logits", "head", lambda hidden: {"rows": len(hidden)})
        trace.probe(self, "_sample", "sampling", lambda logits, _: {"rows": len(logits)})
        if self._mtp:
            trace.probe(self._mtp, "draft", "drafting", lambda spans, *_: {"requests": len(spans)})
        elif self._drafter.ngrams:
            trace.probe(self._drafter, "draft", "drafting")
        return trace.steps(self, self._model.ops)

    def _lay_out(self, step: Step) -> list[Span]:
        spans, row = [], 0
        for number, count in zip(step.slots, step.counts, strict=True):
            slot = self._slots[number]
            end = min(slot.computed + count, slot.length + self._is_carried(slot) + slot.drafts)
            spans.append(Span(slot, slot.computed, end, row))
            row += end - slot.computed
        return spans

    def _is_carried(self, slot: RequestState) -> bool:
        """Whether it has a token that the host has not seen."""
        return self._flight is not None and slot in self._flight.carried

    def _piece(self, span: Span) -> Piece:
        slot = span.slot
        all_wanted = self._mtp or slot.prompt_logprobs is not None
        unsure = bool(self._mtp) and self._is_carried(slot)
        return span.piece(wanted_from=0 if all_wanted else slot.length - 1, unsure=unsure)

    def _finish(self, spans: list[Span], hidden: Tensor, reading: bool, began: float) -> Flight:
        model, device = self._model, self._device
        prompt_scores = score_prompts(model, spans, hidden, self._vocabulary)
        choices = [choices_of(span) for span in spans if span.samples]
        rows = [row for span in spans for row in span.sampled_rows]
        logits = model.logits(device.select(hidden, rows))
        samples, scores = self._sample(logits, [each for own in choices for each in own])
        if self._mtp:
            ahead = self._mtp.draft(spans, hidden, samples, reading)
        else:  # any drafts are the host's, and then the next step waits and takes nothing from here
            ahead = Ahead([own[0].slot for own in choices], samples[:, None], [0] * len(choices))
        return Flight(device, self._drafter, choices, samples, ahead, scores, prompt_scores, began)

    def _sample(self, logits: Tensor, choices: list[Choice]) -> tuple[Tensor, Scores | None]:
        ops, device, vocabulary = self._model.ops, self._device, self._vocabulary
        tops = [choice.slot.request.logprobs for choice in choices]
        if not (asking := {row: top for row, top in enumerate(tops) if top is not None}):
            return sample(ops, logits, choices, vocabulary), None
        logprobs = device.select(logits, list(asking)).log_softmax(1)  # before they are steered
        samples = sample(ops, logits, choices, vocabulary)
        chosen = device.select(samples, list(asking))
        return samples, Scores(device, logprobs, chosen, list(asking.values()), vocabulary)


# MERGED chitu.runner.relay
# Carries out a step on a pipeline stage before the last.


class PipelineStageRunner:
    """It knows nothing of requests: a pipelined step spells out its tokens."""

    def __init__(
        self, model: Decoder, storage: KVCache, *, max_rows: int, buckets: Sequence[int]
    ) -> None:
        self._ops, self._storage = model.ops, storage
        self._graph = GraphRunner(model, model.forward, storage.caches, max_rows, buckets)
        self._nothing: Future[StepResult] = Future()
        self._nothing.set_result(StepResult())

    def __call__(self, step: Step) -> Outcome:
        self._storage.prepare(step)
        pieces = list(map(Piece, step.slots, step.starts, step.tokens))
        self._graph.run(pieces, reading=step.reading)
        return self._nothing

    def traced(self, trace: Trace) -> Run:
        trace.probe(self._graph, "run", "forward", size_of_pass)
        return trace.steps(self, self._ops)
