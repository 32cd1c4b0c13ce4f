"""Every family as llama.cpp converts it, against transformers on the original checkpoint."""

import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from chitu.checkpoint import open_checkpoint
from chitu.errors import ChituError
from chitu.models.deepseek import DeepSeekV3Config
from chitu.models.gemma import Gemma2Config, Gemma3Config
from chitu.models.llama import LlamaConfig
from chitu.models.phi3 import Phi3Config
from chitu.protocol.messages import Sampling
from support.checkpoints import (
    FAMILIES,
    VARIANTS,
    edit_config,
    edit_tensors,
    random_model,
    save_byte_tokenizer,
    save_checkpoint,
)
from support.engine import LocalEngine, request, worst_error
from support.formats import mxfp4
from support.llama_cpp import convert, rewrite
from support.mtp import MTP, as_v4_publishes

pytestmark = pytest.mark.slow

# A file has no keys for some settings, so these have the values of the published models.
AS_PUBLISHED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 32, "tie_word_embeddings": True},
    "gemma3_text": {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 32},
    "gpt2": {"n_ctx": 256},
    "gpt_oss": {"swiglu_limit": 7.0},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    },
}
NO_MAMBA = {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KIMI_YARN = FAMILIES["deepseek_v3"]["rope_parameters"] | {"beta_fast": 1.0, "beta_slow": 1.0}
CASES = VARIANTS | {
    "Llama 3 with biases": (
        "llama",
        {
            "rope_parameters": LLAMA3 | {"rope_theta": 5e3, "original_max_position_embeddings": 32},
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "Granite 4 without experts": ("granitemoehybrid", NO_EXPERTS),
    "Granite 4 without Mamba": ("granitemoehybrid", NO_MAMBA),
    "Granite 4 without either": ("granitemoehybrid", NO_MAMBA | NO_EXPERTS),
    "Kimi K2": (
        "deepseek_v3",
        {"n_group": 1, "topk_group": 1, "rope_parameters": KIMI_YARN},
    ),
    "OLMo 2": ("olmo2", {}),
    "Phi-4": ("phi3", {"rope_parameters": {"rope_type": "default", "rope_theta": 2.5e5}}),
    "LFM2 with another eps": ("lfm2", {"norm_eps": 1e-2}),
}
WITH_MTP = ("deepseek_v32", "glm", "qwen3_5", "qwen3_next")


def tiny(case, **overrides):
    family, own = CASES[case]
    return random_model(family, **AS_PUBLISHED.get(family, {}) | own | overrides)


def save(folder, model):
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    if model.config.model_type == "granitemoehybrid":  # the converter knows the published names
        older = {"linear_attention": "mamba", "full_attention": "attention"}
        kinds = [older[kind] for kind in model.config.layer_types]
        edit_config(folder, lambda config: config | {"layer_types": kinds})
    return folder


def converted(folder, model, **options):
    flags = ["--no-mtp"] * model.config.model_type.startswith(WITH_MTP)
    return convert(save(folder, model), *flags, **options)


def types(file):
    return {name: dtype for name, (dtype, *_) in config_of(file)["gguf_tensors"].items()}


def config_of(file):
    return open_checkpoint(str(file)).config()


@pytest.mark.parametrize("case", [case for case in CASES if case != "deepseek_v4"])
def test_logprobs_match_transformers(tmp_path, case):
    model = tiny(case)
    assert worst_error(converted(tmp_path, model), model, tp_size=2) < 1e-4


@pytest.mark.parametrize(
    "case",
    [
        "phi3",
        "ministral3",
        "granitemoehybrid",
        "nemotron_h with latent experts",
        "qwen3_next",
        "lfm2",
        "gemma4_text",
        "gemma4_text with experts",
    ],
)
def test_blocks_survive_fusing_and_reordering(tmp_path, case, caplog):
    """The weights are rounded first, so that the converter's own rounding loses nothing."""
    model, q8 = tiny(case), gguf.GGMLQuantizationType.Q8_0
    for weight in (each.data for each in model.parameters() if each.dim() > 1):
        if weight.shape[-1] % 32:
            weight.copy_(weight.half())
        else:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), q8), q8)))
    file = converted(tmp_path, model, outtype="q8_0")
    assert config_of(file)["quantization_config"]["type"] == "Q8_0"
    assert worst_error(file, model, tp_size=2) < 1e-4
    assert "widened" not in caplog.text


