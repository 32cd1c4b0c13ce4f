"""Llama; Mistral, which adds a sliding window; and Mixtral, which adds experts to that."""

from typing import ClassVar

from chitu.layers.blocks import Block
from chitu.layers.mlp import MLPNames
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
    ModuleNames,
)
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import unpair_rotary
from chitu.models.registry import family
from chitu.ops.types import Routing
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

# GGUF files call Mistral 7B v0.1 a Llama, and drop its window. Later versions have another base.
_FIRST_MISTRAL: Json = {
    "block_count": 32,
    "feed_forward_length": 14336,
    "context_length": 32768,
    "rope.freq_base": 1e4,
}
_FIRST_MISTRAL_WINDOW = 4096


class LlamaConfig(Architecture, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False
    gguf_window: Count | None = None

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        is_mistral = _FIRST_MISTRAL.items() <= ({"rope.freq_base": 1e4} | keys).items()
        return {"gguf_window": _FIRST_MISTRAL_WINDOW if is_mistral else None}

    def adapt_gguf(self, stored: Stored) -> Stored:
        return unpair_rotary(stored, self.head_size)


class MistralConfig(Architecture, frozen=True, kw_only=True):
    miniature_limits: ClassVar[Json] = {"sliding_window": 64}

    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096


class MixtralConfig(MistralConfig, frozen=True, kw_only=True):
    names = ModuleNames(mlp=MLPNames("w1", "w3", "w2"))
    defaults: ClassVar[Json] = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None}
    miniature_limits: ClassVar[Json] = {
        "sliding_window": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
    }
    has_experts = True

    num_local_experts: Count
    num_experts_per_tok: Count

    def adapt_gguf(self, stored: Stored) -> Stored:
        names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
        return renamed(unpair_rotary(stored, self.head_size), names)


@family(LlamaConfig, "llama", gguf="llama")
def llama(config: LlamaConfig, build: Builder) -> Decoder:
    rotary, bias = build.rotary(), config.attention_bias

    def block(layer: Parameters, _: int) -> Block:
        attention = build.attention(
            layer.under("self_attn"),
            rotary,
            window=config.gguf_window,
            qkv_bias=bias,
            out_bias=bias,
        )
        mlp = build.mlp(layer.under("mlp"), bias=config.mlp_bias)
        return build.pre_norm_block(layer, attention, mlp)

    return build.decoder(block)


@family(MistralConfig, "mistral")
def mistral(config: MistralConfig, build: Builder) -> Decoder:
    rotary = build.rotary()

    def block(layer: Parameters, i: int) -> Block:
        window = config.sliding_window if config.is_sliding(i, default=True) else None
        attention = build.attention(layer.under("self_attn"), rotary, window=window)
        return build.pre_norm_block(layer, attention, build.mlp(layer.under("mlp")))

    return build.decoder(block)


@family(MixtralConfig, "mixtral", gguf="llama")
def mixtral(config: MixtralConfig, build: Builder) -> Decoder:
    rotary, routing = build.rotary(), Routing(chosen=config.num_experts_per_tok)
    count, size = config.num_local_experts, config.intermediate_size

    def block(layer: Parameters, _: int) -> Block:
        attention = build.attention(layer.under("self_attn"), rotary, window=config.sliding_window)
        moe = build.moe(layer.under("block_sparse_moe"), count, size, routing)
        return build.pre_norm_block(layer, attention, moe)

    return build.decoder(block)
