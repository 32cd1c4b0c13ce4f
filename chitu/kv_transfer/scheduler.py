"""Scheduling for a worker that hands prompts over, or takes them: a prefix hit from elsewhere.

Handing over, a request stops at its first token. Its ranks pack its state as a parcel, and it keeps
its pages until it is aborted, so the pool bounds the parcels too.

Taking over, a request gets a slot and pages, and its ranks fetch what is not cached, while other
steps go on. It runs only when every rank has all of its part. Only a step writes to the pages, so
what arrives after an abort touches nothing.
"""

from bisect import insort
from typing import Any

from msgspec.structs import replace

from chitu.protocol.messages import KVHandle, Load, Output
from chitu.protocol.step import Fetch, Step, StepResult, Transfers
from chitu.scheduler.block_manager import NO_SLOT
from chitu.scheduler.parallel import PipelineScheduler
from chitu.scheduler.policies import DEPTH
from chitu.scheduler.scheduler import Plan, Scheduler
from chitu.scheduler.sequence import Job


class HandoverScheduler(Scheduler):
    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **options)
        self._expected: list[Job] = []  # by priority, and then by age
        self._fetching: dict[int, Job] = {}
        self._fetched: dict[int, Job] = {}
        self._forgotten: list[int] = []  # which the ranks have yet to hear
        self._fetched_bytes = 0

    @property
    def idle(self) -> bool:
        return super().idle and not self._forgotten

    def load(self) -> Load:
        load, coming = (
            super().load(),
            len(self._expected) + len(self._fetching) + len(self._fetched),
        )
        return replace(load, waiting=load.waiting + coming, fetched_bytes=self._fetched_bytes)

    def remove(self, request_id: int) -> None:
        if job := self._jobs.get(request_id):
            unused = self._fetching.pop(request_id, None) or self._fetched.pop(request_id, None)
            if unused or job.request.keeps_kv:
                self._forgotten.append(request_id)
            elif job.request.kv_handle and job in self._expected:
                self._expected.remove(job)
        super().remove(request_id)

    def update(self, result: StepResult) -> list[Output]:
        outputs = super().update(result)
        for output in outputs:
            if output.kv_handle:
                job = self._jobs[output.id]
                del self._running[job]
                self._free_slots.append(job.lease.slot)
                job.lease.slot = NO_SLOT
        for request_id, size in result.fetched.items():
            if fetched := self._fetching.pop(request_id, None):
                self._fetched[request_id] = fetched
                self._fetched_bytes += size
        for request_id, reason in result.unfetched.items():
            if request_id in self._fetching:
                self.remove(request_id)
                outputs.append(Output(id=request_id, finish="error", error=reason, blameless=True))
        return outputs

    def _enqueue(self, job: Job) -> None:
        if job.request.kv_handle:
            job.cached_tokens = 0  # its prompt was counted where it was read
            insort(self._expected, job, key=lambda each: -each.request.priority)
        else:
            super()._enqueue(job)

    def _new_step(self) -> Step:
        step, transfers = Step(), Transfers(self._forgotten, unpack=list(self._fetched))
        for job in self._fetched.values():
            self._slot(job, job.known - 1, step)
        self._forgotten, self._fetched = [], {}
        for job in self._expected[:DEPTH]:
            if self._queue or not self._free_slots:  # those that were preempted go first
                break
            if (hit := self._reusable(job)) is None:
                continue  # another is fetching the same
            if not self._reserve(job, hit, job.known - 1, step):
                break
            assert job.request.kv_handle
            self._expected.remove(job)
            self._fetching[job.request.id] = job
            transfers.fetch.append(
                Fetch(job.request.id, job.lease.slot, job.request.kv_handle, hit)
            )
        if self._fetching or transfers.forget or transfers.unpack:
            step.transfers = transfers
        return step

    def _enter(self, plan: Plan, now: float, step: Step) -> None:
        for job, positions in plan.items():
            if job.request.keeps_kv and job.planned + positions >= job.known:
                step.transfers = step.transfers or Transfers()
                step.transfers.pack.append((job.request.id, job.lease.slot, job.known))
        super()._enter(plan, now, step)

    def _extend(self, job: Job, result: StepResult) -> Output:
        output = super()._extend(job, result)
        if job.request.keeps_kv and output.finish == "length":
            output.finish, output.kv_handle = (
                None,
                KVHandle(output.id, job.most - 1, result.holders),
            )
        return output


class PipelineHandoverScheduler(HandoverScheduler, PipelineScheduler):
    pass
