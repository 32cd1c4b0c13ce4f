"""Drafts with a cheaper model on the CPU kernels: a small one, or a 4-bit copy of the target."""

import logging
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import Span
from chitu.ops.cpu.builds import PANEL
from chitu.ops.cpu.drafting import COPY_ENCODING, DraftEdits, DraftRound
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.cpu.matrix import NativeMatrix
from chitu.ops.types import SAMPLING_ROW, Batch, PagedCache
from chitu.protocol.step import DraftCosts
from chitu.runner.drafters.acceptance import Acceptance, best_round
from chitu.runner.graph import GraphRunner
from chitu.runner.sampler import fixed_edits, has_edits, sampling_params
from chitu.runner.state import Draft, Drafter, RequestState, SamplePoint
from chitu.weights.parameters import MatrixParameter

log = logging.getLogger(__name__)

MAX_REQUESTS = 8  # that a model drafts for in a step. With more, arithmetic is the limit
DRAFT_CONTEXT = 2048  # tokens that a small model sees, which keeps its passes quick
CATCH_UP_ROWS = 256  # of a request's earlier tokens, that a small model reads in a step
_SINK_TOKENS = 4  # stay at the start of a shortened text, since attention leans on them
_ROWS_PER_PASS = 16  # of catching up, that take as long as one pass
_EXPECTED_OUTPUT = 64  # tokens, over which catching up has to pay
_COPY_WEIGHTS = 1 << 27  # that are rounded in a step
_COPY_REQUESTS = 2  # a step with more makes no part of the copy

# That a draft is accepted, by its grade.
_SMALL_MODEL_RATES = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96, 0.99)
_COPY_RATES = (0.5, 0.65, 0.8, 0.9, 0.96, 0.99, 0.99, 0.99)

Tokens = NDArray[np.int32]


class TargetVocabulary(NamedTuple):
    """A draft model with the same tokenizer may be padded to another width."""

    size: int  # tokens that can be sampled
    padded: int  # the width of the target's logits