def test_gpt_oss_from_its_published_mxfp4(tmp_path):
    model, packed = tiny("gpt_oss"), {}
    how = {"generator": torch.Generator().manual_seed(0), "dtype": torch.uint8}
    for name, floats in model.named_parameters():
        if name.endswith("_proj"):
            shape = (len(floats), floats.shape[2], floats.shape[1] // 32)
            blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **how)
            scales = packed[f"{name}_scales"] = torch.randint(121, 124, shape, **how)
            floats.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save(tmp_path, model)
    edit_tensors(tmp_path, lambda old: {n: t for n, t in old.items() if n[-5:] != "_proj"} | packed)
    edit_config(tmp_path, lambda old: old | {"quantization_config": {"quant_method": "mxfp4"}})
    file = convert(tmp_path)
    assert types(file)["model.layers.0.mlp.experts.0.up_proj.weight"] == "MXFP4"
    assert worst_error(file, model, tp_size=4, ep_size=2) < 1e-4


def test_deepseek_v4_from_its_published_mxfp4(tmp_path):
    """The converter takes it in no other form."""
    rng, published = np.random.default_rng(0), {}

    def rounded(name, tensor):
        own = as_v4_publishes(name).replace("lm_head", "head")
        if not re.search(r"\.experts\.\d", name):
            published[own] = tensor
            return tensor
        parts, floats = mxfp4(tensor.numpy(), rng)
        published[own], published[own.replace("weight", "scale")] = parts.values()
        return torch.from_numpy(floats).float()

    save(tmp_path, tiny("deepseek_v4", intermediate_size=64))
    edit_tensors(tmp_path, lambda old: {name: rounded(name, t) for name, t in old.items()})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, disable_mmap=True)
    edit_tensors(tmp_path, lambda _: published)
    keys = {"num_hash_layers": 1, "compress_ratios": [128, 4, 0], "qk_rope_head_dim": 16}
    keys["rope_scaling"] = FAMILIES["deepseek_v4"]["rope_parameters"]
    newer = ("model_type", "rope_parameters")  # without a type, transformers leaves the keys be
    edit_config(tmp_path, lambda old: {k: v for k, v in old.items() if k not in newer} | keys)
    assert worst_error(convert(tmp_path), model, tp_size=2) < 1e-4


def test_an_older_gpt_oss_does_not_say_how_its_ramp_is_rounded(tmp_path):
    model = tiny("gpt_oss")
    assert worst_error(rewrite(converted(tmp_path, model), without=["truncate"]), model) < 1e-4


def test_an_older_qwen3_next_has_one_input_projection(tmp_path):
    def fused(tensors):
        original = load_file(tmp_path / "model.safetensors")
        return {n: t for n, t in tensors.items() if "qkv" not in n and "attn_gate" not in n} | {
            f"blk.{name.split('.')[2]}.ssm_in.weight": tensor.numpy()
            for name, tensor in original.items()
            if "qkvz" in name
        }

    file = converted(tmp_path, model := tiny("qwen3_next"))
    assert worst_error(rewrite(file, fused), model, tp_size=2) < 1e-4


def test_nemotron_h_without_experts(tmp_path):
    """The converter takes it for an MoE, unless it reads the published config.json by itself."""

    def as_published(config):
        dropped = ("model_type", "layers_block_type", "layer_types", "num_experts_per_tok")
        kept = {k: v for k, v in config.items() if k not in dropped and "expert" not in k}
        return kept | {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}

    kinds = ["linear_attention", "mlp", "full_attention"]
    model = tiny("nemotron_h", layers_block_type=kinds, num_hidden_layers=3)
    edit_config(save(tmp_path, model), as_published)
    assert config_of(file := convert(tmp_path))["model_type"] == "nemotron_h"
    assert worst_error(file, model) < 1e-4


