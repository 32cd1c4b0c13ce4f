"""Sparse, recurrent and compressed mixers, through everything that keeps or moves their state."""

import random
from functools import partial

import pytest
import torch

from chitu.errors import ChituError
from chitu.protocol.messages import Sampling
from chitu.runner.drafters import mtp
from support.checkpoints import save_checkpoint
from support.engine import GREEDY, LocalEngine, request, worst_error
from support.mtp import BLOCKS, MTP, OTHER_BLOCKS
from support.pair import Pair

RNG = random.Random(0)
STORY = RNG.choices(range(2, 256), k=150)
SEEDED = Sampling(temperature=2, seed=7)
WATCHED = [
    request(STORY, 24, GREEDY, logprobs=5),
    request(STORY[:70] + [9] * 20, 40, SEEDED, logprobs=5),
    request(STORY[:48], 20, SEEDED, logprobs=0),
    request(STORY[:1], 20, SEEDED, logprobs=0),
]
OTHERS = [request(STORY[:n] + [n] * 9, 30) for n in (0, 20, 64, 3, 33, 100)]
CRAMPED = {"max_total_tokens": 256, "conservativeness": 0}
SETTINGS = {
    "small chunks": {"prefill_chunk_size": 7},
    "long pages": {"page_size": 48, "use_cuda_graph": False, "full_warmup": True},
    "skew": {"cache_type": "skew", "max_total_tokens": 1024},
    "preempted with overlap": CRAMPED | {"schedule_overlap": True, "prefill_chunk_size": 48},
    "preempted with MTP": CRAMPED | {"mtp_size": 3},
    "n-gram drafts": {"drafter": "ngram", "mtp_size": 12, "num_threads": 1},
    "a pipeline with MTP": {"pp_size": 2, "mtp_size": 4},
}


def bits(outputs):
    return [(output.tokens, output.logprobs, output.finish) for output in outputs]


@pytest.fixture(scope="module", params=BLOCKS)
def model(request, tmp_path_factory):
    """With its folder, and what each watched request gets alone, cold and in one chunk."""
    model = MTP(request.param)
    model.folder = model.save(tmp_path_factory.mktemp("model"))
    model.start = partial(LocalEngine, model.folder, page_size=16)
    alone = LocalEngine(model.folder, prefix_cache=False)
    model.expected = bits(alone.run(each)[0] for each in WATCHED)
    return model


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.slow
def test_the_same_answer(model, setting):
    with model.start(**SETTINGS[setting]) as engine:
        assert bits(engine.run(*OTHERS[:3], *WATCHED, *OTHERS[3:])[3:7]) == model.expected
        assert (engine.load.preemptions > 0) == setting.startswith("preempted")
        engine.run(WATCHED[0])
        warm = engine.run(*WATCHED)
        assert bits(warm) == model.expected
        assert warm[0].cached_tokens == 144 and engine.load.cache_usage == 0


@pytest.mark.parametrize("right", [0, 2, 9])
@pytest.mark.slow
def test_rejected_drafts_leave_no_trace(model, monkeypatch, right):
    asked = WATCHED[1]
    truth = asked.prompt + model.expected[1][0]

    def scripted(ops, logits, slots, accepted, ahead):
        token = truth[slots[0].length + 1 + int(accepted) + ahead]
        return torch.tensor([(token + (ahead >= right)) % 256])

    monkeypatch.setattr(mtp, "sample_drafts", scripted)
    engine = model.start(mtp_size=10)
    assert bits(engine.run(asked)) == model.expected[1:2]
    accepted, proposed = engine.load.accepted_drafts, engine.load.proposed_drafts
    assert (accepted > 0, accepted == proposed) == (right > 0, right == 9)
    monkeypatch.undo()
    longer = request(truth[:120], 5, logprobs=1)  # on snapshots that were taken among drafts
    [warm] = engine.run(longer)
    assert warm.cached_tokens == 112 and bits([warm]) == bits(model.start().run(longer))


