"""Grammars in the engine, on a trained model with its real tokenizer."""

import json
from unittest.mock import patch

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from chitu.config.checkpoint import fetch_metadata
from chitu.protocol.messages import Sampling, Vocabulary
from support.engine import SMOL, LocalEngine, request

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
    return Tokenizer.from_file(str(fetch_metadata(SMOL) / "tokenizer.json"))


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
    with patch("chitu.runner.grammar.LLMatcher", wraps=LLMatcher) as compile_:
        outputs = start().run(*(bound(grammar, seed) for seed in range(3)))
    assert compile_.call_count == 1 and {output.finish for output in outputs} == {"stop"}
