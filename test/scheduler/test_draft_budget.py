"""Under infer.mtp_size=auto, drafts are made where they pay: on a simulated machine's clock."""

import random

import pytest
from msgspec.structs import replace

from chitu.config.schema import InferConfig
from chitu.protocol.step import StepResult
from chitu.runner.drafters.acceptance import Acceptance
from chitu.scheduler.drafting import DraftBudget
from support.engine import request
from support.hashing import build


class State:
    length = 0


def speed_up(users, step_seconds, pass_seconds, rates, tokens=200):
    """Over no drafts, for requests whose drafts are accepted at these rates, one after another."""
    budget, acceptance, rng = DraftBudget(InferConfig()), Acceptance([0.8]), random.Random(0)
    clock = made = 0
    for rate in rates:
        states = [State() for _ in range(users)]
        while states[0].length < tokens:
            costs, counts = budget.costs(users, frozenset(), busy=False), []
            for state in states:
                count = costs and acceptance.count(
                    state, [0] * 8, costs.row + costs.forward / users
                )
                counts.append(count := count or 0)
                accepted = next((i for i in range(count) if rng.random() > rate), count)
                acceptance.expect(state, [0] * count)
                acceptance.observe(state, count, accepted)
                state.length += 1 + accepted
            rows, drafting = users + sum(counts), max(counts) * pass_seconds
            seconds = step_seconds(rows) * rng.uniform(0.95, 1.05) + drafting
            clock += seconds
            result = StepResult(rows=rows, seconds=seconds)
            result.draft_seconds, result.draft_passes = drafting, max(counts)
            budget.observe(users, result)
        made += sum(state.length for state in states)
    return made / users * step_seconds(users) / clock


def dense(rows):
    return max(0.070 + 0.001 * rows, 0.007 * rows)


def experts(rows):
    return 0.005 + 0.015 * rows**0.8


@pytest.mark.parametrize(
    ("users", "step", "draft", "rates", "least"),
    [
        (1, dense, 0.005, [0.75] * 3, 2.0),
        (1, dense, 0.028, [0.9] * 3, 1.4),
        (1, dense, 0.028, [0.02] * 3, 0.97),
        (1, dense, 0.005, [0.02] * 3, 0.97),
        (1, dense, 0.028, [0.0, 0.9, 0.9, 0.9], 1.2),  # one bad request does not spoil the next
        (16, dense, 0.010, [0.75] * 2, 0.97),
        (1, experts, 0.010, [0.75] * 3, 0.97),
    ],
)
def test_it_gains_where_it_can_and_elsewhere_loses_little(users, step, draft, rates, least):
    assert speed_up(users, step, draft, rates) > least


def test_a_step_with_a_prompt_leaves_no_room_for_drafts():
    scheduler, _, runner = build(mtp_size="auto")
    runner.max_drafts, steps = 0, []
    scheduler.add(request([1, 2, 3], 50), 0)
    for number in range(4):
        if number == 2:
            scheduler.add(replace(request([3] * 9, 50), id=1), 0)
        steps.append(step := scheduler.schedule(0))
        scheduler.update(runner.run(step))
    assert [step.counts for step in steps] == [[3], [9], [1, 9], [9, 9]]
    assert [bool(step.draft_costs) for step in steps] == [False, True, False, True]
