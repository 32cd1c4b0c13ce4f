"""Whole steps on tensors with no data: the host never waits for the step that it starts."""

import logging
import os
import random
import re
from unittest.mock import patch

import pytest
import torch
import triton
from llguidance import LLMatcher

from chitu.engine import startup
from chitu.protocol.messages import Sampling, Vocabulary
from support.checkpoints import save_byte_tokenizer
from support.engine import LocalEngine, miniatures_of, request
from support.gpus import Dataless, engines_on, no_waiting

PENALIZED = Sampling(
    top_k=5,
    top_p=0.9,
    min_p=0.1,
    repetition_penalty=1.1,
    presence_penalty=0.2,
    logit_bias={3: 1.0},
)
SMALL = {"miniature": True, "max_reqs": 4, "max_seq_len": 128, "prefill_chunk_size": 40}


class Nccl:
    """Takes only tensors of the device, and moves nothing."""

    Options = type("Options", (), {})

    def __init__(self, *_):
        pass

    def __getattr__(self, name):
        def collective(first, *others):
            assert (first[0] if isinstance(first, list) else first).is_meta
            return self

        return collective

    def wait(self):
        pass


@pytest.fixture
def gpus(monkeypatch):
    build_runner = startup.build_runner

    def guarded(*parts):
        run = build_runner(*parts)

        def start(step):
            with no_waiting():
                return run(step)

        return start

    monkeypatch.setattr(startup, "build_runner", guarded)
    monkeypatch.setattr("chitu.weights.source.Source.pieces", lambda *_: [])
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr("chitu.engine.memory.MOST_SPARE_PAGES", 100)
    with engines_on(Dataless, "cuda") as made, miniatures_of(4):
        yield made


def traffic():
    fields = {"logprobs": 2, "min_tokens": 2, "stop_tokens": frozenset([1])}
    return [request(range(70), 9, PENALIZED, **fields, prompt_logprobs=1), request(range(5), 12)]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("Qwen3-8B", {"quant": "int4", "cache_type": "skew"}),
        ("DeepSeek-R1", {"mtp_size": 3, "kv_cache_dtype": "fp8_e4m3"}),
        ("GLM-5-FP8", {"mtp_size": 2}),
        ("Qwen3.5-397B-A17B-FP8", {"mtp_size": 2, "fuse_shared_experts": True}),
        ("DeepSeek-V4-Pro", {"mtp_size": 2}),
    ],
)
def test_a_step_is_started_before_the_last_is_waited_for(gpus, model, settings):
    engine = LocalEngine(model, **SMALL, **settings, cuda_graph_bs="1-2")
    events = gpus[0].events
    first = events.count("event")
    before = len(events)
    assert [len(output.tokens) for output in engine.run(*traffic())] == [9, 12]

    # A step ends by recording an event. Step n is waited for only behind the forward pass of n + 1.
    steps = " ".join(events[before:]).split("event")[:-1]
    for number, step in enumerate(steps[1:], first):
        assert re.findall(r"wait \d+", step) == [f"wait {number}"]
        assert re.search(r"(replay|launch).* wait", step)
    assert sum("replay" in step for step in steps) >= 3


def test_a_grammar_waits_only_behind_the_forward_pass(gpus, tmp_path):
    save_byte_tokenizer(tmp_path)
    vocabulary = Vocabulary(256, (tmp_path / "tokenizer.json").read_text(), (1,))
    engine = LocalEngine("Qwen3-8B", vocabulary, **SMALL, jump_forward=False)
    before = len(gpus[0].events)
    engine.run(request([5], 4, grammar=LLMatcher.grammar_from_regex(".*")))
    assert "replay wait" in " ".join(gpus[0].events[before:])


