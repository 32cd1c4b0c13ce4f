"""Scheduling for pipeline stages: micro-batches, each a step, that keep every stage busy."""

from collections import deque
from itertools import cycle
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict

from chitu.config.schema import PipelineConfig, SchedulerConfig
from chitu.protocol.messages import Load, Output, Request
from chitu.protocol.step import Step, StepResult
from chitu.scheduler.scheduler import Plan, Scheduler

# MERGED chitu.scheduler.pipeline
# Scheduling for pipeline stages: micro-batches, each a step, that keep every stage busy.


class PipelineScheduler(Scheduler):
    """The first stage needs a token that the last one samples, so a request sits out until its
    step is back. The others fill that time, and so do a prompt's further chunks."""

    def __init__(self, *parts: Any, stages: int, config: PipelineConfig, **options: Any) -> None:
        super().__init__(*parts, **options)
        self._stages, self._config = stages, config
        self._most_prompts = self._limit(config.pp_micro_batch_size_prefill, len(self._free_slots))

    def _next_tokens(self) -> Plan:
        ready = [job for job in super()._next_tokens() if job.known == len(job.tokens)]
        ready.sort(key=attrgetter("served"))
        most = self._limit(self._config.pp_micro_batch_size_decode, len(self._running))
        return {job: 1 + len(job.drafted[: job.drafts]) for job in ready[:most]}

    def _enter(self, plan: Plan, now: float, step: Step) -> None:
        for job, count in plan.items():
            step.starts.append(job.planned)
            step.tokens.append([*job.tokens[job.planned :][:count], *job.drafted][:count])
        super()._enter(plan, now, step)

    def _limit(self, setting: int | str, requests: int) -> int:
        even = -(-requests // self._stages)
        return min(setting, even) if isinstance(setting, int) else even


# MERGED chitu.scheduler.balancer
# A scheduler for each data-parallel rank, behind the face of one.


class DPScheduler:
    """The ranks step together, so one with nothing to do gets an empty step."""

    def __init__(self, schedulers: list[Scheduler], config: SchedulerConfig) -> None:
        self._schedulers, self._config = schedulers, config
        self._turns = cycle(schedulers)
        self._delayed = 0  # steps for which new prompts have been held back
        self._taking_part: deque[list[bool]] = deque()  # in each step in flight

    @property
    def idle(self) -> bool:
        return all(each.idle for each in self._schedulers)

    def load(self) -> Load:
        first, *others = (each.load() for each in self._schedulers)
        if not others:
            return first
        totals = {k: v + sum(getattr(o, k) for o in others) for k, v in asdict(first).items()}
        return Load(**totals | {"cache_usage": totals["cache_usage"] / len(self._schedulers)})

    def add(self, request: Request, now: float) -> None:
        if self._config.dp_balance == "round_robin":
            next(self._turns).add(request, now)
        else:
            min(self._schedulers, key=lambda each: each.unfinished).add(request, now)

    def remove(self, request_id: int) -> None:
        for each in self._schedulers:
            each.remove(request_id)

    def flush_cache(self, owner: str) -> None:
        for each in self._schedulers:
            each.flush_cache(owner)

    def schedule(self, now: float) -> list[Step] | None:
        lopsided = bool(self._config.prefill_delay) and self._lopsided()
        admitting = not lopsided or self._delayed >= self._config.prefill_delay
        planned = [each.schedule(now, admitting=admitting) for each in self._schedulers]
        if not any(planned):
            return None
        self._delayed = self._delayed + 1 if lopsided else 0
        self._taking_part.append([step is not None for step in planned])
        steps = [step or Step() for step in planned]
        if any(step.reading for step in steps):
            for step in steps:
                step.reading = True
        return steps

    def update(self, results: list[StepResult]) -> list[Output]:
        ranks = zip(self._schedulers, results, self._taking_part.popleft(), strict=True)
        return [
            output for each, result, active in ranks if active for output in each.update(result)
        ]

    def _lopsided(self) -> bool:
        """Whether only some ranks would read prompts, while others' users wait for them."""
        could = [each.could_admit for each in self._schedulers]
        running = [job for each in self._schedulers for job in each.running]
        return any(could) and not all(could) and bool(running) and all(j.generated for j in running)
