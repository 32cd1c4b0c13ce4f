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


def is_overspent_after(budget, steps, drafting=0.005, proposed=0, accepted=0):
    """A token takes a second, and a row is free."""
    for _ in range(steps):
        result = StepResult(rows=1 + proposed, seconds=1 + drafting, draft_seconds=drafting)
        result.proposed_drafts, result.accepted_drafts = proposed, accepted
        budget.observe(1, result)
    return budget.costs(1, frozenset(), busy=False).overspent


def test_work_that_gains_no_token_is_paid_off_slowly_and_a_gain_pays_at_once():
    budget = DraftBudget(InferConfig())
    assert not is_overspent_after(budget, 1000, drafting=0.05)
    assert not is_overspent_after(budget, 100, drafting=0.3, proposed=1, accepted=1)
    assert is_overspent_after(budget, 2, drafting=3)
    assert is_overspent_after(budget, 300) and not is_overspent_after(budget, 200)
    assert is_overspent_after(budget, 1, drafting=1000)
    assert not is_overspent_after(budget, 5, drafting=0.5, proposed=3, accepted=3)


def test_a_pass_never_comes_to_seem_free():
    budget = DraftBudget(InferConfig())
    budget.observe(1, StepResult(rows=1, seconds=1.3, draft_seconds=0.3, draft_passes=1))
    is_overspent_after(budget, 10_000)
    assert budget.costs(1, frozenset(), busy=False).forward == pytest.approx(0.02)


def test_while_overspent_only_a_request_that_has_just_succeeded_tries_again():
    acceptance, state = Acceptance([0.8]), State()
    for accepted in (1, 0):
        acceptance.expect(state, [0])
        acceptance.observe(state, 1, accepted)
        assert not acceptance.probes(State(), 0.8, 0.3, overspent=True)
        assert acceptance.probes(state, 0.8, 0.3, overspent=True) == accepted
        state.length += 1000
    assert acceptance.probes(state, 0.8, 0.3)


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
