"""Plans each step on one token budget, and folds its result back in. Plain data in and out."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from chitu.protocol.messages import Load, Output, Request
from chitu.protocol.step import NewRequest, Step, StepResult
from chitu.scheduler.block_manager import NO_SLOT, BlockManager
from chitu.scheduler.policies import Queue
from chitu.scheduler.sequence import Job, TokenBudget

# MERGED chitu.scheduler.grammars
# Keeps one request's grammar from holding up the others. It is the costly one that sits out.

SPARE = 8  # grammars that stay compiled with no request, as agents repeat their schemas
CHEAP_SECONDS = 0.003  # such masks never sit out
STEP_SECONDS = 0.1  # for all the costlier ones in a step
FADING = 0.8  # a step that was costly is likely to come again soon


@dataclass(slots=True)
class _Entry:
    number: int
    seconds: float | None = None  # that a first step may take; None until it is compiled
    jobs: set[Job] = field(default_factory=set)


class Grammars:
    """Has a grammar compiled when its request is about to be seated, and shares out mask time."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}  # the last to lose a request comes last
        self._compiling: dict[int, _Entry] = {}
        self._orders: dict[int, str | None] = {}
        self._numbers = count()
        self._costs: dict[Job, float] = {}  # what each one's next step may take
        self._spent = 0.0  # on the newcomers of this step

    @property
    def awaited(self) -> bool:
        """Whether steps must go on, if only to hear that a grammar is ready."""
        return bool(self._compiling)

    def ration(self, plan: dict[Job, int]) -> None:
        """Begins a step: takes out the costly jobs whose turn it is not."""
        self._spent = spent = 0.0
        costly = [job for job, cost in self._costs.items() if cost > CHEAP_SECONDS and job in plan]
        for job in sorted(costly, key=attrgetter("served")):
            if spent and spent + self._costs[job] > STEP_SECONDS:
                del plan[job]
            else:
                spent += self._costs[job]

    def admits(self, job: Job, source: str) -> bool:
        """Whether it may be seated in this step."""
        if not (entry := self._entries.get(source)):
            entry = self._entries[source] = _Entry(next(self._numbers))
            self._compiling[entry.number], self._orders[entry.number] = entry, source
        entry.jobs.add(job)
        if entry.seconds is None:
            return False
        if (cost := self._costs.setdefault(job, entry.seconds)) > CHEAP_SECONDS:
            if self._spent and self._spent + cost > STEP_SECONDS:
                return False
            self._spent += cost
        return True

    def take_orders(self) -> dict[int, str | None]:
        orders, self._orders = self._orders, {}
        return orders

    def observe(self, result: StepResult, jobs: Iterable[Job]) -> None:
        for number, seconds in result.compiled.items():
            if entry := self._compiling.pop(number, None):
                entry.seconds = seconds
        for job in jobs if result.grammar_seconds else ():
            if job in self._costs and job.lease.slot in result.grammar_seconds:
                latest = result.grammar_seconds[job.lease.slot]
                self._costs[job] = max(latest, FADING * self._costs[job])

    def release(self, job: Job, source: str) -> None:
        self._costs.pop(job, None)
        if not (entry := self._entries.pop(source, None)):
            return
        entry.jobs.discard(job)
        self._entries[source] = entry
        if not entry.jobs and entry.seconds is None:  # or others would wait for what nobody wants
            self._forget(source)
        unused = [each for each, kept in self._entries.items() if not kept.jobs]
        for each in unused[:-SPARE]:
            self._forget(each)

    def _forget(self, source: str) -> None:
        number = self._entries.pop(source).number
        self._compiling.pop(number, None)
        if self._orders.pop(number, None) is None:  # the runner has heard of it
            self._orders[number] = None


# MERGED chitu.scheduler.scheduler
# Plans each step on one token budget, and folds its result back in. Plain data in and out.

Plan = dict[Job, int]  # how many positions each job computes

LONGEST_EXPECTED = 4096  # output tokens. Agents allow 32,000, and a chat the whole context


@dataclass(slots=True)
class Flight:
    """A step whose result is not back yet."""

    number: int
    plan: Plan
    prompt_tokens: int


