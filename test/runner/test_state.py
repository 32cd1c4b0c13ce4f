"""Steps that start before the host has the last one's tokens, as on a GPU, give the same bits."""

import random
from itertools import count

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from chitu.ops.cpu.kernels import CpuOps
from chitu.protocol.messages import Sampling, Vocabulary
from chitu.scheduler.drafting import DraftBudget
from support.checkpoints import save_with_mtp
from support.engine import LocalEngine, join, nothing_yet, request
from support.gpus import Late

CRAMPED = {"max_total_tokens": 208, "conservativeness": 0, "prefill_chunk_size": 29}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("model"))


def traffic():
    """So hot that the noise, which drafts share, gets many accepted even from random weights."""
    grammar = LLMatcher.grammar_from_regex(r"([\x02-\x7f]{5}and then){2}")
    steered = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 9.0}}
    stops = {"stop_tokens": frozenset(range(1, 12)), "min_tokens": 6}
    return [
        request(range(30, 90), 40, Sampling(temperature=4, choice=1), logprobs=2),
        request([5, 6] * 9, 33, Sampling(temperature=3, **steered), prompt_logprobs=1),
        request(range(30, 70), 1),
        request([9], 30, Sampling(temperature=4), grammar=grammar, stop_tokens=frozenset([1])),
        *(request([i] * 20, 50, Sampling(temperature=5, seed=i), **stops) for i in range(4)),
    ]


def bits(outputs):
    return [(o.tokens, o.logprobs, o.prompt_logprobs, o.finish) for o in outputs]


def run(folder, requests, **settings):
    vocabulary = Vocabulary(256, (folder / "tokenizer.json").read_text(), (1,))
    engine = LocalEngine(folder, vocabulary, **settings)
    return engine, bits(engine.run(*requests))


@pytest.mark.parametrize("drafts", [{}, {"mtp_size": 4}, {"mtp_size": 4, "drafter": "ngram"}])
@pytest.mark.parametrize("jump_forward", [False, True])
def test_in_a_small_pool(folder, monkeypatch, drafts, jump_forward):
    _, expected = run(folder, traffic(), jump_forward=False)
    monkeypatch.setattr(CpuOps, "device", Late())
    engine, outputs = run(folder, traffic(), **CRAMPED, **drafts, jump_forward=jump_forward)
    assert outputs == expected
    assert engine.load.preemptions and CpuOps.device.waits
    assert engine.load.accepted_drafts > 20 or drafts != {"mtp_size": 4}


@pytest.mark.parametrize("drafter", ["ngram", "mtp", "self"])
def test_a_step_without_drafts_follows_one_with_them(folder, monkeypatch, drafter):
    two_tokens = {"allowed_tokens": (5, 6), "temperature": 9}  # so that n-grams always match
    requests = [
        request([5, 6, 6, 5, 5] * 4, 40, Sampling(seed=i, **two_tokens), logprobs=1)
        for i in range(3)
    ]
    _, expected = run(folder, requests)
    costs, rng = DraftBudget.costs, random.Random(0)
    monkeypatch.setattr(CpuOps, "device", Late())
    monkeypatch.setattr(
        DraftBudget, "costs", lambda *given, busy: rng.choice([None, costs(*given, busy=busy)])
    )
    engine, outputs = run(folder, requests, mtp_size=4, drafter=drafter)
    assert outputs == expected
    assert engine.load.proposed_drafts > 20


@pytest.mark.parametrize("drafter", ["ngram", "mtp", "self"])
def test_requests_that_arrive_at_any_step(folder, monkeypatch, drafter):
    _, expected = run(folder, traffic(), jump_forward=False)
    monkeypatch.setattr(CpuOps, "device", Late())
    local, _ = run(folder, [], **CRAMPED, drafter=drafter, jump_forward=True)
    engine, rng = local.engine, random.Random(0)
    for _ in range(3):
        arrivals = {rng.random() * 60: replace(r, id=i) for i, r in enumerate(traffic())}
        outputs = [nothing_yet() for _ in arrivals]
        for step in count():
            for arrival in [each for each in sorted(arrivals) if each <= step]:
                engine.scheduler.add(arrivals.pop(arrival), arrival)
            if not arrivals and engine.scheduler.idle:
                break
            for output in engine.step():
                join(outputs[output.id], output)
        assert bits(outputs) == expected
