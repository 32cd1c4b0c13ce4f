"""A file in chitu/models is all a family needs. These try options that no built-in one has."""

import sys

import pytest

from chitu import models
from support.checkpoints import edit_config, random_model
from support.engine import worst_error

IMPORTS = """
from chitu.layers.attention import AttentionNames
from chitu.layers.blocks import PostNormBlock, SandwichBlock
from chitu.layers.mlp import MLPNames
from chitu.models.architecture import Architecture, ModuleNames
from chitu.models.registry import family
"""
FUSED = """
class Config(Architecture, frozen=True, kw_only=True):
    names = ModuleNames(
        attention=AttentionNames(qkv="qkv_proj"), mlp=MLPNames("gate_up_proj", "gate_up_proj")
    )

@family(Config, "trial")
def trial(config, build):
    rotary = build.rotary()
    return build.decoder(
        lambda layer, _: build.pre_norm_block(
            layer, build.attention(layer.under("self_attn"), rotary), build.mlp(layer.under("mlp"))
        )
    )
"""
SOFT_CAP = """
class Config(Architecture, frozen=True, kw_only=True):
    defaults = {"hidden_act": "gelu_pytorch_tanh"}
    norm_type = "zero_centered_rms"

@family(Config, "trial")
def trial(config, build):
    rotary = build.rotary()

    def block(layer, i):
        window = 20 if config.is_sliding(i, default=False) else None
        return SandwichBlock(
            pre_mixer_norm=build.norm(layer.under("input_layernorm")),
            mixer=build.attention(layer.under("self_attn"), rotary, window=window, soft_cap=1.5),
            post_mixer_norm=build.norm(layer.under("post_attention_layernorm")),
            pre_mlp_norm=build.norm(layer.under("pre_feedforward_layernorm")),
            mlp=build.mlp(layer.under("mlp")),
            post_mlp_norm=build.norm(layer.under("post_feedforward_layernorm")),
        )

    return build.decoder(block, embedding_scale=config.hidden_size**0.5, logit_soft_cap=30.0)
"""
NO_PRE_NORMS = """
@family(Architecture, "trial")
def trial(config, build):
    rotary = build.rotary()
    return build.decoder(
        lambda layer, _: SandwichBlock(
            pre_mixer_norm=None,
            mixer=build.attention(layer.under("self_attn"), rotary, qk_norm=build.norm),
            post_mixer_norm=build.norm(layer.under("post_attention_layernorm")),
            pre_mlp_norm=None,
            mlp=build.mlp(layer.under("mlp")),
            post_mlp_norm=build.norm(layer.under("post_feedforward_layernorm")),
        )
    )
"""
POST_NORM = """
@family(Architecture, "trial")
def trial(config, build):
    rotary = build.rotary()
    return build.decoder(
        lambda layer, _: PostNormBlock(
            build.attention(layer.under("self_attn"), rotary),
            build.norm(layer.under("input_layernorm")),
            build.mlp(layer.under("mlp")),
            build.norm(layer.under("post_attention_layernorm")),
        )
    )
"""
LAYOUTS = [{}, {"tp_size": 2, "pp_size": 2}]


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    (folder := tmp_path / "families").mkdir()
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(folder)])
    yield (folder / "trial.py").write_text
    sys.modules.pop("chitu.models.trial", None)


def save_as_trial(model, folder):
    model.save_pretrained(folder)
    edit_config(folder, lambda config: config | {"model_type": "trial"})


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("source", "model_type", "overrides"),
    [
        pytest.param(FUSED, "phi3", {"rope_parameters": None}, id="fused tensors"),
        pytest.param(
            SOFT_CAP,
            "gemma2",
            {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 20}
            | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 30.0},
            id="soft caps",
        ),
        pytest.param(
            NO_PRE_NORMS,
            "exaone4",
            {"sliding_window": None, "layer_types": ["full_attention"] * 2},
            id="no pre-norms",
        ),
    ],
)
def test_it_matches_transformers(tmp_path, add_file, source, model_type, overrides, layout):
    add_file(IMPORTS + source)
    model = random_model(model_type, **overrides)
    model.set_attn_implementation("eager")  # the default one leaves out the soft cap
    save_as_trial(model, tmp_path)
    assert worst_error(tmp_path, model, **layout) < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_post_norm_blocks(tmp_path, add_file, layout):
    def forward(self, h, **arguments):
        h = self.input_layernorm(h + self.self_attn(h, **arguments)[0])
        return self.post_attention_layernorm(h + self.mlp(h))

    add_file(IMPORTS + POST_NORM)
    model = random_model("llama")
    for layer in model.model.layers:
        layer.forward = forward.__get__(layer)
    save_as_trial(model, tmp_path)
    assert worst_error(tmp_path, model, **layout) < 1e-4