class _ModelDrafter(Drafter):
    """A draft gets the noise, penalties and constraints of the sample that will verify it."""

    def __init__(
        self, model: Decoder, max_drafts: int, vocabulary: TargetVocabulary, rates: Sequence[float]
    ) -> None:
        assert isinstance(model.ops, CpuOps)
        self._model, self._ops = model, model.ops
        self._max_drafts, self._vocabulary = max_drafts, vocabulary
        self._acceptance, self._passes = Acceptance(rates), 0
        self._warm = False

    @abstractmethod
    def _unread(
        self, states: list[RequestState], costs: DraftCosts
    ) -> dict[RequestState, tuple[Span, Tokens]]:
        """For the requests that can draft now: the last rows that the model has yet to compute."""

    def _record(self, caches: Mapping[str, PagedCache], max_rows: int) -> None:
        model = self._model

        def logits_of(inputs: Tensor) -> Tensor:
            assert model.head
            tokens, positions, slots = inputs
            hidden = model.forward(Batch(tokens, positions, slots, caches))
            return model.head(hidden[:, : model.hidden_size])

        self._graph = GraphRunner(model, model.forward, caches, max_rows, [max_rows])
        self._loop = self._ops.record_drafting(logits_of, MAX_REQUESTS)

    def draft_on_host(
        self, states: Sequence[RequestState], costs: DraftCosts | None
    ) -> dict[RequestState, Draft]:
        if not (costs and states) or (costs.row and len(states) > MAX_REQUESTS):
            return {}
        limits, speed_up = self._plan(states[:MAX_REQUESTS], costs)
        unread = self._unread(sorted(limits, key=lambda state: -limits[state]), costs)
        if not unread:
            return {}
        states, (spans, tokens) = list(unread), zip(*unread.values(), strict=True)
        # Time is worth more tokens the quicker a round is, so the costs rise with its speed-up.
        round = self._new_round(
            states, spans, limits, costs.row * speed_up, costs.forward * speed_up
        )
        hidden = self._graph.run(spans, tokens, round.positions, has_prefill=False)
        last_rows = np.cumsum([span.rows for span in spans]) - 1
        self._loop.start(round, self._model.logits(hidden[last_rows]))
        if any(state.grammar for state in states):
            self._run_with_grammars(round, states)
        else:
            self._loop.run(round, len(states), range(round.limits[0]))
        self._passes += int((round.drafts >= 0).sum(1).max())
        if not self._warm:  # it touched new memory, and a cost that high would end all drafting
            self._warm = True
            self._spoil_timing()
        return self._worth_verifying(round, states)

    def needs_host(self, states: Collection[RequestState], costs: DraftCosts | None) -> bool:
        return costs is not None

    def observe(self, state: RequestState, proposed: int, accepted: int) -> None:
        self._acceptance.observe(state, proposed, accepted)

    def take_passes(self) -> int:
        passes, self._passes = self._passes, 0
        return max(passes, 0)

    def _spoil_timing(self) -> None:
        """This step's time is not that of its passes."""
        self._passes = -self._max_drafts

    def _plan(
        self, states: Sequence[RequestState], costs: DraftCosts
    ) -> tuple[dict[RequestState, int], float]:
        """The most drafts for each request that should get any, and the speed-up to expect."""
        acceptance, rate = self._acceptance, self._acceptance.mean_rate
        most = 1 if costs.row and not costs.forward else self._max_drafts  # until it is timed
        rooms = {s: room for s in states if (room := min(most, s.draft_room(s.length)))}
        paying = list(rooms)
        while paying:  # those that stay share the cost of a pass
            cost = costs.row + costs.forward / len(paying)
            rounds = {s: best_round(acceptance.chances(s, [rate] * rooms[s]), cost) for s in paying}
            if all(count for count, _ in rounds.values()):
                speed_up = sum(speed for _, speed in rounds.values()) / len(rounds)
                return {state: rooms[state] for state in paying}, speed_up
            paying = [state for state, (count, _) in rounds.items() if count]
        # A probe may cost far more than this, if a small model has to catch up first.
        cost, overspent = costs.row + costs.forward, costs.overspent
        return {s: 1 for s in rooms if acceptance.probes(s, rate, cost, overspent=overspent)}, 0.0

    def _new_round(
        self,
        states: Sequence[RequestState],
        spans: Sequence[Span],
        limits: Mapping[RequestState, int],
        row_cost: float,
        forward_cost: float,
    ) -> DraftRound:
        model, acceptance, depths = self._model, self._acceptance, range(limits[states[0]])
        rates = [*acceptance.rates, acceptance.mean_rate]
        params = [[sampling_params(s, s.length + depth) for depth in depths] for s in states]
        return DraftRound(
            slots=[span.slot for span in spans],
            positions=[span.start + span.rows - 1 for span in spans],
            limits=np.array([limits[state] for state in states], np.int32),
            params=np.array(params, SAMPLING_ROW),
            chances=np.array([acceptance.chances(state, rates) for state in states], np.float32),
            row_cost=row_cost,
            forward_cost=forward_cost,
            vocab_size=self._vocabulary.size,
            logit_scale=model.logit_scale,
            soft_cap=model.logit_soft_cap or 0.0,
            edits=self._edits(states) if any(map(has_edits, states)) else None,
        )

    def _edits(self, states: Sequence[RequestState]) -> DraftEdits:
        """The first draft's constraints hold for the round, except for a grammar's."""
        width = self._vocabulary.padded
        counts = np.full((len(states), width), -1, np.float32)
        for row, state in zip(counts, states, strict=True):
            row[state.tokens] = 0
            np.add.at(row, state.output(state.length), np.float32(1))
        penalties = [
            (each.repetition_penalty, each.presence_penalty, each.frequency_penalty)
            for each in (state.request.sampling for state in states)
        ]
        bias = fixed_edits(self._ops.device, _first_points(states), width)
        return DraftEdits(bias, torch.from_numpy(counts), torch.tensor(penalties).float())

    def _run_with_grammars(self, round: DraftRound, states: Sequence[RequestState]) -> None:
        """llguidance is called from Python, so here the loop comes back for each token's mask."""
        assert round.edits
        points, bias = _first_points(states), round.edits.bias
        for depth in range(round.limits[0]):
            if depth:
                bias[: len(points)] = fixed_edits(self._ops.device, points, bias.shape[1])
            points = points[: self._loop.run(round, len(points), range(depth, depth + 1))]
            if not points:
                break
            for row, (state, length, grammar) in enumerate(points):
                drafts = round.drafts[row, : depth + 1].clip(min=0)
                state.store_drafts(drafts, speculative=True)
                points[row] = SamplePoint(
                    state, length + 1, grammar and grammar.after(int(drafts[-1]))
                )
        for state in states:
            state.store_drafts([], speculative=True)

    def _worth_verifying(
        self, round: DraftRound, states: Sequence[RequestState]
    ) -> dict[RequestState, Draft]:
        chances = np.take_along_axis(round.chances, round.grades, 1)
        likely = chances.cumprod(1) >= round.row_cost
        likely[:, 0] = True  # its outcome is what the request's record learns from
        counts, drafts = (likely & (round.drafts >= 0)).cumprod(1).sum(1), {}
        for state, count, tokens, grades in zip(
            states, counts, round.drafts, round.grades, strict=True
        ):
            if count:
                self._acceptance.expect(state, grades[:count].tolist())
                drafts[state] = Draft(tokens[:count])
        return drafts


