"""Whole engines on the GPU ops."""

import random

import pytest
import torch

from chitu.distributed.transports import TorchTransport
from chitu.errors import ChituError
from chitu.protocol.messages import Sampling
from support.checkpoints import FAMILIES, edit_tensors, mtp_layer, random_model, save_checkpoint
from support.engine import LocalEngine, as_table, oracle_logprobs, request
from support.gguf_files import quantised_llama
from support.gpus import TapedProcessGroup

SMALL = {"attn_type": "triton", "max_reqs": 4, "max_total_tokens": 512, "cuda_graph_bs": [2]}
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
)
ONE_LAYER = {"num_hidden_layers": 1}


def worst_error(model, prompt, output):
    ours = as_table([*output.prompt_logprobs, *output.logprobs], 256)
    theirs = oracle_logprobs(model, prompt + output.tokens[:-1])
    return (ours - theirs[-len(ours) :]).abs().max()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(graphs, on_gpu, tmp_path, family):
    """Prompts in chunks, and then tokens from a padded graph."""
    if not on_gpu and family not in INTERPRETED:
        pytest.skip("the interpreter is slow, and other families reach every kernel")
    engine = LocalEngine(save_checkpoint(tmp_path, family), **EXACT, prefill_chunk_size=20)
    asked = [request(PROMPTS[0], 3, logprobs=256, prompt_logprobs=256)]
    asked.append(request(PROMPTS[1], 2, logprobs=256))
    for prompt, output in zip(PROMPTS, engine.run(*asked), strict=False):
        assert worst_error(random_model(family), prompt, output) < 1e-3
    assert engine.ready.attention == "triton"


def test_a_gguf_file_matches_transformers(graphs, tmp_path):
    file, model = quantised_llama(tmp_path, "Q4_K", "Q6_K", "Q5_0", "IQ4_XS", "MXFP4")
    [output] = LocalEngine(file, **EXACT).run(request(PROMPTS[1], 2, logprobs=256))
    assert worst_error(model, PROMPTS[1], output) < 1e-3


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