class Scheduler:
    def __init__(
        self,
        cache: BlockManager,
        queue: Queue,
        budget: TokenBudget,
        slots: int,
        conservativeness: float,
    ) -> None:
        self._cache, self._queue, self._budget = cache, queue, budget
        self._conservativeness = min(conservativeness, 1.0)
        self._jobs: dict[int, Job] = {}  # by id
        self._grammars = Grammars()
        self._numbers = count()
        self._running: dict[Job, None] = {}
        self._free_slots = list(reversed(range(slots)))
        self._most_prompts = slots  # in a step
        self._flights: deque[Flight] = deque()
        self._steps = 0
        self._preemptions = self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._proposed_drafts = self._accepted_drafts = self._prefilled_tokens = 0

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._flights)

    @property
    def unfinished(self) -> int:
        return len(self._jobs)

    @property
    def running(self) -> Collection[Job]:
        return self._running

    @property
    def could_admit(self) -> bool:
        return bool(self._queue and self._free_slots)

    def load(self) -> Load:
        return Load(
            running=len(self._running),
            waiting=len(self._queue),
            cache_usage=self._cache.usage,
            preemptions=self._preemptions,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            prefilled_tokens=self._prefilled_tokens,
            generated_tokens=self._generated_tokens,
            proposed_drafts=self._proposed_drafts,
            accepted_drafts=self._accepted_drafts,
        )

    def add(self, request: Request, now: float) -> None:
        lease = self._cache.enter(request.prompt + request.generated, request.extra_keys)
        job = Job(request, lease, self._budget.drafts(request), next(self._numbers), now)
        self._jobs[request.id] = job
        self._enqueue(job)

    def remove(self, request_id: int) -> None:
        """The one way out, for finished and aborted requests alike."""
        if job := self._jobs.pop(request_id, None):
            self._release_slot(job)
            self._queue.discard(job)
            self._cache.leave(job.lease)
            if job.request.grammar:
                self._grammars.release(job, job.request.grammar)

    def flush_cache(self, owner: str) -> None:
        self._cache.flush(owner)

    def schedule(self, now: float, *, admitting: bool = True) -> Step | None:
        """The next step, or None if nothing can be done until a result or a request comes."""
        self._steps += 1
        step = self._new_step()
        plan = self._next_tokens()
        self._grammars.ration(plan)
        chunks = self._share_budget(self._budget.tokens(decoding=bool(plan)), admitting, now, step)
        plan |= chunks
        step.reading = bool(chunks)
        for job in [j for j, n in plan.items() if j.planned + n + j.drafts > j.lease.capacity]:
            self._find_pages(job, plan, step)
        if not (plan or step.new_requests or step.transfers or self._grammars.awaited):
            return None
        step.grammars = self._grammars.take_orders()
        self._enter(plan, now, step)
        prompt_tokens = sum(count for job, count in chunks.items() if job in plan)
        self._flights.append(Flight(self._steps, plan, prompt_tokens))
        return step

    def update(self, result: StepResult) -> list[Output]:
        """Takes the result of the earliest step in flight."""
        flight = self._flights.popleft()
        self._budget.observe(flight.prompt_tokens, result.seconds)
        self._grammars.observe(result, flight.plan)
        self._prefilled_tokens += flight.prompt_tokens
        self._proposed_drafts += result.proposed_drafts
        self._accepted_drafts += result.accepted_drafts
        outputs = []
        for job, positions in flight.plan.items():
            if job.lease.slot == NO_SLOT or job.admitted_at > flight.number:
                continue  # removed or preempted since the step was planned
            job.computed += positions
            output = None
            if job.computed >= len(job.tokens):
                outputs.append(output := self._extend(job, result))
                if rejected := job.computed - (len(job.tokens) - 1):
                    job.computed -= rejected
                    job.planned -= rejected
                    job.known -= rejected
            self._cache.commit(job.lease, job.tokens, job.computed)
            if output and output.finish:
                self.remove(output.id)
        return outputs

    def _enqueue(self, job: Job) -> None:
        self._queue.add(job)

    def _new_step(self) -> Step:
        return Step()

    def _next_tokens(self) -> Plan:
        return {
            job: min(1 + job.drafts, job.most - job.known) if job.drafts else 1
            for job in self._running
            if job.planned + 1 == job.known < job.most
        }

    def _enter(self, plan: Plan, now: float, step: Step) -> None:
        step.slots, step.counts = [job.lease.slot for job in plan], list(plan.values())
        for job, positions in plan.items():
            job.served = now
            job.planned += positions
            if job.planned >= job.known:
                job.known = job.planned + 1  # this step will sample

    def _share_budget(self, budget: int, admitting: bool, now: float, step: Step) -> Plan:
        """Hands out prompt tokens in the policies' order, admitting requests on the way.

        A prompt too long for this step leaves half of the budget to much shorter ones behind it.
        """
        admitting &= bool(self._free_slots)
        reading = [job for job in self._running if job.planned + 1 < job.known]
        chunks: Plan = {}
        if not (reading or self._queue):
            return chunks
        cut: Job | None = None  # the first that did not fit
        longest = float("inf")
        for job in self._queue.order(reading, now, admitting=admitting):
            if not budget or len(chunks) == self._most_prompts:
                break
            waiting = job.lease.slot == NO_SLOT
            if waiting and not (admitting and self._free_slots):
                continue
            start = self._reusable(job) if waiting else job.planned
            if start is None:
                job.served = now  # something is computed for it, and that may need the turn
                continue
            if (gap := job.known - start) > longest:
                continue
            if gap > budget and not self._budget.splits:
                break
            if waiting and not self._admit(job, start, now, step):
                admitting = False  # or smaller requests would keep taking the room it needs
                continue
            if gap <= budget:
                chunks[job] = gap
            else:
                chunks[job] = (budget + 1) // 2
                cut, longest = cut or job, gap / 2
            budget -= chunks[job]
        if cut:
            chunks[cut] += budget
        self._queue.note_served(list(chunks))
        return chunks

    def _reusable(self, job: Job) -> int | None:
        """Its cached positions, or None if it should wait for a prefix or for its grammar."""
        if job.request.grammar and not self._grammars.admits(job, job.request.grammar):
            return None
        # The last token is always computed, for its logits; all are, to score the prompt.
        return self._cache.match(job.lease, 0 if _needs_scores(job) else job.known - 1)

    def _admit(self, job: Job, hit: int, now: float, step: Step) -> bool:
        if not self._reserve(job, hit, hit, step):
            return False
        self._queue.discard(job)
        self._slot(job, hit, step)
        if job.cached_tokens is None:
            job.cached_tokens, job.queued = hit, now - job.arrival
            self._cached_tokens += hit
            self._prompt_tokens += job.known
        return True

    def _reserve(self, job: Job, hit: int, start: int, step: Step) -> bool:
        """A slot, and pages up to `start`."""
        slot, most = self._free_slots[-1], job.most - 1  # the last token is never computed
        ahead = most - job.known
        if self._conservativeness < 1:
            ahead = int(min(ahead, LONGEST_EXPECTED) * self._conservativeness)
        goal = job.known + ahead
        if reserved := self._cache.admit(job.lease, slot, hit, start, goal, most, step):
            self._free_slots.pop()
        return reserved

    def _slot(self, job: Job, start: int, step: Step) -> None:
        self._running[job] = None
        job.planned, job.computed, job.admitted_at = start, start, self._steps
        generated, slot = job.tokens[len(job.request.prompt) :], job.lease.slot
        step.new_requests.append(
            NewRequest(slot, job.request, generated, start, _needs_scores(job))
        )

    def _find_pages(self, job: Job, plan: Plan, step: Step) -> None:
        """Preempts until the job has its pages. The oldest is spared, so it always advances."""
        while job in plan and not self._cache.grow(job.lease, job.reach(plan[job]), step):
            _, *others = sorted(self._running, key=attrgetter("number"))
            if not others or job.computed < job.planned < job.known - 1:
                del plan[job]  # its own steps in flight may hold pages that are about to come back
                return
            victim = min(reversed(others), key=attrgetter("request.priority"))
            plan.pop(victim, None)
            self._release_slot(victim)
            self._queue.add(victim)
            self._preemptions += 1

    def _release_slot(self, job: Job) -> None:
        if job.lease.slot != NO_SLOT:
            self._running.pop(job, None)
            self._free_slots.append(job.lease.slot)
            self._cache.release(job.lease)
            job.known, job.planned, job.drafted = len(job.tokens), 0, ()

    def _extend(self, job: Job, result: StepResult) -> Output:
        request, tokens, slot = job.request, job.tokens, job.lease.slot
        output = Output(id=request.id)
        if len(tokens) == len(request.prompt):
            output.cached_tokens, output.queued = job.cached_tokens or 0, job.queued
            output.prompt_logprobs = result.prompt_logprobs.get(slot, ())
        if slot in result.errors:
            output.finish, output.error = "error", result.errors[slot]
        elif slot in result.refusals:
            output.finish, output.error, output.refused = "error", result.refusals[slot], True
        elif not request.max_tokens:
            output.finish = "length"
        else:
            output.tokens = new = result.tokens[slot]
            tokens += new
            self._generated_tokens += len(new)
            if job.drafts:
                job.drafted = result.drafts.get(slot, ())
            if request.logprobs is not None:
                output.logprobs = result.logprobs[slot]
            if new[-1] in request.stop_tokens:
                output.finish = "stop"
            elif len(tokens) == job.most:
                output.finish = "length"
        return output


def _needs_scores(job: Job) -> bool:
    return job.request.prompt_logprobs is not None and not job.generated
