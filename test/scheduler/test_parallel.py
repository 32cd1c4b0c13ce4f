"""Micro-batches for pipeline stages, and sharing requests among data-parallel ranks."""

from collections import deque

import pytest

from chitu.config.schema import PipelineConfig, SchedulerConfig
from chitu.protocol.messages import Request
from chitu.scheduler.scheduler import DPScheduler
from support.hashing import build


def asked(number, prompt=3, output=40):
    return Request(id=number, prompt=[number] * prompt, max_tokens=output)


def pipelined_steps(requests, stages, **settings):
    """Each step, and how many were in flight once it had been planned."""
    scheduler, _, runner = build(pp_size=stages, **settings)
    for request in requests:
        scheduler.add(request, 0)
    in_flight, steps = deque(), []
    while not scheduler.idle:
        while len(in_flight) < stages and (step := scheduler.schedule(len(steps))):
            in_flight.append(step)
            steps.append((step, len(in_flight)))
        scheduler.update(runner.run(in_flight.popleft()))
    return steps


def test_even_micro_batches_keep_every_stage_busy():
    steps = pipelined_steps(map(asked, range(12)), stages=4)
    assert {(len(step.slots), depth) for step, depth in steps[10:-20]} == {(3, 4)}


def test_one_long_prompt_fills_the_pipeline():
    steps = pipelined_steps([asked(0, 100, 1)], stages=3, prefill_chunk_size=10)
    assert [depth for _, depth in steps] == [1, 2] + [3] * 8


def test_given_micro_batch_sizes():
    sizes = PipelineConfig(pp_micro_batch_size_prefill=1, pp_micro_batch_size_decode=2)
    steps = [step for step, _ in pipelined_steps(map(asked, range(12)), 2, micro_batches=sizes)]
    assert max(len(step.new_requests) for step in steps) == 1
    assert max(step.counts.count(1) for step in steps) == 2


class Ranks:
    def __init__(self, count, **settings):
        self.schedulers, _, self.runners = zip(*(build() for _ in range(count)), strict=True)
        self.scheduler = DPScheduler(list(self.schedulers), SchedulerConfig(**settings))

    def step(self):
        steps = self.scheduler.schedule(0)
        self.scheduler.update([r.run(step) for r, step in zip(self.runners, steps, strict=True)])
        return steps


@pytest.mark.parametrize(("method", "held"), [("round_robin", [2, 0]), ("shortest_queue", [1, 1])])
def test_balancing(method, held):
    ranks = Ranks(2, dp_balance=method)
    ranks.scheduler.add(asked(0), 0)
    ranks.scheduler.add(asked(1), 0)
    ranks.scheduler.remove(1)
    ranks.scheduler.add(asked(2), 0)
    assert [len(each.sequences) for each in ranks.schedulers] == held
    assert ranks.scheduler.load().waiting == 2


def test_an_idle_rank_gets_an_empty_step_of_the_same_kind():
    ranks = Ranks(2)
    ranks.scheduler.add(asked(0), 0)
    for has_prefill in (True, False):
        assert [(len(s.slots), s.has_prefill) for s in ranks.step()] == [
            (1, has_prefill),
            (0, has_prefill),
        ]


@pytest.mark.parametrize(("delay", "company", "waits"), [(0, None, 0), (5, None, 5), (5, 2, 2)])
def test_a_prompt_waits_for_company(delay, company, waits):
    ranks = Ranks(2, prefill_delay=delay)
    ranks.scheduler.add(asked(0), 0)
    assert ranks.step()[0].has_prefill  # with nobody to hold up, it starts at once
    ranks.scheduler.add(asked(1), 0)
    has_prefill = []
    for number in range(8):
        if number == company:
            ranks.scheduler.add(asked(2), 0)
        has_prefill.append(ranks.step()[0].has_prefill)
    assert has_prefill == [number == waits for number in range(8)]
