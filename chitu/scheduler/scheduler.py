"""Decides what each step computes, and applies its result. Plain data goes in and comes out.

A step has the next token of every decoding sequence, and then as many prompt tokens as one budget
allows. When pages run out, a sequence is preempted, and later computed again.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count, cycle
from operator import attrgetter
from typing import Any, Protocol

from msgspec.structs import asdict

from chitu.config.schema import PipelineConfig, SchedulerConfig
from chitu.protocol.messages import Load, Output, Request
from chitu.protocol.step import NewRequest, Step, StepResult
from chitu.scheduler.adapters import AdapterSlots
from chitu.scheduler.block_manager import NO_SLOT, BlockManager
from chitu.scheduler.budget import GrammarBudget, TokenBudget
from chitu.scheduler.drafting import DraftBudget
from chitu.scheduler.images import NO_TOWER, ImageScheduler, TowerCosts
from chitu.scheduler.policies import WaitingQueue
from chitu.scheduler.sequence import Sequence

Scheduled = dict[Sequence, int]  # how many positions each sequence computes in a step

_MAX_EXPECTED_OUTPUT = 4096  # tokens. Agents set max_tokens to 32,000 and use a small part


@dataclass(slots=True)
class _ScheduledStep:
    number: int
    scheduled: Scheduled
    prefill_tokens: int
    work: int  # those, and the vision tower's in the same unit


class Scheduler:
    def __init__(
        self,
        block_manager: BlockManager,
        waiting: WaitingQueue,
        budget: TokenBudget,
        drafting: DraftBudget,
        slots: int,
        conservativeness: float,
        connector: "SchedulerConnector | None" = None,
        lora_slots: int = 0,
        tower: TowerCosts = NO_TOWER,
    ) -> None:
        """`conservativeness` is the share of a request's output that admission leaves room for."""
        self.block_manager, self.waiting = block_manager, waiting
        self.running: dict[Sequence, None] = {}  # an ordered set
        self.sequences: dict[int, Sequence] = {}  # all unfinished ones, by request id
        self.free_slots = list(reversed(range(slots)))
        self._budget, self._grammars, self._connector = budget, GrammarBudget(), connector
        self._drafting, self._adapters = drafting, AdapterSlots(lora_slots)
        self._images = ImageScheduler(tower)
        self._released: list[int] = []  # slots, since the last step
        self._flushed: list[str] = []  # owners, likewise
        self._conservativeness = min(conservativeness, 1.0)
        self._max_prefills = slots  # in a step
        self._pending: deque[_ScheduledStep] = deque()  # whose results are not back yet
        self._arrivals, self._step_number = count(), 0
        self._preemptions = self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._proposed_drafts = self._accepted_drafts = self._prefilled_tokens = 0

    def add(self, request: Request, now: float) -> None:
        tokens = request.prompt + request.generated
        table = self.block_manager.add(tokens, request.extra_keys, request.images)
        seq = Sequence(request, table, self._budget.drafts(request), next(self._arrivals), now)
        self.sequences[request.id] = seq
        if not (self._connector and self._connector.claim(seq)):
            self.waiting.add(seq)

    def remove(self, request_id: int) -> None:
        """Frees all that a finished or aborted request holds."""
        if seq := self.sequences.pop(request_id, None):
            if self._connector:
                self._connector.release(seq)
            self._free_slot(seq)
            self.waiting.discard(seq)
            self.block_manager.remove(seq.block_table)
            if seq.request.grammar:
                self._grammars.release(seq, seq.request.grammar)

    def flush_cache(self, owner: str) -> None:
        self.block_manager.flush(owner)
        self._images.flush(owner)
        if owner not in self._flushed:
            self._flushed.append(owner)

    def schedule(self, now: float, *, admit: bool = True) -> Step | None:
        """The next step, or None if there is nothing to do until a result or a request comes."""
        self._step_number += 1
        step = Step()
        if self._connector:
            self._connector.schedule_loads(self, step, now)
        scheduled = self._schedule_decodes()
        self._grammars.begin_step(scheduled)
        budget = self._budget.tokens(decoding=bool(scheduled))
        prefills = self._schedule_prefills(budget, admit, now, step)
        self._plan_drafts(scheduled, prefills, step)
        scheduled |= prefills
        self._allocate_pages(scheduled, step)
        waits = self._grammars.compiling or self._drafting.loading  # for what a result will say
        if not (scheduled or step.new_requests or step.transfers or step.tower or waits):
            return None

        if self._connector:
            self._connector.schedule_saves(scheduled, step)
        step.has_prefill, step.grammars = bool(prefills), self._grammars.take_updates()
        step.released, step.flushed = self._released, self._flushed
        self._released, self._flushed = [], []
        step.dropped_images = self._images.take_dropped()
        self._fill_step(scheduled, now, step)
        prefill_tokens = sum(tokens for seq, tokens in prefills.items() if seq in scheduled)
        work = prefill_tokens + sum(each.cost for each in step.tower)
        self._pending.append(_ScheduledStep(self._step_number, scheduled, prefill_tokens, work))
        return step

    def update(self, result: StepResult) -> list[Output]:
        """Applies the result of the oldest pending step."""
        step = self._pending.popleft()
        self._budget.observe(step.work, result.seconds)
        self._drafting.observe(0 if step.work else len(step.scheduled), result)
        self._grammars.observe(result, step.scheduled)
        self._prefilled_tokens += step.prefill_tokens
        self._proposed_drafts += result.proposed_drafts
        self._accepted_drafts += result.accepted_drafts
        outputs, commit = [], self.block_manager.commit
        for seq, positions in step.scheduled.items():
            table, tokens = seq.block_table, seq.tokens
            if table.slot == NO_SLOT or seq.admitted_step > step.number:
                continue  # removed or preempted since the step was scheduled
            if table.slot in result.refusals:
                # Its adapter may have been left out, so it caches nothing and ends at any chunk.
                outputs.append(self._append_tokens(seq, result))
                self.remove(seq.request.id)
                continue
            seq.num_computed += positions
            output = None
            if seq.num_computed >= len(tokens):
                outputs.append(output := self._append_tokens(seq, result))
                if rejected := seq.num_computed - (len(tokens) - 1):
                    seq.roll_back(rejected)
            assert seq.num_computed <= seq.num_scheduled < seq.num_expected <= seq.max_len
            commit(table, tokens, seq.num_computed)
            if output and output.finish:
                self._finish(seq, output, result)
        if self._connector:
            outputs += self._connector.update(self, result)
        return outputs

    def preempt(self, seq: Sequence) -> None:
        """Sends a running sequence back to the queue. It keeps its tokens and loses its pages."""
        self._free_slot(seq)
        self.waiting.add(seq)
        self._preemptions += 1

    def match_prefix(self, seq: Sequence) -> int | None:
        """How many of its positions are cached. None: it must wait for a prefix or its grammar."""
        if seq.request.grammar and not self._grammars.admits(seq, seq.request.grammar):
            return None
        # Logits are not cached. The last position needs them, and all do for prompt logprobs.
        limit = 0 if seq.needs_prompt_logprobs else seq.num_expected - 1
        return self.block_manager.match(seq.block_table, limit)

    def allocate(self, seq: Sequence, cached: int, start: int, step: Step) -> bool:
        """Gives it a slot and pages up to position `start`, if there is room for it to grow."""
        limit = seq.max_len - 1  # the last token is sampled, but never computed
        output = limit - seq.num_expected
        if self._conservativeness < 1:
            output = int(min(output, _MAX_EXPECTED_OUTPUT) * self._conservativeness)
        slot, reserve = self.free_slots[-1], seq.num_expected + output
        if not self._adapters.has_room(seq) or not self.block_manager.allocate(
            seq.block_table, slot, cached, start, reserve, limit, step
        ):
            return False
        self.free_slots.pop()
        self._adapters.take(seq)
        return True

    def start(self, seq: Sequence, position: int, step: Step) -> None:
        """Makes an allocated sequence run from `position`. The KV before that is in its pages."""
        self.running[seq] = None
        seq.num_computed = seq.num_scheduled = position
        seq.admitted_step = self._step_number
        generated, slot = seq.tokens[len(seq.request.prompt) :], seq.block_table.slot
        step.new_requests.append(
            NewRequest(
                slot, seq.request, generated, position, seq.needs_prompt_logprobs, seq.adapter_slot
            )
        )

    @property
    def idle(self) -> bool:
        background = self._drafting.loading or (self._connector and self._connector.busy)
        return not (self.sequences or self._pending or background)

    def load(self) -> Load:
        connector = self._connector
        return Load(
            running=len(self.running),
            waiting=len(self.waiting) + (connector.num_loading if connector else 0),
            cache_usage=self.block_manager.usage,
            preemptions=self._preemptions,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            prefilled_tokens=self._prefilled_tokens,
            generated_tokens=self._generated_tokens,
            proposed_drafts=self._proposed_drafts,
            accepted_drafts=self._accepted_drafts,
            fetched_bytes=connector.loaded_bytes if connector else 0,
        )

    def _schedule_decodes(self) -> Scheduled:
        """One position, and room for its drafts, for each sequence with one token to compute."""
        return {
            seq: min(1 + seq.max_drafts, seq.max_len - seq.num_expected) if seq.max_drafts else 1
            for seq in self.running
            if seq.images_end < seq.num_scheduled + 1 == seq.num_expected < seq.max_len
        }

    def _plan_drafts(self, decodes: Scheduled, prefills: Scheduled, step: Step) -> None:
        """Says what drafts would cost in this step, or takes back the room for them."""
        tight = any(pool.available < 2 * len(decodes) for pool in self.block_manager.pools)
        costly = frozenset(seq.block_table.slot for seq in self._grammars.costly)
        busy = tight or bool(prefills or step.tower)
        step.draft_costs = self._drafting.costs(len(decodes), costly, busy=busy)
        if not step.draft_costs:
            decodes.update((seq, 1) for seq in decodes if not seq.request.grammar)

    def _schedule_prefills(self, budget: int, admit: bool, now: float, step: Step) -> Scheduled:
        """Spends the budget on prompts in the policies' order, and admits sequences on the way.

        A prompt that does not fit leaves half of the budget to much shorter ones behind it.
        """
        admit &= bool(self.free_slots)
        prefilling = [
            seq
            for seq in self.running
            if seq.num_scheduled + 1 < seq.num_expected or seq.num_scheduled < seq.images_end
        ]
        self._images.begin_step(prefilling)
        chunks: Scheduled = {}
        if not (prefilling or self.waiting):
            return chunks
        first_split: Sequence | None = None
        max_remaining = float("inf")
        for seq in self.waiting.order(prefilling, now, admit=admit):
            if not budget or len(chunks) == self._max_prefills:
                break
            is_waiting = seq.block_table.slot == NO_SLOT
            if is_waiting and not (admit and self.free_slots):
                continue
            start = self.match_prefix(seq) if is_waiting else seq.num_scheduled
            if start is None:
                seq.served = now  # it is not starving, and what it waits for may need the turn
                continue
            remaining = (rows := seq.num_expected - start) + self._images.work_left(seq, start)
            if remaining > max_remaining or self._images.must_wait(seq, start):
                continue
            if rows > budget and not self._budget.chunked:
                break
            if is_waiting and not self._admit(seq, start, now, step):
                admit = False  # or smaller requests would keep taking the room that it needs
                continue
            if remaining <= budget:
                chunks[seq] = remaining
            else:
                chunks[seq] = (budget + 1) // 2
                first_split, max_remaining = first_split or seq, remaining / 2
            budget -= chunks[seq]
        if first_split:
            chunks[first_split] += budget
        self.waiting.mark_served(chunks)
        self._images.spend(chunks, now, step)
        return chunks

    def _admit(self, seq: Sequence, cached: int, now: float, step: Step) -> bool:
        if not self.allocate(seq, cached, cached, step):
            return False
        self.waiting.discard(seq)
        self.start(seq, cached, step)
        if seq.cached_tokens is None:  # not again after a preemption
            seq.cached_tokens, seq.queue_seconds = cached, now - seq.arrival
            self._cached_tokens += cached
            self._prompt_tokens += seq.num_expected
        return True

    def _allocate_pages(self, scheduled: Scheduled, step: Step) -> None:
        """Preempts until every scheduled sequence has its pages, or has left the step."""
        ahead = self._budget.write_ahead
        growing = [
            seq
            for seq, positions in scheduled.items()
            if seq.num_scheduled + positions + ahead > seq.block_table.capacity
        ]
        for seq in growing:
            while seq in scheduled and not self.block_manager.grow(
                seq.block_table, seq.capacity_needed(scheduled[seq], ahead), step
            ):
                # The oldest is never preempted, so there is always progress.
                _, *younger = sorted(self.running, key=attrgetter("arrival_order"))
                # A pending chunk of its own prompt may free pages that a window has passed.
                pending = seq.num_computed < seq.num_scheduled < seq.num_expected - 1
                if pending or not (younger and self.block_manager.preempts):
                    del scheduled[seq]
                else:
                    victim = min(reversed(younger), key=attrgetter("request.priority"))
                    scheduled.pop(victim, None)
                    self.preempt(victim)

    def _fill_step(self, scheduled: Scheduled, now: float, step: Step) -> None:
        step.slots = [seq.block_table.slot for seq in scheduled]
        step.counts = list(scheduled.values())
        for seq, positions in scheduled.items():
            seq.served = now
            seq.num_scheduled += positions
            if seq.num_scheduled >= seq.num_expected:  # this step will sample
                seq.num_expected = seq.num_scheduled + 1

    def _append_tokens(self, seq: Sequence, result: StepResult) -> Output:
        request, tokens, slot = seq.request, seq.tokens, seq.block_table.slot
        output = Output(id=request.id)
        if len(tokens) == len(request.prompt):
            output.cached_tokens, output.queued = seq.cached_tokens or 0, seq.queue_seconds
            output.prompt_logprobs = result.prompt_logprobs.get(slot, ())
        if slot in result.errors:
            output.finish, output.error = "error", result.errors[slot]
        elif slot in result.refusals:
            output.finish, output.error, output.refused = "error", result.refusals[slot], True
        elif not request.max_tokens:
            output.finish = "length"
        else:
            output.tokens = sampled = result.tokens[slot]
            tokens += sampled
            self._generated_tokens += len(sampled)
            if seq.max_drafts:
                output.accepted_drafts = len(sampled) - 1
                seq.draft_tokens = result.drafts.get(slot, ())
            if request.logprobs is not None:
                output.logprobs = result.logprobs[slot]
            if sampled[-1] in request.stop_tokens:
                output.finish = "stop"
            elif len(tokens) == seq.max_len:
                output.finish = "length"
        return output

    def _finish(self, seq: Sequence, output: Output, result: StepResult) -> None:
        if self._connector and self._connector.keeps_pages(seq, output, result):
            del self.running[seq]
            self._adapters.release(seq)
            self.free_slots.append(seq.block_table.slot)
            seq.block_table.slot = NO_SLOT
        else:
            self.remove(output.id)

    def _free_slot(self, seq: Sequence) -> None:
        if seq.block_table.slot != NO_SLOT:
            self.running.pop(seq, None)
            self._adapters.release(seq)
            self._released.append(seq.block_table.slot)
            self.free_slots.append(seq.block_table.slot)
            self.block_manager.free(seq.block_table)
            seq.reset()