def _first_points(states: Sequence[RequestState]) -> list[SamplePoint]:
    return [SamplePoint(s, s.length, s.grammar and s.grammar.untimed()) for s in states]


@dataclass(eq=False)
class _DraftSlot:
    index: int
    state: RequestState | None = None  # that uses it
    keys: tuple[str, ...] = ()  # of the request that last did
    tokens: Tokens = field(default_factory=lambda: np.zeros(0, np.int32))  # whose KV it has


class SmallModelDrafter(_ModelDrafter):
    """It has a small KV cache of its own, and reads a request's tokens only once it is to draft.

    So it costs a busy server nothing, and takes no part in paging, preemption or KV transfers.
    """

    def __init__(
        self,
        model: Decoder,
        caches: Mapping[str, PagedCache],
        max_drafts: int,
        vocabulary: TargetVocabulary,
        *,
        remembers: bool,
    ) -> None:
        """The caches have MAX_REQUESTS slots. If it `remembers`, a key's requests reuse them."""
        self._context, self._remembers = min(DRAFT_CONTEXT, model.context), remembers
        super().__init__(model, min(max_drafts, self._context // 4), vocabulary, _SMALL_MODEL_RATES)
        self._slots = [_DraftSlot(index) for index in range(MAX_REQUESTS)]
        self._record(caches, CATCH_UP_ROWS + 2 * MAX_REQUESTS)

    def draft_on_host(
        self, states: Sequence[RequestState], costs: DraftCosts | None
    ) -> dict[RequestState, Draft]:
        drafts = super().draft_on_host(states, costs)
        for slot in self._slots:
            if slot.state in drafts:  # the last draft has not been an input
                slot.tokens = np.concatenate(
                    [slot.tokens, drafts[slot.state].tokens[:-1]], dtype=np.int32
                )
        return drafts

    def release(self, state: RequestState) -> None:
        for slot in self._slots:
            if slot.state is state:
                slot.state, slot.tokens = None, slot.tokens if self._remembers else slot.tokens[:0]

    def forget(self, owner: str) -> None:
        for slot in self._slots:
            if not slot.state and slot.keys[:1] == (owner,):
                slot.tokens = slot.tokens[:0]

    def _unread(
        self, states: list[RequestState], costs: DraftCosts
    ) -> dict[RequestState, tuple[Span, Tokens]]:
        ready, budget = {}, CATCH_UP_ROWS
        for state in states:
            text = self._text(state)
            slot, known = self._slot_for(state, text, states)
            behind = max(len(text) - known - 2, 0)  # rows, beyond those that any round has
            if behind and not (budget and self._pays_to_catch_up(state, behind, costs)):
                continue
            end = len(text) if behind <= budget else known + budget
            slot.state, slot.keys, slot.tokens = state, state.request.extra_keys, text[:end].copy()
            span = Span(slot.index, known, end - known)
            if behind <= budget:
                ready[state] = (span, text[known:])
            else:
                self._graph.run([span], [text[known:end]], [end], has_prefill=True)
            budget -= min(behind, budget)
        if CATCH_UP_ROWS - budget > self._max_drafts:
            self._spoil_timing()
        return ready

    def _text(self, state: RequestState) -> Tokens:
        """All of its tokens, or the first few and the latest. They move on by half the context."""
        excess, stride = state.length + self._max_drafts - self._context, self._context // 2
        if excess <= 0:
            return state.tokens
        skipped = -(-excess // stride) * stride
        return np.concatenate([state.tokens[:_SINK_TOKENS], state.tokens[_SINK_TOKENS + skipped :]])

    def _slot_for(
        self, state: RequestState, text: Tokens, drafting: Collection[RequestState]
    ) -> tuple[_DraftSlot, int]:
        """Its own, or else the spare one that knows most of the text; and how much it knows."""

        def known(slot: _DraftSlot) -> int:
            if slot.keys != state.request.extra_keys or not (
                self._remembers or slot.state is state
            ):
                return 0
            size = min(len(slot.tokens), len(text) - 1)  # the last token's logits are needed
            return int(np.append(slot.tokens[:size] == text[:size], False).argmin())

        own = [slot for slot in self._slots if slot.state is state]
        spare = own or [slot for slot in self._slots if slot.state not in drafting]
        slot = max(spare, key=lambda slot: (slot.state is None, known(slot)))
        self._slots.remove(slot)
        self._slots.append(slot)  # so that a tie goes to the least recently used
        return slot, known(slot)

    def _pays_to_catch_up(self, state: RequestState, rows: int, costs: DraftCosts) -> bool:
        tokens = min(state.draft_room(state.length), _EXPECTED_OUTPUT)
        _, speed_up = best_round([self._acceptance.mean_rate] * 2, costs.row + costs.forward)
        return rows / _ROWS_PER_PASS * costs.forward <= tokens * (1 - 1 / speed_up)


class SelfDrafter(_ModelDrafter):
    """It reads the target's own KV, and writes only the positions that this step will overwrite."""

    def __init__(
        self,
        target: Decoder,
        twin: Decoder,
        copied: Collection[MatrixParameter],
        caches: Mapping[str, PagedCache],
        max_drafts: int,
        vocabulary: TargetVocabulary,
    ) -> None:
        """`twin` was built as `target` was, and is not loaded. It shares what is not `copied`."""
        # A tied embedding stays exact, although the head is rounded.
        super().__init__(
            replace(twin, embedding=target.embedding), max_drafts, vocabulary, _COPY_RATES
        )
        self._caches = caches
        self._uncopied: deque[tuple[NativeMatrix, NativeMatrix, range]] = deque()
        twin.share_weights(target)
        for matrix, source in zip(
            twin.parameters.matrices, target.parameters.matrices, strict=True
        ):
            if source in copied:
                matrix.value = self._plan_copy(source)
        self._ready = False

    def load_some(self, decoding: int) -> bool:
        if self._ready or decoding > _COPY_REQUESTS:
            return self._ready
        self._spoil_timing()
        done = 0
        while self._uncopied and done < _COPY_WEIGHTS:
            matrix, copy, outputs = self._uncopied.popleft()
            self._ops.requantize(matrix, copy, outputs)
            done += len(outputs) * matrix.inputs
        if not self._uncopied:
            self._record(self._caches, MAX_REQUESTS)
            self._ready = True
            log.info("the 4-bit copy is ready to draft")
        return self._ready

    def draft_on_host(
        self, states: Sequence[RequestState], costs: DraftCosts | None
    ) -> dict[RequestState, Draft]:
        return super().draft_on_host(states, costs) if self._ready else {}

    def _unread(
        self, states: list[RequestState], costs: DraftCosts
    ) -> dict[RequestState, tuple[Span, Tokens]]:
        return {
            state: (Span(state.slot, state.length - 1, 1), state.tokens[-1:]) for state in states
        }

    def _plan_copy(self, parameter: MatrixParameter) -> NativeMatrix:
        (outputs, inputs), original = parameter.shape, parameter.value
        assert isinstance(original, NativeMatrix)
        bias = parameter.bias.value if parameter.bias else None
        copy = self._ops.matrix(parameter.shape, COPY_ENCODING, torch.int8, bias)
        height = max(_COPY_WEIGHTS // 4 // inputs // PANEL, 1) * PANEL
        for first in range(0, outputs, height):
            self._uncopied.append((original, copy, range(first, min(first + height, outputs))))
        return copy
