"""Models as their authors publish them: names, config keys, formats and sizes."""

import re
from copy import deepcopy

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from chitu.checkpoint import open_checkpoint
from chitu.cli.preprocess import preprocess
from chitu.compat.translation import config_for
from chitu.engine.memory import estimate, imagine_stages
from chitu.engine.plan import estimate_memory
from chitu.errors import ChituError
from support import formats
from support.checkpoints import FACTORS, edit_config, edit_tensors, random_model, save_checkpoint
from support.engine import LocalEngine, as_table, oracle_logprobs, request, worst_error
from support.mtp import as_v4_publishes

pytestmark = pytest.mark.slow

VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 16,
    "patch_size": 4,
}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen_inside_its_vision_language_model(tmp_path, family):
    text = random_model(f"{family}_text")
    config = AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=VISION, tie_word_embeddings=False
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    assert worst_error(tmp_path, text) < 1e-4
    stacked = whole.state_dict()  # in memory, the experts are as published
    assert any(name.endswith("experts.gate_up_proj") for name in stacked) == ("moe" in family)
    assert (
        estimate_memory(config_for(str(tmp_path / "config.json")), 1 << 32).kv_bytes_per_token
        == 512
    )
    edit_tensors(tmp_path, lambda _: stacked)
    assert worst_error(tmp_path, text, tp_size=2) < 1e-4


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def test_gemma_3_inside_its_vision_language_model(tmp_path):
    """Published configs have the older keys, and leave out those that have their default."""
    ropes = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    }
    text = random_model(
        "gemma3_text",
        num_hidden_layers=7,
        layer_types=None,
        rope_parameters=ropes,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        query_pre_attn_scalar=256,
        tie_word_embeddings=True,
    )
    vision = without(VISION, "depth") | {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    assert worst_error(tmp_path, text) < 1e-4

    def published(config):
        keys = [
            "vocab_size",
            "hidden_size",
            "intermediate_size",
            "num_hidden_layers",
            "sliding_window",
        ]
        sparse = {key: config["text_config"][key] for key in keys}
        sparse["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
        return {"model_type": "gemma3", "text_config": sparse}

    edit_config(tmp_path, published)
    in_memory = without(whole.state_dict(), "lm_head.weight")
    for prefix, nested in [("language_model.model.", ""), ("model.language_model.", "model.")]:
        tensors = {
            name.replace("model.language_model.", prefix)
            if "language_model" in name
            else nested + name.removeprefix("model."): tensor
            for name, tensor in in_memory.items()
        }
        edit_tensors(tmp_path, lambda _, tensors=tensors: tensors)
        assert worst_error(tmp_path, text, max_seq_len=256) < 1e-4


@pytest.mark.parametrize(
    ("wrapper", "family", "towers"),
    [
        ("gemma4", "gemma4_text", {}),
        ("mistral3", "ministral3", {"head_dim": 16}),
        ("mistral3", "mistral", {"head_dim": 16}),
    ],
)
def test_a_language_model_beside_a_vision_tower(tmp_path, wrapper, family, towers):
    text = random_model(family)
    vision = without(VISION, "depth") | {"num_hidden_layers": 1, "num_attention_heads": 2} | towers
    config = AutoConfig.for_model(
        wrapper,
        text_config=text.config.to_dict(),
        vision_config=vision,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    assert worst_error(tmp_path, text) < 1e-4


def older_rope(config):
    scaling = dict(config.pop("rope_parameters"))
    moved = {
        key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling
    }
    kind = scaling.pop("rope_type")
    return (
        config | moved | {"rope_scaling": None if kind == "default" else scaling | {"type": kind}}
    )


OLDER_KEYS = {  # as the published config.json files have them
    "gemma2": lambda config: without(older_rope(config), "layer_types"),
    "gemma4_text": lambda config: without(config, "per_layer_config") | {"global_head_dim": 64},
    "gpt_oss": older_rope,
    "phi3": lambda config: (
        older_rope(config)
        | {"rope_scaling": {"type": "su", "short_factor": FACTORS[::-1], "long_factor": FACTORS}}
    ),
    "olmo3": lambda config: older_rope(
        config | {"rope_parameters": config["rope_parameters"]["full_attention"]}
    ),
    "glm4_moe": older_rope,
    "glm4_moe_lite": lambda config: without(config, "mlp_layer_types"),
    "deepseek_v3": lambda config: older_rope(config) | {"model_type": "kimi_k2"},
    "qwen3_next": lambda config: (
        without(older_rope(config), "layer_types") | {"full_attention_interval": 3}
    ),
    "lfm2": lambda config: (
        without(older_rope(config), "layer_types", "intermediate_size")
        | {"full_attn_idxs": [1], "block_ff_dim": 176}
    ),
    "granitemoehybrid": lambda config: config | {"layer_types": ["mamba", "attention", "mamba"]},
    "nemotron_h": lambda config: (
        without(config, "layers_block_type", "layer_types", "head_dim")
        | {"hybrid_override_pattern": "ME*M-", "attention_head_dim": 32}
        | {"time_step_limit": [0.0, float("inf")]}
    ),
}


@pytest.mark.parametrize("family", OLDER_KEYS)
def test_a_config_with_its_published_keys(tmp_path, family):
    edit_config(save_checkpoint(tmp_path, family), OLDER_KEYS[family])
    assert worst_error(tmp_path, random_model(family)) < 1e-4


def test_gpt_oss_in_its_published_mxfp4(tmp_path):
    model, generator = random_model("gpt_oss"), torch.Generator().manual_seed(0)
    packed = {}
    for name, floats in model.named_parameters():
        if name.endswith("_proj") and ".experts." in name:
            experts, inputs, outputs = floats.shape
            shape, how = (
                (experts, outputs, inputs // 32),
                {"generator": generator, "dtype": torch.uint8},
            )
            blocks, scales = (
                torch.randint(256, (*shape, 16), **how),
                torch.randint(121, 124, shape, **how),
            )
            floats.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_checkpoint(tmp_path, "gpt_oss")
    edit_tensors(
        tmp_path, lambda all_: {n: t for n, t in all_.items() if n[-5:] != "_proj"} | packed
    )
    edit_config(
        tmp_path, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}}
    )
    assert worst_error(tmp_path, model) < 1e-4
    assert worst_error(tmp_path, model, tp_size=4, ep_size=2) < 1e-4


@pytest.mark.parametrize(
    ("family", "modules"),
    [("granitemoehybrid", r"moe\.\w+put_linear"), ("qwen3_next", "in_proj_ba")],
)
def test_scales_by_row_follow_their_rows(tmp_path, family, modules):
    """llm-compressor's FP8, of stacked experts and of a matrix whose rows are parted."""
    stored = {}

    def twin(name, tensor):
        stored[name] = tensor
        if not re.search(rf"{modules}\.weight$", name):
            return tensor
        stored[f"{name}_scale"] = scales = tensor.abs().amax(-1, keepdim=True) / 448
        stored[name] = (tensor / scales).to(torch.float8_e4m3fn)
        return stored[name].float() * scales

    edit_tensors(
        save_checkpoint(tmp_path, family), lambda all_: {n: twin(n, t) for n, t in all_.items()}
    )
    assert any(name.endswith("_scale") for name in stored)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    edit_tensors(ours := save_checkpoint(tmp_path / "fp8", family), lambda _: stored)
    assert worst_error(ours, model) < 1e-4


def test_a_chat_template_in_a_processors_file(tmp_path):
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    (tmp_path / "config.json").write_text("{}")
    assert open_checkpoint(str(tmp_path)).chat_template() == "{{ messages }}"


def test_longrope_takes_its_short_factors_if_the_served_context_is_the_original(tmp_path):
    """transformers chooses by a text's length, and the text that it is given here is short."""
    folder, model = save_checkpoint(tmp_path / "model", "phi3"), random_model("phi3")
    asked, disk = request(range(20), 1, logprobs=256), {"prefix_cache_dir": str(tmp_path / "pages")}
    expected, errors = oracle_logprobs(model, asked.prompt)[-1], {}
    for longest in (32, 33):
        engine = LocalEngine(folder, dtype="float32", max_seq_len=longest, **disk)
        errors[longest] = (as_table(engine.run(asked)[0].logprobs, 256) - expected).abs().max()
        assert engine.ready.max_seq_len == longest
    assert errors[32] < 1e-4 and errors[33] > 0.01
    pages = list((tmp_path / "pages/pages-1").iterdir())
    assert len([each for each in pages if each.is_dir()]) == 2  # neither reads the other's


def test_layers_that_share_keys_stay_on_one_stage(tmp_path):
    save_checkpoint(tmp_path, "gemma4_text")
    with pytest.raises(ChituError, match="too many stages: 1 to 2 would do"):
        LocalEngine(tmp_path, pp_size=3)
    with pytest.raises(ChituError, match="must end with at least 4"):
        LocalEngine(tmp_path, pp_size=2, pp_layer_partition=[2, 3])


def test_smollm3_with_an_interval_in_place_of_a_list(tmp_path):
    model = random_model("smollm3", no_rope_layers=None, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    dropped = ("no_rope_layers", "layer_types", "rope_parameters", "tie_word_embeddings")
    edit_config(tmp_path, lambda config: without(config, *dropped))
    assert worst_error(tmp_path, model) < 1e-4


def test_gpt2_in_bfloat16_with_the_large_channel_that_reaches_its_head(tmp_path):
    model = deepcopy(random_model("gpt2"))
    model.transformer.ln_f.bias.data[3] = 1000
    model.save_pretrained(save_checkpoint(tmp_path, "gpt2"))
    assert worst_error(tmp_path, model, dtype="bfloat16") < 0.1


def test_gpt2_with_no_prefix_and_with_its_masks(tmp_path):
    def published(tensors):
        masks = {f"h.{i}.attn.bias": torch.ones(1, 1, 256, 256).tril() for i in range(2)}
        return masks | {name.removeprefix("transformer."): t for name, t in tensors.items()}

    edit_tensors(save_checkpoint(tmp_path, "gpt2"), published)
    edit_config(tmp_path, lambda config: without(config, "n_inner", "tie_word_embeddings"))
    assert worst_error(tmp_path, random_model("gpt2")) < 1e-4
    assert estimate_memory(config_for(str(tmp_path / "config.json")), 1 << 32).max_seq_len == 256
    engine = LocalEngine(tmp_path, miniature=True)
    assert len(engine.run(request(range(20), 4))[0].tokens) == 4


def test_v4_with_its_own_names_keys_and_formats(tmp_path):
    rng, stored = np.random.default_rng(0), {}
    e8m0 = torch.float8_e8m0fnu

    def twin(name, tensor):
        module = as_v4_publishes(name).removesuffix("weight")
        if ".experts." in name:
            parts, tensor = formats.mxfp4(tensor, rng)
            parts = {
                "weight": parts["weight"].view(torch.int8),
                "scale": parts["weight_scale"].view(e8m0),
            }
        elif re.search(r"(wq_[ab]|wo_[ab]|attn\.wkv|shared_experts\.w.)\.weight", name):
            parts, tensor = formats.fp8(tensor, rng, (128, 128), "scale", e8m0)
        else:
            stored[as_v4_publishes(name)] = tensor
            return tensor
        stored.update({module + key: part for key, part in parts.items()})
        return torch.as_tensor(tensor, dtype=torch.float32)

    def published(config):
        for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters"):
            del config[key]
        config.pop("partial_rotary_factor", None)
        return config | {
            "compress_ratios": [128, 4, 0, 0],
            "compress_rate_hca": 16,
            "num_hash_layers": 1,
            "qk_rope_head_dim": 16,
            "rope_scaling": {"type": "yarn", "factor": 8, "original_max_position_embeddings": 32},
            "expert_dtype": "fp4",
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        }

    edit_tensors(
        save_checkpoint(tmp_path, "deepseek_v4"),
        lambda all_: {name: twin(name, tensor) for name, tensor in all_.items()},
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ours = save_checkpoint(tmp_path / "published", "deepseek_v4")
    edit_tensors(ours, lambda _: stored)
    edit_config(ours, published)
    assert worst_error(ours, model) < 1e-4

    stored["layers.0.ffn.gate.tid2eid"][5, 0] = 8
    edit_tensors(ours, lambda _: stored)
    with pytest.raises(ChituError, match="tid2eid has a value outside 0 to 7"):
        LocalEngine(ours)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deepseek_v4", "rope_parameters", [1]),
        ("deepseek_v4", "compress_rates", [4]),
        ("gemma3_text", "rope_parameters", [1]),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("smollm3", "no_rope_layers", [1]),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 4),
        ("gemma4_text", "enable_moe_block", True),
        ("gpt_oss", "swiglu_alpha", 1.0),
        ("nemotron_h", "time_step_limit", [0.001, 0.1]),
        ("glm4_moe_lite", "mlp_layer_types", ["sparse", "dense"]),
        ("gpt2", "n_embd", "wide"),
        ("qwen3_5_text", "attn_output_gate", False),
        ("glm_moe_dsa", "indexer_types", ["full", "shared", "full"]),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(tmp_path, family, key, value):
    edit_config(save_checkpoint(tmp_path, family), lambda config: config | {key: value})
    with pytest.raises(ChituError, match=key):
        LocalEngine(tmp_path)


@pytest.mark.parametrize(
    "family",
    ["glm_moe_dsa", "qwen3_5_moe_text", "deepseek_v4", "gpt2", "gemma4_text", "nemotron_h", "lfm2"],
)
def test_preprocessed_weights_give_the_same_answer(tmp_path, family):
    folder, asked = save_checkpoint(tmp_path / "model", family), request(range(40), 4, logprobs=1)
    preprocess(config_for(str(folder), quant="int8"), tmp_path / "saved")
    saved = LocalEngine(tmp_path / "saved", quant="int8", skip_preprocess=True)
    assert saved.run(asked) == LocalEngine(folder, quant="int8").run(asked)


QWEN, GLM = "model.language_model.layers", "model.layers"
REAL = {  # cache bytes a token, and some tensors
    "DeepSeek-V3.2": (85888, {f"{GLM}.0.self_attn.indexer.wq_b.weight": (8192, 1536)}),
    "GLM-5-FP8": (
        109824,
        {
            f"{GLM}.0.self_attn.q_b_proj.weight": (16384, 2048),
            f"{GLM}.0.self_attn.kv_b_proj.weight": (28672, 512),
            f"{GLM}.0.self_attn.indexer.wq_b.weight": (4096, 2048),
            f"{GLM}.0.self_attn.indexer.wk.weight": (128, 6144),
            f"{GLM}.0.self_attn.indexer.k_norm.bias": (128,),
            f"{GLM}.78.self_attn.indexer.weights_proj.weight": (32, 6144),
        },
    ),
    "Qwen3.5-397B-A17B-FP8": (
        30720,
        {
            f"{QWEN}.0.linear_attn.in_proj_qkv.weight": (12288, 4096),
            f"{QWEN}.0.linear_attn.conv1d.weight": (12288, 1, 4),
            f"{QWEN}.0.linear_attn.in_proj_a.weight": (64, 4096),
            f"{QWEN}.0.linear_attn.out_proj.weight": (4096, 8192),
            f"{QWEN}.3.self_attn.q_proj.weight": (16384, 4096),
            f"{QWEN}.59.mlp.shared_expert_gate.weight": (1, 4096),
            "mtp.fc.weight": (4096, 8192),
            "mtp.layers.0.mlp.experts.0.gate_proj.weight": (1024, 4096),
        },
    ),
    "DeepSeek-V4-Pro": (
        9848,
        {
            "hc_head_fn": (4, 28672),
            "layers.0.hc_attn_fn": (24, 28672),
            "layers.0.attn.wq_b.weight": (65536, 1536),
            "layers.0.attn.wo_a.weight": (16384, 4096),
            "layers.0.attn.wo_b.weight": (7168, 16384),
            "layers.1.attn.compressor.ape": (128, 512),
            "layers.2.attn.compressor.wgate.weight": (1024, 7168),
            "layers.2.attn.indexer.wq_b.weight": (8192, 1536),
            "layers.2.attn.indexer.compressor.ape": (4, 256),
            "layers.2.ffn.gate.tid2eid": (129280, 6),
            "layers.3.ffn.experts.0.w2.weight": (7168, 3072),
            "mtp.0.h_proj.weight": (7168, 7168),
        },
    ),
}


@pytest.mark.parametrize("name", REAL)
def test_the_real_tensors_and_cache(name):
    def imagine(**overrides):
        config, few = config_for(name, **overrides), {"n_routed_experts": 16, "num_experts": 16}
        return config, next(imagine_stages(config, config.models.architecture | few))

    (per_token, tensors), parameters = REAL[name], imagine(mtp_size=2)[1].model.parameters
    cuts = [cut for matrix in parameters.matrices for cut in matrix.shards]
    assert tensors.items() <= {each.name: each.shape for each in cuts + parameters.vectors}.items()
    assert estimate(*imagine(), 1 << 42).per_token == per_token
