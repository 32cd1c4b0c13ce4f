"""A small model and a 4-bit copy draft well, and never change the output."""

import json
import shutil

import pytest
from llguidance import LLMatcher

from chitu.errors import ChituError
from chitu.ops.cpu.drafting import DraftLoop
from chitu.protocol.messages import Sampling, Vocabulary
from chitu.protocol.step import DraftCosts
from chitu.runner.drafters import models
from chitu.scheduler.drafting import DraftBudget
from support.checkpoints import edit_tensors, save_checkpoint
from support.engine import GREEDY, LocalEngine, request

PROMPT = list(range(30, 97))
SEEDED = Sampling(temperature=0.8, top_p=0.9, seed=3)
PENALISED = Sampling(
    temperature=0, repetition_penalty=1.5, frequency_penalty=1, logit_bias={7: 3.0, 9: 4.0}
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), "llama", vocab_size=256)


@pytest.fixture(scope="module")
def start(folder):
    vocabulary = Vocabulary(256, (folder / "tokenizer.json").read_text(), (1,))

    def start(drafter=None, **settings):
        named = {"model": {"draft_model": str(folder)}, "self": {"drafter": "self"}, None: {}}
        return LocalEngine(folder, vocabulary, **named[drafter] | settings)

    return start


def bits(outputs):
    return [(o.tokens, o.logprobs, o.finish) for o in outputs]


def rate(engine):
    return engine.load.accepted_drafts / engine.load.proposed_drafts


