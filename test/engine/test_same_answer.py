"""A request's tokens and logprobs have the same bits however the engine is loaded or set."""

import random
from functools import partial

import pytest
import torch

from chitu.engine import startup
from chitu.protocol.messages import Sampling
from support.checkpoints import save_checkpoint, save_with_mtp
from support.engine import GREEDY, SMOL, LocalEngine, request
from support.tools import EVERYTHING, REPEAT

RNG = random.Random(0)
STORY = RNG.choices(range(2, 256), k=150)
SEEDED = Sampling(temperature=0.9, top_k=100, top_p=0.95, frequency_penalty=0.3, seed=7)
WATCHED = [
    request(STORY, 24, GREEDY, logprobs=5),
    request(STORY[:70] + [9] * 20, 40, SEEDED, logprobs=5),
    request(STORY[:40], 2, SEEDED, logprobs=0, prompt_logprobs=2),
]
OTHERS = [
    request(STORY[: RNG.choice([0, 20, 64])] + RNG.choices(range(256), k=RNG.randint(1, 20)), n)
    for n in RNG.choices(range(4, 30), k=16)
]
CRAMPED = {"max_total_tokens": 256, "conservativeness": 0}
SETTINGS = {
    "default": {},
    "small chunks": {"prefill_chunk_size": 7, "page_size": 5},
    "no chunks": {"prefill_chunk_size": None, "prefix_cache": False},
    "skew": {"cache_type": "skew", "max_total_tokens": 1024},
    "preempted": CRAMPED,
    "preempted with overlap": CRAMPED | {"schedule_overlap": True, "prefill_chunk_size": 48},
    "no replay": {"use_cuda_graph": False, "full_warmup": True},
    "n-gram drafts": {"drafter": "ngram", "mtp_size": 5, "schedule_overlap": True},
    "drafts by default": {"mtp_size": "auto"},
    "preempted with a 4-bit copy": CRAMPED | {"drafter": "self", "schedule_overlap": True},
    "preempted with MTP": CRAMPED | {"mtp_size": 3, "schedule_overlap": True},
    "one thread, uncompressed": {"num_threads": 1, "compress_weights": False},
}
# Real widths and trained weights matter to these: tiles, threads, compression and accepted drafts.
FOR_TRAINED_WEIGHTS = (
    "small chunks",
    "drafts by default",
    "preempted with a 4-bit copy",
    "one thread, uncompressed",
)


def bits(outputs):
    return [(o.tokens, o.logprobs, o.prompt_logprobs, o.finish) for o in outputs]


WINDOWS = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
MODELS = {
    "SmolLM2-135M": (lambda _: SMOL, {}),
    "sliding windows": (lambda folder: save_checkpoint(folder, "qwen3", **WINDOWS), {}),
    "int8 experts": (lambda folder: save_checkpoint(folder, "mixtral"), {"quant": "int8"}),
    "mxfp4 DeepSeek": (save_with_mtp, {"quant": "mxfp4", "kv_cache_dtype": "fp8_e4m3"}),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=[pytest.mark.slow] * n.startswith("SmolLM2")) for n in MODELS],
)
def solo(request, tmp_path_factory):
    """A way to start a model, and what each watched request gets alone, cold and in one chunk."""
    make, numbers = MODELS[request.param]
    start = partial(LocalEngine, make(tmp_path_factory.mktemp("model")), num_threads=2, **numbers)
    engine = start(prefix_cache=False)
    return start, bits(engine.run(each)[0] for each in WATCHED)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_same_answer(solo, setting):
    start, expected = solo
    if start.args == (SMOL,) and not (setting in FOR_TRAINED_WEIGHTS or EVERYTHING):
        pytest.skip(REPEAT)
    engine = start(max_seq_len=256, **SETTINGS[setting])
    crowded = engine.run(*OTHERS[:8], *WATCHED, *OTHERS[8:])
    assert bits(crowded[8:11]) == expected
    assert (engine.load.preemptions > 0) == setting.startswith("preempted")

    engine.run(WATCHED[0])
    warm = engine.run(*WATCHED)
    assert bits(warm) == expected
    assert (warm[0].cached_tokens >= 144) == (setting != "no chunks")
    assert engine.load.cache_usage == 0


@pytest.mark.parametrize("cache_type", ["paged", "skew"])
def test_identical_prompts_in_a_small_pool_whose_free_pages_are_nan(
    tmp_path, monkeypatch, cache_type
):
    save_checkpoint(tmp_path, "mistral")
    requests = [request(STORY[:45], 60, Sampling(seed=1, choice=i), logprobs=1) for i in range(8)]
    alone = LocalEngine(tmp_path, prefix_cache=False)
    expected = bits(alone.run(each)[0] for each in requests)

    kv_caches = []
    make = startup.KVCache
    monkeypatch.setattr(startup, "KVCache", lambda *a: kv_caches.append(make(*a)) or kv_caches[0])
    engine = LocalEngine(tmp_path, cache_type=cache_type, num_blocks=12, conservativeness=0)
    advance, [pool] = (
        engine.engine.step,
        engine.engine.scheduler.schedulers[0].block_manager.pools,
    )

    def poison_and_advance():
        for cache in kv_caches[0].caches.values():
            cache.data[list(pool.free)] = torch.nan
        return advance()

    engine.engine.step = poison_and_advance
    assert bits(engine.run(*requests)) == expected


def test_four_requests_that_outgrow_the_pool_all_finish_unchanged(tmp_path):
    save_checkpoint(tmp_path, "llama", max_position_embeddings=1024)
    requests = [request(RNG.choices(range(256), k=200), 250, logprobs=0) for _ in range(4)]
    engine = LocalEngine(tmp_path, max_total_tokens=512, conservativeness=0)
    assert engine.ready.max_seq_len == 512
    assert bits(engine.run(*requests)) == bits(LocalEngine(tmp_path).run(*requests))
    assert engine.load.preemptions > 0
