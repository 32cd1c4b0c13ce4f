"""LFM2: short gated convolutions, with attention in a few layers."""

from math import gcd
from typing import ClassVar, Literal

from chitu.layers.attention import AttentionNames
from chitu.layers.blocks import Block, Mixer
from chitu.layers.mlp import MLPNames
from chitu.layers.recurrent import ShortConv
from chitu.layers.rotary import Positive
from chitu.models.architecture import Architecture, Count, Json, ModuleNames
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import as_depthwise, layer_types
from chitu.models.registry import family
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_FROM_GGUF = {
    "^token_embd_norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "shortconv": "conv",
    "o_proj": "out_proj",
    r"([qk])_norm": r"\1_layernorm",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
}


class Lfm2Config(Architecture, frozen=True, kw_only=True):
    names = ModuleNames(
        mixer_norm="operator_norm",
        attention=AttentionNames(out="out_proj", qk_norms=("q_layernorm", "k_layernorm")),
        mlp_norm="ffn_norm",
        mlp=MLPNames("w1", "w3", "w2"),
        final_norm="model.embedding_norm",
    )
    defaults: ClassVar[Json] = {"rope_theta": 1e6, "tie_word_embeddings": True, "norm_eps": 1e-5}

    layer_types: list[Literal["conv", "full_attention"]]  # type: ignore[assignment]
    conv_L_cache: Count = 3  # the taps
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        older = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
        older |= {"norm_eps": "rms_norm_eps"}
        raw = raw | {key: raw[old] for old, key in older.items() if old in raw}
        if raw.get("layer_types") or not isinstance(count := raw.get("num_hidden_layers"), int):
            return raw
        full = range(count) if raw.get("full_attn_idxs") is None else raw["full_attn_idxs"]
        return raw | {
            "layer_types": ["full_attention" if i in full else "conv" for i in range(count)]
        }

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        return {
            "layer_types": layer_types(keys, tensors, "full_attention", conv="shortconv.conv"),
            "conv_L_cache": keys["shortconv.l_cache"],
            "norm_eps": keys["attention.layer_norm_rms_epsilon"],
            "block_auto_adjust_ff_dim": False,  # the converter has done that
        }

    def adapt_gguf(self, stored: Stored) -> Stored:
        return {
            name: as_depthwise(tensor) if name.endswith(".conv.conv.weight") else tensor
            for name, tensor in renamed(stored, _FROM_GGUF).items()
        }

    @property
    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if not self.block_ffn_dim_multiplier:
            return size
        size = int(self.block_ffn_dim_multiplier * size)
        return size + -size % self.block_multiple_of


@family(Lfm2Config, "lfm2", gguf="lfm2")
def lfm2(config: Lfm2Config, build: Builder) -> Decoder:
    rotary, heads = build.rotary(), gcd(config.num_attention_heads, config.hidden_size)

    def mixer(layer: Parameters, i: int) -> Mixer:
        if config.layer_types[i] == "full_attention":
            return build.attention(layer.under("self_attn"), rotary, qk_norm=build.norm)
        tp, channels = build.shard("tp", heads, "heads"), (heads, config.hidden_size // heads)
        how = (channels, config.conv_L_cache, build.infer.rewind)
        return ShortConv(build.ops, layer.under("conv"), tp, *how, bias=config.conv_bias)

    def block(layer: Parameters, i: int) -> Block:
        mlp = build.mlp(layer.under("feed_forward"), config.mlp_size)
        return build.pre_norm_block(layer, mixer(layer, i), mlp)

    return build.decoder(block, snapshots="conv" in config.layer_types)