@pytest.mark.parametrize(
    "layout",
    [
        {"tp_size": 2, "pp_size": 2},
        {"dp_size": 2, "ep_size": 2},
        {"dp_size": 2, "ep_size": 2, "decode_token_dispatcher": "deepep-ll"}
        | {"two_batch_overlap": True},
    ],
)
def test_nor_do_collectives_wait(gpus, monkeypatch, layout):
    record = Dataless.record_event

    def passed(gpu):  # or the other ranks would never report
        each = record(gpu)
        each.query = lambda: True
        return each

    monkeypatch.setattr(Dataless, "record_event", passed)
    with LocalEngine("DeepSeek-R1", **SMALL, **layout, mtp_size=2, cuda_graph_bs=[2]) as engine:
        assert [len(output.tokens) for output in engine.run(*traffic())] == [9, 12]
    assert all("replay" in gpu.events for gpu in gpus)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x[0].item(), "reads a value"),
        (lambda x: x.nonzero(), "depends on data"),
        (lambda x: x[x > 0], "depends on data"),
        (lambda x: x[[0, 2]], "stray CPU tensor"),
        (lambda x: x.new_tensor([1.0]), "stray CPU tensor"),
        (lambda x: x.cpu(), "reads a value"),
        (lambda x: torch.arange(3), "stray CPU tensor"),
    ],
)
def test_the_guard_catches(fault, message):
    x = torch.empty(3, device="meta")
    with pytest.raises(AssertionError, match=message), no_waiting(captured=True):
        fault(x)


@pytest.mark.parametrize(
    ("settings", "graphs"),
    [
        ({"max_reqs": 20}, 6),  # 1, 2, 4, 8, 16 and 20
        ({"cuda_graph_bs": "2-128"}, 3),  # a rank has only 4 requests
        ({"cuda_graph_bs": [1, 3], "mtp_size": 2, "drafter": "ngram"}, 4),
        ({"use_cuda_graph": False}, 0),
        ({"cuda_graph_bs": [1], "cuda_graph_tokens": "auto"}, 4),  # and 32, 64 and the largest, 76
    ],
)
def test_buckets(gpus, settings, graphs):
    LocalEngine("Qwen3-8B", **SMALL | {"cuda_graph_tokens": []} | settings)
    assert gpus[0].events.count("capture") == 2 * graphs  # once to be measured


@pytest.mark.parametrize("model", ["Qwen3-8B", "DeepSeek-R1", "Qwen3.5-397B-A17B-FP8"])
def test_the_warm_up_meets_every_kernel_that_requests_do(gpus, monkeypatch, model):
    def note(_, kernel, grid, *arguments, **constants):
        types = tuple(getattr(each, "dtype", each is None) for each in arguments)
        seen.update([(kernel, types, *constants.items())] * all(grid))

    seen = set()
    monkeypatch.setattr(Dataless, "launch", note)
    settings = {
        "max_reqs": 20,
        "max_seq_len": 1024,
        "prefill_chunk_size": 512,
        "cuda_graph_bs": [1],
    }
    engine = LocalEngine(model, miniature=True, cuda_graph_tokens=[], **settings)
    warm = set(seen)
    for lengths in [(3,), (30,), (90,), (200,), (1000,), (900, 20, 5), (7,) * 20]:
        engine.run(*(request(random.choices(range(256), k=n), 3, PENALIZED) for n in lengths))
    assert not [(kernel.fn.__name__, *rest) for kernel, *rest in seen - warm]


def test_a_step_with_a_long_context_runs_eagerly(gpus):
    settings = {"max_seq_len": 9000, "prefill_chunk_size": 512, "cuda_graph_bs": [1]}
    engine = LocalEngine("Qwen3-8B", **SMALL | settings, cuda_graph_tokens=[512], full_warmup=False)
    gpus[0].events.clear()
    engine.run(request([5] * 16 * 512, 1))
    assert gpus[0].events.count("replay") == 8


@pytest.mark.parametrize("peak", [1 << 30, 3 << 30])
def test_the_cache_gets_what_the_measured_peak_leaves(gpus, monkeypatch, caplog, peak):
    """Whatever the estimate said."""
    launch = Dataless.launch

    def launch_using_memory(gpu, *arguments, **constants):
        gpu.free = (1 << 42) - peak
        launch(gpu, *arguments, **constants)

    monkeypatch.setattr(Dataless, "launch", launch_using_memory)
    monkeypatch.setattr("chitu.engine.memory.MOST_SPARE_PAGES", 1 << 20)
    caplog.set_level(logging.INFO)
    LocalEngine("Qwen3-8B", **SMALL, memory_utilization=2**-10, use_cuda_graph=False)
    assert float(re.search(r"cache: ([\d.]+) GiB", caplog.text)[1]) == 4 - (peak >> 30)


def test_without_the_compile_cache_kernels_go_in_the_launchers_folder(gpus):
    with patch.dict(os.environ):
        engine = LocalEngine("Qwen3-8B", **SMALL, use_cuda_graph=False, compile_cache=False)
        assert triton.knobs.cache.dir.startswith(engine._folder.name)