class SchedulerConnector(Protocol):
    """The scheduler's half of a KV connector, which loads KV from elsewhere or saves it there.

    It tells the runner's half (runner.KVConnector) what to move in `Step.transfers`.
    """

    loaded_bytes: int

    @property
    def num_loading(self) -> int:
        """Claimed sequences that have not started yet."""

    @property
    def busy(self) -> bool:
        """Whether it needs another step even if no sequence is left."""

    def claim(self, seq: Sequence) -> bool:
        """Whether it will load this new sequence's KV. If so, the sequence skips the queue."""

    def schedule_loads(self, scheduler: Scheduler, step: Step, now: float) -> None:
        """Comes first in a step. Calls `allocate` to begin a load, and `start` when it is done."""

    def schedule_saves(self, scheduled: Scheduled, step: Step) -> None:
        """Comes last in a step, before `num_scheduled` includes it."""

    def keeps_pages(self, seq: Sequence, output: Output, result: StepResult) -> bool:
        """Whether a finished sequence keeps its pages until it is removed. May edit the output."""

    def update(self, scheduler: Scheduler, result: StepResult) -> list[Output]:
        """Sees every result. Returns an output for each sequence that it ended."""

    def release(self, seq: Sequence) -> None:
        """Is told of every sequence that is removed."""