@pytest.mark.parametrize("family", BLOCKS | OTHER_BLOCKS)
def test_mtp_logits_match_the_reference(tmp_path, family, monkeypatch):
    model = MTP(family)
    rounds, sample_drafts = {}, mtp.sample_drafts

    def spy(ops, logits, slots, accepted, ahead):
        tokens = sample_drafts(ops, logits, slots, accepted, ahead)
        for slot in slots:
            place = (slot, slot.length + 1 + int(accepted))
            rounds.setdefault(place, []).append((logits[0].clone(), int(tokens)))
        return tokens

    monkeypatch.setattr(mtp, "sample_drafts", spy)
    settings = {"dtype": "float32", "mtp_size": 4, "prefill_chunk_size": 29, "page_size": 16}
    LocalEngine(model.save(tmp_path), **settings).run(request(STORY[:45], 6))
    assert max(map(len, rounds.values())) == 3
    for (slot, length), seen in rounds.items():
        logits, drafts = zip(*seen, strict=True)
        expected = model.drafts(slot.buffer[:length].tolist(), list(drafts))
        assert (torch.stack(logits) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("both", [{}, {"mtp_size": 3, "kv_cache_dtype": "fp8_e4m3"}])
@pytest.mark.slow
def test_a_prefill_decode_split_keeps_the_bits(model, both):
    expected = bits(model.start(**both).run(*WATCHED))
    assert (expected == model.expected) == (not both)  # the FP8 cache does round
    with Pair(model.folder, {"prefill_chunk_size": 41}, page_size=16, **both) as pair:
        for _ in ("cold", "warm"):
            assert bits(pair.run(*WATCHED)) == expected
        assert pair.decode.load.fetched_bytes and not pair.decode.load.prefilled_tokens


@pytest.mark.slow
def test_state_moves_between_layouts(model):
    both = {"dtype": "float32", "mtp_size": 2}
    expected = model.start(**both).run(*WATCHED[2:])
    with Pair(model.folder, {"tp_size": 2}, {"pp_size": 2}, **both) as pair:
        for ours, theirs in zip(pair.run(*WATCHED[2:]), expected, strict=True):
            values = [[entry.value for entry in each.logprobs] for each in (ours, theirs)]
            assert values[0] == pytest.approx(values[1], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"tp_size": 2, "mla_absorb": "none"},
        {"dp_size": 2, "ep_size": 2, "mtp_size": 2},
        {"fuse_shared_experts": True, "mla_absorb": "absorb", "page_size": 16},
        {"attn_type": "ref", "mtp_size": 3, "page_size": 16},
    ],
    ids=str,
)
@pytest.mark.slow
def test_other_layouts_match_transformers(model, settings):
    assert worst_error(model.folder, model.main, **settings) < 1e-4


@pytest.mark.parametrize("family", ["lfm2", "nemotron_h", "gemma4_text"])
@pytest.mark.slow
def test_state_moves_from_a_prefill_worker_to_one_of_another_layout(tmp_path, family):
    folder, both = save_checkpoint(tmp_path, family), {"dtype": "float32", "page_size": 16}
    expected = LocalEngine(folder, **both).run(*WATCHED[2:])
    with Pair(folder, {"tp_size": 2}, {"pp_size": 2}, **both) as pair:
        for ours, theirs in zip(pair.run(*WATCHED[2:]), expected, strict=True):
            values = [[entry.value for entry in each.logprobs] for each in (ours, theirs)]
            assert values[0] == pytest.approx(values[1], abs=1e-4)
        assert not pair.decode.load.prefilled_tokens


def test_a_memory_in_pages_shorter_than_its_drafts(tmp_path):
    start = partial(LocalEngine, save_checkpoint(tmp_path, "qwen3_5_text"))
    engine = start(page_size=1, drafter="ngram", mtp_size=6, prefill_chunk_size=5)
    assert bits(engine.run(*WATCHED)) == bits(start().run(*WATCHED))


@pytest.mark.parametrize("layout", [{"schedule_overlap": True}, {"pp_size": 3}], ids=str)
def test_a_long_prompt_waits_for_its_own_snapshots_and_preempts_nothing(tmp_path, layout):
    folder = save_checkpoint(tmp_path, "qwen3_5_text")
    with LocalEngine(folder, max_reqs=2, page_size=2, prefill_chunk_size=96, **layout) as engine:
        engine.run(request([5], 40), request(STORY + STORY[:100], 2))
        assert (engine.load.preemptions, engine.load.prefilled_tokens) == (0, 251)


def test_a_group_of_tokens_must_fit_a_page(tmp_path):
    with pytest.raises(ChituError, match=r"an infer\.page_size that 16 divides"):
        LocalEngine(save_checkpoint(tmp_path, "deepseek_v4"), page_size=24)
