"""Whole engines on the GPU ops."""

import random
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("gguf")

from chitu.distributed.transports import TorchTransport
from chitu.errors import ChituError
from chitu.ops.gpu.kernels import GpuOps
from chitu.protocol.messages import Sampling
from support.checkpoints import (
    VARIANTS,
    edit_tensors,
    mtp_layer,
    random_model,
    save_checkpoint,
    stretch_latents,
)
from support.engine import LocalEngine, as_table, oracle_logprobs, request
from support.gguf_files import quantised_llama
from support.gpus import TapedProcessGroup
from support.tools import EVERYTHING

SMALL = {"attn_type": "triton", "max_reqs": 4, "max_total_tokens": 512, "cuda_graph_bs": [2]}
SMALL |= {"cuda_graph_tokens": [], "full_warmup": False}
EXACT = SMALL | {"dtype": "float32"}
PROMPTS = [random.Random(n).choices(range(2, 256), k=n) for n in (23, 5, 3)]
WARM = Sampling(temperature=1.5, top_p=0.95, seed=1)  # some of a random MTP layer's drafts pass
INTERPRETED = (
    "qwen3",
    "mistral",
    "deepseek_v3",
    "glm_moe_dsa",
    "qwen3_5_text",
    "deepseek_v4",
    "gemma3_text",
    "gpt2",
    "gemma4_text with experts",
    "gpt_oss",
)
ONE_LAYER, TWO_LAYERS = {"num_hidden_layers": 1}, {"num_hidden_layers": 2}
SLIDING_AND_FULL = TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"]}
ONE_OF_EACH_LAYER = {
    "deepseek_v3": TWO_LAYERS,
    "glm_moe_dsa": TWO_LAYERS,
    "qwen3_5_text": TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]},
    "gemma3_text": SLIDING_AND_FULL,
    "gemma4_text with experts": SLIDING_AND_FULL,
    "gpt_oss": SLIDING_AND_FULL,
}


def saved_model(folder, variant, on_gpu):
    """transformers' model. The interpreter has no time for a second layer of the same kind."""
    family, overrides = VARIANTS[variant]
    if not (on_gpu or EVERYTHING):
        overrides = overrides | ONE_OF_EACH_LAYER.get(variant, {})
    save_checkpoint(folder, family, **overrides)
    return random_model(family, **overrides)


def worst_error(model, prompt, output):
    ours = as_table([*output.prompt_logprobs, *output.logprobs], 256)
    theirs = oracle_logprobs(model, prompt + output.tokens[:-1])
    return (ours - theirs[-len(ours) :]).abs().max()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_family_matches_transformers(graphs, on_gpu, tmp_path, variant):
    """Prompts in chunks, and then tokens from a padded graph."""
    if not (on_gpu or variant in INTERPRETED or EVERYTHING):
        pytest.skip("the interpreter is slow, and other families reach every kernel")
    model = saved_model(tmp_path, variant, on_gpu)
    # Within 32 tokens, transformers too takes the short factors of LongRoPE.
    engine = LocalEngine(tmp_path, **EXACT, prefill_chunk_size=20, max_seq_len=32)
    asked = [request(PROMPTS[0], 3, logprobs=256, prompt_logprobs=256)]
    asked.append(request(PROMPTS[1], 2, logprobs=256))
    for prompt, output in zip(PROMPTS, engine.run(*asked), strict=False):
        assert worst_error(model, prompt, output) < 1e-3
    assert engine.ready.attention == "triton"


def test_a_gguf_file_matches_transformers(graphs, tmp_path):
    file, model = quantised_llama(tmp_path, "Q4_K", "Q6_K", "Q5_0", "IQ4_XS", "MXFP4")
    [output] = LocalEngine(file, **EXACT).run(request(PROMPTS[1], 2, logprobs=256))
    assert worst_error(model, PROMPTS[1], output) < 1e-3


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "qwen3_5_text"])
def test_prompts_in_a_graph_beside_decoding(graphs, on_gpu, tmp_path, family):
    model, settings = saved_model(tmp_path, family, on_gpu), {"cuda_graph_tokens": [24]}
    engine = LocalEngine(tmp_path, **EXACT | settings, prefill_chunk_size=20)
    asked = [request(prompt, 2, logprobs=256, prompt_logprobs=256) for prompt in PROMPTS[1::-1]]
    with patch.object(GpuOps, "embed", side_effect=AssertionError("a step ran eagerly")):
        outputs = engine.run(*asked)
    for prompt, output in zip(PROMPTS[1::-1], outputs, strict=True):
        assert worst_error(model, prompt, output) < 1e-3


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "qwen3_5_text", "mistral"])
def test_batch_invariant_logits_have_the_same_bits_under_any_load(graphs, on_gpu, tmp_path, family):
    if not on_gpu:
        pytest.skip("the interpreter's sums are numpy's, whose order depends on a tile's shape")
    folder, settings = save_checkpoint(tmp_path, family), {"batch_invariant": True}
    settings |= {"max_reqs": 40, "max_total_tokens": 8192, "cuda_graph_bs": [1, 8, 40]}
    prompts = [random.Random(n).choices(range(2, 256), k=n) for n in (170, *range(3, 120, 3))]
    asked = [request(prompt, 12, WARM, logprobs=256, prompt_logprobs=256) for prompt in prompts]
    [alone] = LocalEngine(folder, **SMALL | settings).run(asked[0])
    others = {"prefill_chunk_size": 77, "cuda_graph_tokens": [64]}
    assert LocalEngine(folder, **SMALL | settings | others).run(*asked[::-1])[-1] == alone


