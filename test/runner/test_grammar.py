"""Grammars in the engine, on a trained model with its real tokenizer."""

import json
import threading
from unittest.mock import patch

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from chitu.checkpoint import open_checkpoint
from chitu.protocol.matcher import TOO_COMPLEX, compile_matcher
from chitu.protocol.messages import Sampling, Vocabulary
from support.engine import SMOL, LocalEngine, request

pytestmark = pytest.mark.slow

EOS = 2
SCHEMA = {
    "type": "object",
    "properties": {
        "the name of the animal": {"type": "string", "maxLength": 12},
        "how many legs it walks on": {"enum": [0, 2, 4]},
    },
    "required": ["the name of the animal", "how many legs it walks on"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def tokenizer():
    return open_checkpoint(SMOL).tokenizer()


@pytest.fixture(scope="module")
def start(tokenizer):
    vocabulary = Vocabulary(tokenizer.get_vocab_size(), tokenizer.to_str(), (EOS,))
    return lambda **overrides: LocalEngine(SMOL, vocabulary, **overrides)


def bound(grammar, seed=0, max_tokens=60, **fields):
    return request(
        range(100 + seed, 130),
        max_tokens,
        Sampling(temperature=1.2, seed=seed),
        grammar=grammar,
        stop_tokens=frozenset([EOS]),
        logprobs=2,
        **fields,
    )


def test_jumping_forward_saves_steps_and_changes_nothing(start, tokenizer):
    requests = [bound(LLMatcher.grammar_from_json_schema(SCHEMA), seed) for seed in range(4)]
    plain, jumping = start(jump_forward=False), start()
    for engine in (plain, jumping):  # steps that wait for the compiler don't count
        engine.run(request([5], 1, grammar=requests[0].grammar))
        engine.steps = 0
    expected = plain.run(*requests)
    for output in expected:
        assert output.finish == "stop"
        assert list(json.loads(tokenizer.decode(output.tokens))) == SCHEMA["required"]
    assert jumping.run(*requests) == expected
    assert jumping.steps < 0.6 * plain.steps

    cramped = start(max_total_tokens=128, conservativeness=0, schedule_overlap=True)
    assert [o.logprobs for o in cramped.run(*requests)] == [o.logprobs for o in expected]
    assert cramped.load.preemptions


def test_limits_inside_forced_tokens_and_a_grammar_that_fails(start, tokenizer):
    forced = LLMatcher.grammar_from_regex("one two three four five six")
    cut, short, failed = start().run(
        bound(forced, max_tokens=3), bound(forced, min_tokens=20), bound("start: nothing")
    )
    assert (tokenizer.decode(cut.tokens), cut.finish) == ("one two three", "length")
    assert (len(short.tokens), short.finish) == (7, "stop")
    assert (failed.finish, failed.tokens) == ("error", []) and "nothing" in failed.error


def test_choices_share_one_compilation(start):
    grammar = LLMatcher.grammar_from_regex("[a-z]{5}")
    with patch("llguidance.LLMatcher", wraps=LLMatcher) as compile_:
        outputs = start().run(*(bound(grammar, seed) for seed in range(3)))
    assert compile_.call_count == 1 and {output.finish for output in outputs} == {"stop"}


def test_a_limit_in_mid_output_refuses_only_its_request(start, monkeypatch):
    monkeypatch.setattr("chitu.runner.state.STEP_SECONDS", 60)
    late = bound(LLMatcher.grammar_from_regex("[0-9]{10}(a{1000}){1000}"))
    failed, other = start().run(late, request(range(100, 130), 15))
    assert (failed.finish, other.finish) == ("error", "length") and len(failed.tokens) >= 10
    assert failed.error == f"The output can't go on: {TOO_COMPLEX}"


def test_a_step_that_takes_too_long_refuses_its_request(start, monkeypatch):
    monkeypatch.setattr("chitu.runner.state.STEP_SECONDS", -1)
    engine = start().engine
    engine.scheduler.add(bound(LLMatcher.grammar_from_regex("[a-z]+")), 0)
    while not (outputs := engine.step()):
        pass
    assert outputs[0].refused and TOO_COMPLEX in outputs[0].error and engine.scheduler.idle


@pytest.mark.parametrize("layout", [{}, {"pp_size": 2}, {"tp_size": 3}, {"dp_size": 2}], ids=str)
def test_others_go_on_while_a_long_grammar_is_compiled(start, monkeypatch, layout):
    long, may_finish = LLMatcher.grammar_from_regex("[a-z]{5}|" + "1" * 20000), threading.Event()

    def compile_slowly(tokenizer, source):
        assert source != long or may_finish.wait(60)
        return compile_matcher(tokenizer, source)

    def finished(count):
        ends = {}
        while len(ends) < count:
            ends |= {out.id: out.finish for out in local.engine.step() if out.finish}
        return ends

    monkeypatch.setattr("chitu.runner.constraints.compile_matcher", compile_slowly)
    short = bound(LLMatcher.grammar_from_regex("[a-z]{5}"))
    with start(**layout) as local:
        for number, each in enumerate([bound(long), short, request([5], 4)]):
            local.engine.scheduler.add(replace(each, id=number), 0)
        assert finished(2) == {1: "stop", 2: "length"}
        may_finish.set()
        assert finished(1) == {0: "stop"}
        local.run()


@pytest.mark.parametrize("overlap", [False, True])
def test_skipping_steps_changes_nothing(start, monkeypatch, overlap):
    requests = [bound(LLMatcher.grammar_from_json_schema(SCHEMA), seed) for seed in range(3)]
    engine = start(schedule_overlap=overlap)
    expected = engine.run(*requests)
    monkeypatch.setattr("chitu.scheduler.budget.CHEAP_MASK_SECONDS", -1)
    monkeypatch.setattr("chitu.scheduler.budget.MASK_BUDGET_SECONDS", 0)
    assert [o.logprobs for o in engine.run(*requests)] == [o.logprobs for o in expected]