@pytest.mark.parametrize("drafter", ["model", "self"])
@pytest.mark.parametrize(
    "fields",
    [
        {"sampling": GREEDY},
        {"sampling": SEEDED},
        {"sampling": PENALISED},
        {"sampling": Sampling(temperature=1, allowed_tokens=(3, 4, 5, 6, 7, 8, 9, 10, 11, 12))},
        {
            "sampling": SEEDED,
            "grammar": LLMatcher.grammar_from_regex("([a-z]{9}[0-9]{4} and ){5}"),
            "stop_tokens": frozenset([1]),
        },
    ],
    ids=["greedy", "seeded", "penalties", "allowed tokens", "grammar"],
)
def test_most_drafts_are_accepted_and_no_bit_changes(start, drafter, fields):
    """Without the target's noise, penalties or mask, next to none would be."""
    asked = [request(PROMPT[:n], 90 - n // 2, logprobs=2, **fields) for n in (5, 40, 67)]
    engine = start(drafter, mtp_size=3)
    assert bits(engine.run(*asked)) == bits(start().run(*asked))
    assert engine.load.proposed_drafts > 80 and rate(engine) > 0.6


@pytest.mark.parametrize("drafter", ["model", "self"])
@pytest.mark.parametrize("overlap", [False, True])
def test_with_cache_hits_preemption_and_more_requests_than_it_drafts_for(start, drafter, overlap):
    asked = [
        request([*PROMPT[:40], i], 50, Sampling(temperature=0.8, seed=i), logprobs=1)
        for i in range(11)
    ]
    cramped = {"max_total_tokens": 400, "conservativeness": 0, "schedule_overlap": overlap}
    engine = start(drafter, mtp_size=4, **cramped)
    assert bits(engine.run(*asked)) == bits(start().run(*asked))
    assert engine.load.preemptions and engine.load.cached_tokens and rate(engine) > 0.6


@pytest.mark.parametrize("layout", [{"tp_size": 2}, {"pp_size": 2}, {"dp_size": 2}], ids=str)
@pytest.mark.parametrize("size", [3, "auto"])
def test_a_draft_model_on_several_ranks(start, layout, size):
    asked = [request(PROMPT[:n], 40, SEEDED, logprobs=1) for n in (9, 50)]
    with start(**layout) as plain, start("model", mtp_size=size, **layout) as engine:
        assert bits(engine.run(*asked)) == bits(plain.run(*asked))
        assert engine.load.accepted_drafts > (30 if size == 3 else 0)


def test_a_draft_model_that_keeps_failing_rests_while_drafting_is_overspent(
    start, folder, tmp_path, monkeypatch
):
    def rounds_for_requests(count, **costs):
        monkeypatch.setattr(DraftBudget, "costs", lambda *_, **__: DraftCosts(0.2, 0.2, **costs))
        rounds.clear()
        for first in range(count):
            engine.run(request(PROMPT[first : first + 4], 8))
        return len(rounds)

    wrong = shutil.copytree(folder, tmp_path / "wrong")
    edit_tensors(wrong, lambda t: t | {"model.norm.weight": -t["model.norm.weight"]})
    rounds, begin = [], DraftLoop.start
    monkeypatch.setattr(DraftLoop, "start", lambda *given: rounds.append(begin(*given)))
    engine = start(draft_model=str(wrong), prefix_cache=False)
    assert rounds_for_requests(20) > 20
    assert rounds_for_requests(5, overspent=True) == 0
    assert rounds_for_requests(5) == 5


def test_a_round_is_one_native_call(start, monkeypatch):
    engine, calls, run = start("model", mtp_size=6), [], DraftLoop.run
    monkeypatch.setattr(DraftLoop, "run", lambda *args: calls.append(1) or run(*args))
    engine.run(request(PROMPT, 61, SEEDED))
    assert engine.load.proposed_drafts > 4 * len(calls) > 0


def test_a_long_text_is_read_in_parts_and_cut_to_the_draft_models_context(
    folder, tmp_path, monkeypatch
):
    def without_attention(tensors):
        return {name: value * ("o_proj" not in name) for name, value in tensors.items()}

    edit_tensors(shutil.copytree(folder, tmp_path / "model"), without_attention)
    monkeypatch.setattr("chitu.engine.memory.DRAFT_CONTEXT", 64)
    monkeypatch.setattr(models, "DRAFT_CONTEXT", 64)
    monkeypatch.setattr(models, "CATCH_UP_ROWS", 16)
    asked = request(range(2, 130), 120, SEEDED, logprobs=1)
    engine = LocalEngine(tmp_path / "model", draft_model=str(tmp_path / "model"), mtp_size=4)
    assert engine.run(asked) == LocalEngine(tmp_path / "model").run(asked)
    assert engine.load.accepted_drafts > 60


@pytest.mark.parametrize("family", ["granitemoe", "gemma3_text", "deepseek_v32", "gpt2", "qwen2"])
def test_other_families_draft_for_themselves(tmp_path, family):
    # Among few tokens, one other choice of a random indexer would change the whole answer.
    wider = {"index_topk": 64} if family == "deepseek_v32" else {}
    asked = request(PROMPT, 60, SEEDED, logprobs=1)
    model = save_checkpoint(tmp_path, family, **wider)
    expected = LocalEngine(model).run(asked)
    for named in [{"drafter": "self"}, {"draft_model": str(model)}]:
        engine = LocalEngine(model, mtp_size=2, **named)
        assert engine.run(asked) == expected and rate(engine) > 0.55


def test_a_draft_model_that_is_padded_differently(folder, tmp_path):
    padded = save_checkpoint(tmp_path, "qwen2", vocab_size=320)
    vocabulary = Vocabulary(256, (folder / "tokenizer.json").read_text(), (1,))
    grammar = LLMatcher.grammar_from_regex("[a-z]{30}")
    for target, draft, last in [(padded, folder, 300), (folder, padded, 200)]:
        asked = [request([*PROMPT, last], 20, how) for how in (SEEDED, PENALISED)]
        asked.append(request(PROMPT, 20, grammar=grammar))
        engine = LocalEngine(target, vocabulary, draft_model=str(draft), mtp_size=3)
        assert engine.run(*asked) == LocalEngine(target, vocabulary).run(*asked)
        assert engine.load.proposed_drafts


def test_the_copy_is_made_in_empty_steps_after_the_start(start, monkeypatch):
    monkeypatch.setattr(models, "_COPY_WEIGHTS", 100_000)
    engine = start("self", mtp_size=3)
    assert not engine.engine.scheduler.idle
    engine.run()
    assert engine.steps > 2 and engine.engine.scheduler.idle


def test_another_tokenizer_is_refused(folder, start, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ChituError, match=r"another tokenizer .* token 97 is 'b', not 'a'"):
        start(draft_model=str(other))


@pytest.mark.parametrize(
    ("family", "settings", "error"),
    [
        ("qwen3_5_text", {"drafter": "self"}, "recurrent state"),
        ("llama", {"drafter": "self", "attn_type": "ref"}, "needs the native CPU kernels"),
        ("llama", {"drafter": "self", "use_cuda_graph": False}, "needs infer.use_cuda_graph"),
        ("llama", {"drafter": "model"}, "needs a small model"),
        ("llama", {"drafter": "ngram", "draft_model": "x"}, "is for infer.drafter=model"),
        ("llama", {"draft_model": "./nowhere"}, "nowhere"),
    ],
)
def test_a_named_drafter_that_cannot_run_is_refused(tmp_path, family, settings, error):
    with pytest.raises(ChituError, match=error):
        LocalEngine(save_checkpoint(tmp_path, family), **settings)


@pytest.mark.parametrize("drafter", ["model", "self"])
def test_the_first_round_is_not_timed(start, drafter, monkeypatch):
    steps, observe = [], DraftBudget.observe

    def spy(budget, requests, result):
        steps.append(result)
        observe(budget, requests, result)

    monkeypatch.setattr(DraftBudget, "observe", spy)
    start(drafter, mtp_size=2).run(request([5], 12))
    first, *later = [step.draft_passes for step in steps if step.rows == 2]
    assert (first, later[-1]) == (0, 1)