def test_mtp_drafts_are_checked_in_graphs(graphs, tmp_path):
    model, (tensors, _) = random_model("deepseek_v3", **ONE_LAYER), mtp_layer(tmp_path / "mtp", 1)
    edit_tensors(save_checkpoint(tmp_path, "deepseek_v3", **ONE_LAYER), lambda main: main | tensors)
    engine = LocalEngine(tmp_path, **EXACT | {"cuda_graph_bs": [1]}, mtp_size=3)
    [output] = engine.run(request(PROMPTS[2], 7, WARM, logprobs=256))
    assert worst_error(model, PROMPTS[2], output) < 1e-3
    assert 0 < engine.load.accepted_drafts < engine.load.proposed_drafts


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_a_captured_step_equals_an_eager_one(graphs, on_gpu, tmp_path, family):
    if not on_gpu and family != "qwen3":
        pytest.skip("the interpreter is slow, and other tests replay this family")
    folder, asked = save_checkpoint(tmp_path, family), request(PROMPTS[2], 3, WARM, logprobs=5)
    captured, eager = (
        LocalEngine(folder, **SMALL | {"cuda_graph_bs": [1]}, use_cuda_graph=use).run(asked)
        for use in (True, False)
    )
    assert captured == eager


@pytest.mark.parametrize(
    "layout",
    [
        {"tp_size": 2, "pp_size": 2},
        {"dp_size": 2, "ep_size": 2, "decode_token_dispatcher": "deepep-ll"},
    ],
)
def test_collectives_are_inside_the_graphs(graphs, on_gpu, tmp_path, monkeypatch, layout):
    if on_gpu:
        pytest.skip("ranks that are threads can't share a GPU")
    start = TorchTransport.__init__

    def taped(self, *where, device, **options):
        start(self, *where, device=device, **options)
        if device.is_async:
            self._group = TapedProcessGroup(self._group, device)

    monkeypatch.setattr(TorchTransport, "__init__", taped)
    sizes = {"num_hidden_layers": 2, "n_routed_experts": 8}
    with LocalEngine(
        save_checkpoint(tmp_path, "deepseek_v3", **sizes), **EXACT, **layout
    ) as engine:
        [output] = engine.run(request(PROMPTS[2], 2, logprobs=256))
    assert worst_error(random_model("deepseek_v3", **sizes), PROMPTS[2], output) < 1e-3


@pytest.mark.parametrize(
    ("settings", "interpret", "message"),
    [
        ({"attn_type": "triton"}, "0", "set TRITON_INTERPRET=1"),
        ({"attn_type": "flash_infer"}, "1", "needs a GPU"),
        ({"device": "cuda"}, "1", "infer.device=cuda, but this is torch"),
    ],
)
def test_what_needs_a_gpu_says_so(monkeypatch, settings, interpret, message):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ChituError, match=message):
        LocalEngine("Qwen3-8B", miniature=True, **settings)


def test_an_fp8_cache_of_latents_uses_the_stored_scale(graphs, tmp_path):
    """In a prompt, which is expanded, and in a token from a graph."""

    def answer(factor):
        folder = save_checkpoint(tmp_path / str(factor), "deepseek_v3", **ONE_LAYER)
        stretch_latents(folder, factor, {"k_scale": factor})
        engine = LocalEngine(folder, kv_cache_dtype="fp8_e4m3", **EXACT)
        return engine.run(request(PROMPTS[1], 2, logprobs=5))

    assert answer(2048.0) == answer(1.0)