def test_nemotron_does_without_its_mtp_layer(tmp_path):
    layer = {
        "mtp.layers.0.enorm.weight": torch.ones(128),
        "mtp.layers.1.norm.weight": torch.ones(128),
    }
    edit_tensors(save(tmp_path, model := tiny("nemotron_h")), lambda main: main | layer)
    edit_config(tmp_path, lambda config: config | {"num_nextn_predict_layers": 1})
    assert "model.layers.5.enorm.weight" in types(file := convert(tmp_path))
    assert worst_error(file, model) < 1e-4


def test_experts_whose_gate_and_up_are_one_tensor(tmp_path):
    file = convert(save(tmp_path, model := tiny("qwen3_next")), "--no-mtp", "--fuse-gate-up-exps")
    assert b"ffn_gate_up_exps" in file.read_bytes() and worst_error(file, model) < 1e-4


@pytest.mark.parametrize(
    "family", ["glm_moe_dsa", "qwen3_5_moe_text", "glm4_moe", "glm4_moe_lite", "qwen3_next"]
)
def test_the_mtp_layer_drafts_from_the_file_or_from_its_own(tmp_path, family):
    def drafts(model, **settings):
        engine = LocalEngine(model, dtype="float32", mtp_size=3, **settings)
        [output] = engine.run(request(range(2, 20), 60, Sampling(temperature=1.5, seed=1)))
        return output.tokens, engine.load.accepted_drafts

    folder = MTP(family).save(tmp_path)
    edit_config(folder, lambda config: config | AS_PUBLISHED.get(family, {}))
    expected = drafts(folder)
    assert expected[1] > 0 and drafts(convert(folder)) == expected
    main = convert(folder, "--no-mtp", name="main.gguf")
    assert drafts(main, mtp_path=str(convert(folder, "--mtp", name="mtp.gguf"))) == expected


def test_the_first_mistral_gets_its_window_back(tmp_path, monkeypatch):
    first = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768}
    assert LlamaConfig.from_gguf(first, {}) == {"gguf_window": 4096}
    assert LlamaConfig.from_gguf(first | {"rope.freq_base": 1e6}, {}) == {"gguf_window": None}
    file = converted(tmp_path, model := tiny("mistral", sliding_window=16))
    assert worst_error(file, model) > 0.01
    monkeypatch.setattr("chitu.models.llama._FIRST_MISTRAL", {})
    monkeypatch.setattr("chitu.models.llama._FIRST_MISTRAL_WINDOW", 16)
    assert worst_error(file, model) < 1e-4


def test_settings_that_published_files_lack():
    gemma = Gemma3Config.from_gguf({"block_count": 34}, {})
    assert gemma["rope_scaling"] == {"rope_type": "linear", "factor": 8}
    assert "rope_scaling" not in Gemma3Config.from_gguf({"block_count": 26}, {})
    wide = {"embedding_length": 4608, "attention.head_count": 32, "attention.key_length": 128}
    assert Gemma2Config.from_gguf(wide | {"block_count": 46}, {})["query_pre_attn_scalar"] == 144
    assert Phi3Config.from_gguf(wide | {"context_length": 4096}, {})["sliding_window"] == 2047
    sizes = {"attention.key_length": 192, "attention.value_length": 128, "rope.dimension_count": 64}
    r1, kimi = (
        DeepSeekV3Config.from_gguf(sizes | {"expert_count": count, "embedding_length": 7168}, {})
        for count in (256, 384)
    )
    assert (r1["n_group"], r1["topk_group"], r1.get("rope_scaling")) == (8, 4, None)
    assert (kimi["n_group"], kimi["rope_scaling"]) == (1, {"beta_fast": 1})


def test_deepseek_v2_is_refused_by_name(tmp_path):
    file = converted(tmp_path, tiny("deepseek_v3"))
    with pytest.raises(ChituError, match="DeepSeek-V2"):
        LocalEngine(rewrite(file, lambda all_: {n: t for n, t in all_.items() if "probs" not in n}))


def test_fused_attention_is_refused_by_name(tmp_path):
    with pytest.raises(ChituError, match="without --fuse-qkv"):
        LocalEngine(convert(save_checkpoint(tmp_path, "llama"), "--fuse-qkv"))


def test_an_architecture_that_we_lack_is_refused(tmp_path):
    with pytest.raises(ChituError, match=r"GGUF architecture olmo is not one of .*qwen3moe"):
        LocalEngine(convert(save_checkpoint(tmp_path, "olmo")))
