"""Every family against transformers, in float32, over the whole vocabulary at every position."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from chitu.errors import ChituError
from support.checkpoints import FAMILIES, GEMMA4_MOE, edit_config, random_model, save_checkpoint
from support.engine import SMOL, LocalEngine, oracle_logprobs, request, worst_error
from support.tools import slow

BACK_ENDS = ["auto", *slow("ref")]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0}


def rope(kind, **more):
    stretched = {"rope_theta": 5000.0, "original_max_position_embeddings": 32}
    return {"rope_parameters": stretched | kind | more}


CASES = {
    "llama": ("llama", {}),
    "llama3": ("llama", rope(LLAMA3)),
    "yarn": ("llama", rope(YARN)),
    "yarn-tuned": ("qwen2", rope(YARN, beta_fast=4, mscale=2, mscale_all_dim=1, truncate=False)),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-odd": (
        "llama",
        {"hidden_size": 90, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 259},
    ),
    "mistral": ("mistral", {}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"sliding_window": 8}),
    "qwen2-mixed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {}),
    "qwen3-biases": ("qwen3", {"attention_bias": True, "tie_word_embeddings": False}),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe-mixed": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "granitemoe": ("granitemoe", {}),
    "deepseek_v32": ("deepseek_v32", {}),
    "deepseek_v32-blocks": ("deepseek_v32", {"index_topk": 140}),
    "glm_moe_dsa": ("glm_moe_dsa", {}),
    "qwen3_5": ("qwen3_5_text", {"tie_word_embeddings": True, "linear_value_head_dim": 72}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "deepseek_v4": ("deepseek_v4", {}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "mixtral-gelu": ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
    "smollm3": ("smollm3", {}),
    "smollm3-window": (
        "smollm3",
        {
            "use_sliding_window": True,
            "sliding_window": 21,
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "gemma3": ("gemma3_text", {}),
    "gemma3-capped": ("gemma3_text", {"final_logit_softcapping": 2.0}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 176, "tie_word_embeddings": False},
    ),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
    "gemma2": ("gemma2", {}),
    "gemma4": ("gemma4_text", {}),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gpt_oss": ("gpt_oss", {}),
    "phi3": ("phi3", {}),
    "phi3-window": ("phi3", {"rope_parameters": None, "sliding_window": 21}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granitemoehybrid": ("granitemoehybrid", {}),
    "granitemoehybrid-dense": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    ),
    "nemotron_h": ("nemotron_h", {}),
    "nemotron_h-latent": ("nemotron_h", {"moe_latent_size": 48, "use_conv_bias": False}),
    "lfm2": ("lfm2", {}),
    "lfm2-biases": ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "olmo3": ("olmo3", {}),
    "ministral3": ("ministral3", {}),
    "glm4_moe": ("glm4_moe", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_next-mixed": ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
}


@pytest.mark.parametrize("attn_type", BACK_ENDS)
@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(tmp_path, case, attn_type):
    family, overrides = CASES[case]
    model = random_model(family, **overrides)
    model.save_pretrained(tmp_path)
    assert worst_error(tmp_path, model, attn_type=attn_type) < 1e-4


@pytest.mark.parametrize("attn_type", BACK_ENDS)
@pytest.mark.parametrize("mla_absorb", ["none", "absorb-without-precomp", "absorb"])
@pytest.mark.parametrize(
    ("fused", "overrides"),
    [
        (False, {}),
        (True, {"n_shared_experts": 2}),
        (True, {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}),
    ],
)
def test_deepseek_matches_transformers(tmp_path, attn_type, mla_absorb, fused, overrides):
    model = random_model("deepseek_v3", **overrides)
    model.save_pretrained(tmp_path)
    settings = {"attn_type": attn_type, "mla_absorb": mla_absorb, "fuse_shared_experts": fused}
    assert worst_error(tmp_path, model, **settings) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_every_norm_takes_the_configs_epsilon(tmp_path, family):
    others = {"gpt2": "layer_norm_epsilon", "nemotron_h": "layer_norm_epsilon", "lfm2": "norm_eps"}
    key = others.get(family, "rms_norm_eps")
    model = random_model(family, **{key: 0.01})
    model.save_pretrained(tmp_path)
    assert worst_error(tmp_path, model) < 1e-4


def test_glm_5_has_a_default_epsilon_of_its_own(tmp_path):
    def answer():
        return LocalEngine(tmp_path, dtype="float32").run(request(range(20), 2, logprobs=3))

    save_checkpoint(tmp_path, "glm_moe_dsa", rms_norm_eps=1e-5)
    expected = answer()
    edit_config(tmp_path, lambda config: {k: v for k, v in config.items() if k != "rms_norm_eps"})
    assert answer() == expected


def test_forced_balance_overrules_the_router(tmp_path, caplog):
    model = random_model("mixtral")
    model.save_pretrained(tmp_path)
    assert worst_error(tmp_path, model, force_moe_balance=True) > 0.1
    assert "means nothing" in caplog.text


def test_scaling_added_by_hand_keeps_the_base(tmp_path):
    model = random_model("llama", **rope(YARN))
    model.save_pretrained(tmp_path)
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}
    added = {"rope_scaling": YARN | {"original_max_position_embeddings": 32}}
    edit_config(tmp_path, lambda config: config | plain | added)
    assert worst_error(tmp_path, model) < 1e-4


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_older_rope_keys_mean_the_same(tmp_path, key):
    def older(config):
        scaling = config.pop("rope_parameters")
        scaling[key] = scaling.pop("rope_type")
        return config | {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}

    model = random_model("llama", **rope(YARN))
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, older)
    assert worst_error(tmp_path, model) < 1e-4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "relu"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"model_type": "t5"}, "t5 is not one of .*llama"),
        ({"head_dim": 33}, "rotated in pairs"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(tmp_path, change, named):
    edit_config(save_checkpoint(tmp_path, "llama"), lambda config: config | change)
    with pytest.raises(ChituError, match=named):
        LocalEngine(tmp_path)


def test_yarn_lengthens_the_context(tmp_path):
    save_checkpoint(tmp_path, "llama", **rope(YARN, original_max_position_embeddings=256))
    assert LocalEngine(tmp_path).ready.max_seq_len == 2048


TEXT = (
    "The lighthouse keeper climbed the stairs each evening at dusk. He trimmed the wick, wound "
    "the clockwork and wrote the weather in a ledger that nobody read. In forty years only two "
    "ships had run aground, both in daylight.\n\ndef mean(xs):\n    return sum(xs) / len(xs)\n\n"
    "Water boils at a lower temperature on a mountain because the air pressure there is lower, "
    "so rice takes longer to cook. 17 + 25 = 42, and half of that is 21."
)


@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.03), ("float16", 0.005)])
@pytest.mark.slow
def test_a_trained_model_in_16_bits(dtype, bound):
    tokens = AutoTokenizer.from_pretrained(SMOL).encode(TEXT)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = oracle_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
    [output] = LocalEngine(SMOL, dtype=dtype).run(request(tokens, prompt_logprobs=0))
    error = (torch.tensor([entry.value for entry in output.prompt_logprobs]) - expected).abs()
    print(f"mean error in {dtype}: {error.mean():.4f}")
    assert error.mean() < bound