class PipelineScheduler(Scheduler):
    """Splits the work into micro-batches, each a step, so that every stage has one.

    The first stage needs the token that the last one samples, so a sequence decodes only when its
    previous step has returned. The chunks of a prompt need not wait.
    """

    def __init__(self, *args: Any, stages: int, config: PipelineConfig, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stages, self._config = stages, config
        self._max_prefills = self._batch_size(config.pp_micro_batch_size_prefill, self.free_slots)

    def _schedule_decodes(self) -> Scheduled:
        ready = [seq for seq in super()._schedule_decodes() if seq.num_expected == len(seq.tokens)]
        ready.sort(key=attrgetter("served"))
        size = self._batch_size(self._config.pp_micro_batch_size_decode, self.running)
        return {seq: 1 + len(seq.draft_tokens[: seq.max_drafts]) for seq in ready[:size]}

    def _fill_step(self, scheduled: Scheduled, now: float, step: Step) -> None:
        for seq, positions in scheduled.items():
            tokens = seq.tokens[seq.num_scheduled : seq.num_scheduled + positions]
            step.starts.append(seq.num_scheduled)
            step.tokens.append([*tokens, *seq.draft_tokens][:positions])
        super()._fill_step(scheduled, now, step)

    def _batch_size(self, setting: int | str, requests: Collection[object]) -> int:
        even = -(-len(requests) // self._stages)
        return min(setting, even) if isinstance(setting, int) else even


class DPScheduler:
    """One scheduler for each data-parallel rank. They step together, so an idle one steps empty."""

    def __init__(self, schedulers: list[Scheduler], config: SchedulerConfig) -> None:
        self.schedulers, self._config = schedulers, config
        self._round_robin = cycle(schedulers)
        self._delayed_steps = 0  # for which new prompts have been held back
        self._active: deque[list[bool]] = deque()  # for each pending step, the ranks with work

    def add(self, request: Request, now: float) -> None:
        if self._config.dp_balance == "round_robin":
            next(self._round_robin).add(request, now)
        else:
            min(self.schedulers, key=lambda each: len(each.sequences)).add(request, now)

    def remove(self, request_id: int) -> None:
        for each in self.schedulers:
            each.remove(request_id)

    def flush_cache(self, owner: str) -> None:
        for each in self.schedulers:
            each.flush_cache(owner)

    def schedule(self, now: float) -> list[Step] | None:
        unbalanced = bool(self._config.prefill_delay) and self._prefill_is_unbalanced()
        admit = not unbalanced or self._delayed_steps >= self._config.prefill_delay
        scheduled = [each.schedule(now, admit=admit) for each in self.schedulers]
        if not any(scheduled):
            return None
        self._delayed_steps = self._delayed_steps + 1 if unbalanced else 0
        self._active.append([step is not None for step in scheduled])
        steps = [step or Step() for step in scheduled]
        if any(step.has_prefill for step in steps):
            for step in steps:
                step.has_prefill = True
        return steps

    def update(self, results: list[StepResult]) -> list[Output]:
        ranks = zip(self.schedulers, results, self._active.popleft(), strict=True)
        return [out for each, result, active in ranks if active for out in each.update(result)]

    @property
    def idle(self) -> bool:
        return all(each.idle for each in self.schedulers)

    def load(self) -> Load:
        first, *others = (each.load() for each in self.schedulers)
        if not others:
            return first
        totals = {k: v + sum(getattr(o, k) for o in others) for k, v in asdict(first).items()}
        return Load(**totals | {"cache_usage": totals["cache_usage"] / len(self.schedulers)})

    def _prefill_is_unbalanced(self) -> bool:
        """Whether only some ranks could start a prefill, which all decoding would wait for."""
        can_admit = [bool(each.waiting and each.free_slots) for each in self.schedulers]
        running = [seq for each in self.schedulers for seq in each.running]
        all_decoding = bool(running) and all(seq.generated for seq in running)
        return any(can_admit) and not all(can_admit) and all_decoding
