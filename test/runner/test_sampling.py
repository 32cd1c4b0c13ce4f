"""Penalties and limits, through a whole engine."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from chitu.protocol.messages import Sampling, Vocabulary
from support.checkpoints import random_model, save_checkpoint
from support.engine import LocalEngine, oracle_logprobs, request

PROMPT = list(range(50, 90))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), "qwen3")  # tied, so it repeats itself


@pytest.fixture(scope="module")
def engine(folder):
    return LocalEngine(folder, dtype="float32")


def tokens(engine, count, min_tokens=0, stop=(), **sampling):
    how = Sampling(**{"temperature": 0} | sampling)
    asked = request(PROMPT, count, how, min_tokens=min_tokens, stop_tokens=frozenset(stop))
    return engine.run(asked)[0].tokens


def test_the_repetition_penalty_is_that_of_transformers(engine):
    expected = random_model("qwen3").generate(
        torch.tensor([PROMPT]), max_new_tokens=30, repetition_penalty=1.3, eos_token_id=None
    )
    penalised = tokens(engine, 30, repetition_penalty=1.3)
    assert penalised == expected[0, len(PROMPT) :].tolist() != tokens(engine, 30)


def test_bias_presence_and_frequency_follow_openais_formula(engine):
    bias = {3: 3.0, 200: 2.5}
    got = tokens(engine, 30, presence_penalty=0.4, frequency_penalty=0.15, logit_bias=bias)
    rows = oracle_logprobs(random_model("qwen3"), PROMPT + got)[len(PROMPT) - 1 : -1]
    for position, row in enumerate(rows):
        for token, count in Counter(got[:position]).items():
            row[token] -= 0.4 + 0.15 * count
        for token, value in bias.items():
            row[token] += value
    assert rows.argmax(1).tolist() == got != tokens(engine, 30, logit_bias=bias)


def test_min_tokens_holds_back_stop_tokens(engine):
    got = tokens(engine, 30, min_tokens=5, stop=[9], logit_bias={9: 100})
    assert got.index(9) == 5 == len(got) - 1


def test_seeds_and_choices(engine):
    runs = [
        tokens(engine, 20, temperature=1, seed=s, choice=c) for s in (0, 2**64 - 1) for c in (0, 1)
    ]
    assert len(set(map(tuple, runs))) == 4
    assert runs[0] == tokens(engine, 20, temperature=1, seed=0)


def test_padding_beyond_the_tokenizer_is_never_offered(folder):
    asked = request(PROMPT, 100, Sampling(temperature=5), logprobs=256)
    [output] = LocalEngine(folder, vocabulary=Vocabulary(100)).run(asked)
    assert max(output.tokens) < 100
    assert {token for token, _ in output.logprobs[0].top} == set(range(100))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_whose_logits_are_nan_fails_alone(tmp_path, overlap):
    path = save_checkpoint(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(path)
    tensors["model.embed_tokens.weight"][255] = torch.nan
    save_file(tensors, path)
    engine = LocalEngine(tmp_path, vocabulary=Vocabulary(255), schedule_overlap=overlap)
    good = request(PROMPT, 40, logprobs=0)
    failed, beside = engine.run(request([4, 255], 5), good)
    assert (failed.finish, failed.tokens) == ("error", []) and "not finite" in failed.error
    assert beside.logprobs == engine.run(good)[0].logprobs


def test_bans_leave_the_best_of_the_other_tokens(engine):
    first, second, *_ = tokens(engine, 2)
    words = ((first, second), (PROMPT[-1], first), (7,), (3, 3, 3))
    allowed = (first, second, 3, 7, 9)
    got = tokens(engine, 30, bad_words=words, allowed_tokens=allowed)
    rows = oracle_logprobs(random_model("qwen3"), PROMPT + got)[len(PROMPT) - 1 : -1]
    for position, row in enumerate(rows):
        said = tuple(got[:position])
        left = [t for t in allowed if not any((*said, t)[-len(w) :] == w for w in words)]
        assert got[position] == max(left, key=row.__getitem__)


def test_a_prompts_tokens_are_ranked(engine):
    [few, every] = engine.run(*(request(PROMPT, prompt_logprobs=n) for n in (0, 256)))
    places = zip(PROMPT[1:], every.prompt_logprobs, strict=True)
    expected = [1 + list(dict(entry.top)).index(token) for token, entry in places]
    assert [entry.rank for entry in few.prompt_logprobs] == expected
