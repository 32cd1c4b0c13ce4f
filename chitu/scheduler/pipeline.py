"""Scheduling for pipeline stages: micro-batches, each a step, that keep every stage busy."""

from operator import attrgetter
from typing import Any

from chitu.config.schema import PipelineConfig
from chitu.protocol.step import Step
from chitu.scheduler.scheduler import Plan, Scheduler


class PipelineScheduler(Scheduler):
    """The first stage needs a token that the last one samples, so a request sits out until its
    step is back. The others fill that time, and so do a prompt's further chunks."""

    def __init__(self, *parts: Any, stages: int, config: PipelineConfig, **options: Any) -> None:
        super().__init__(*parts, **options)
        self._stages, self._config = stages, config
        self._most_prompts = self._limit(config.pp_micro_batch_size_prefill, len(self._free_seats))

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
