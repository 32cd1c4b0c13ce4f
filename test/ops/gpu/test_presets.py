"""Presets on the GPU ops, with random weights. These need neither transformers nor a download."""

import random
from unittest.mock import Mock, patch

import pytest
import torch

from chitu.ops.cpu.kernels import CpuOps
from chitu.protocol.messages import Sampling
from support.engine import LocalEngine, as_table, miniatures_of, request

EXACT = {"attn_type": "triton", "dtype": "float32", "max_reqs": 4, "max_total_tokens": 512}
EXACT |= {"cuda_graph_tokens": [], "full_warmup": False}
PROMPTS = [random.Random(n).choices(range(2, 256), k=n) for n in (23, 5, 3)]


@pytest.mark.parametrize(
    "name", ["Qwen3-8B", "DeepSeek-R1", "GLM-5-FP8", "Qwen3.5-397B-A17B-MXFP4", "DeepSeek-V4-Flash"]
)
def test_real_widths_pass(run_check, on_gpu, monkeypatch, name):
    if not on_gpu:
        pytest.skip("they are too wide for the interpreter")
    monkeypatch.setattr("chitu.engine.hardware.check_fit", Mock())
    run_check(name, mtp_size=1 if name == "Qwen3-8B" else 2)


@pytest.mark.parametrize(
    ("name", "formats", "close"),
    [
        ("DeepSeek-R1", {"dtype": "float32"}, 1e-3),
        ("DeepSeek-R1-0528-MXFP4", {"dtype": "float32"}, 1e-3),
        # Rounding sends a random router to other experts, so 16 and 8 bits are tried without one.
        # The interpreter gives 0.009 and 0.13, and unrelated logprobs differ by about 1.
        ("Qwen3-8B", {}, 0.03),
        ("Qwen3-8B", {"quant": "fp8", "kv_cache_dtype": "fp8_e4m3"}, 0.3),
    ],
)
def test_a_miniature_in_its_own_formats_stays_near_the_cpu(on_gpu, name, formats, close):
    if not on_gpu:
        pytest.skip("eight layers are too many for the interpreter")
    settings = {"miniature": True, "max_reqs": 4, "max_total_tokens": 512, "mtp_size": 2}
    asked = request(PROMPTS[0], 8, prompt_logprobs=0)
    ours, theirs = (
        torch.tensor([entry.value for entry in engine.run(asked)[0].prompt_logprobs])
        for engine in (
            LocalEngine(name, **settings, **formats),
            LocalEngine(name, **settings, device="cpu", dtype="float32"),
        )
    )
    assert (ours - theirs).abs().mean() < close


@pytest.mark.parametrize(("cpu_experts", "layers"), [("all", 2), (2, 1)])  # the first is dense
@miniatures_of(3)
def test_the_r1_miniature_with_experts_on_the_cpu_matches_the_reference(
    graphs, cpu_experts, layers
):
    pytest.importorskip("chitu.ops.cpu._native_generic", reason="chitu has no CPU kernels here")
    asked = request(PROMPTS[2], 2, logprobs=320)
    [theirs] = LocalEngine(
        "DeepSeek-R1", miniature=True, device="cpu", attn_type="ref", dtype="float32"
    ).run(asked)
    with patch.object(CpuOps, "experts", autospec=True, side_effect=CpuOps.experts) as calls:
        settings = {"cuda_graph_bs": [1], "cpu_experts": cpu_experts}
        engine = LocalEngine("DeepSeek-R1", miniature=True, **EXACT | settings)
        calls.reset_mock()
        [ours] = engine.run(asked)
    assert ours.tokens == theirs.tokens and calls.call_count == 2 * layers
    assert (as_table(ours.logprobs, 320) - as_table(theirs.logprobs, 320)).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["Qwen3-8B", "DeepSeek-R1"])
def test_a_miniature_with_batch_invariant_sums_has_the_same_bits_under_load(on_gpu, name):
    if not on_gpu:
        pytest.skip("the interpreter's sums are numpy's, whose order depends on a tile's shape")
    settings = {
        "miniature": True,
        "batch_invariant": True,
        "max_reqs": 40,
        "max_total_tokens": 8192,
    }
    settings |= {"cuda_graph_bs": [1, 8, 40], "cuda_graph_tokens": [64], "full_warmup": False}
    prompts = [random.Random(n).choices(range(256), k=n) for n in (700, *range(3, 120, 3))]
    asked = [
        request(p, 12, Sampling(top_p=0.9, seed=1), logprobs=5, prompt_logprobs=5) for p in prompts
    ]
    [alone] = LocalEngine(name, **settings).run(asked[0])
    assert LocalEngine(name, **settings, prefill_chunk_size=77).run(*asked[::-1])[-1] == alone


@pytest.mark.parametrize(
    "layout",
    [
        {"tp_size": 2},
        {"tp_size": 2, "symmetric_memory": True},
        {"pp_size": 2},
        {"dp_size": 2, "ep_size": 2},
    ],
)
def test_two_gpus_give_what_one_does(on_gpu, layout):
    if not on_gpu or torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    pytest.importorskip("tokenizers")
    from chitu import LLM, SamplingParams

    def tokens(**more):
        with LLM("DeepSeek-R1", miniature=True, **EXACT, **more) as llm:
            [result] = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8))
        return result.outputs[0].token_ids

    assert tokens(**layout) == tokens()
