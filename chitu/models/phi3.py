"""Phi-3 and Phi-4: Llama with fused projections, and LongRoPE on part of each head."""

from typing import ClassVar, Self

from msgspec.structs import replace

from chitu.layers.attention import AttentionNames
from chitu.layers.blocks import Block
from chitu.layers.mlp import MLPNames
from chitu.models.architecture import Architecture, Count, Json, ModuleNames, section
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import partial_rotary_factor, pick
from chitu.models.registry import family
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored


class Phi3Config(Architecture, frozen=True, kw_only=True):
    names = ModuleNames(
        attention=AttentionNames(qkv="qkv_proj"), mlp=MLPNames("gate_up_proj", "gate_up_proj")
    )
    defaults: ClassVar[Json] = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    miniature_limits: ClassVar[Json] = {"sliding_window": 64}
    unsupported = ("attention_bias", "mlp_bias", "lm_head_bias")
    partial_rotary = True

    sliding_window: Count | None = None

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
        if "long_factor" in (rope := section(raw, key)):  # the first releases say su or yarn
            original = {"original_max_position_embeddings": raw["original_max_position_embeddings"]}
            raw = raw | {key: rope | original | {"rope_type": "longrope"}}
        window, context = raw.get("sliding_window"), raw.get("max_position_embeddings")
        if isinstance(window, int) and isinstance(context, int) and window >= context:
            return raw | {"sliding_window": None}
        return raw

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        """Older files lack the window of the models with a context of 4,096."""
        window = keys.get("attention.sliding_window", 2047 if keys["context_length"] == 4096 else 0)
        own = pick(keys, original_max_position_embeddings="rope.scaling.original_context_length")
        return own | partial_rotary_factor(keys) | {"sliding_window": window or None}

    def adapt_gguf(self, stored: Stored) -> Stored:
        return renamed(stored, {"attn_qkv": "self_attn.qkv_proj", "up_proj": "gate_up_proj"})

    def miniature(self) -> Self:
        """Its heads stay as wide, since LongRoPE has a factor for each pair of their channels."""
        return replace(super().miniature(), head_dim=self.head_size)


@family(Phi3Config, "phi3", gguf="phi3")
def phi3(config: Phi3Config, build: Builder) -> Decoder:
    rotary = build.rotary()

    def block(layer: Parameters, _: int) -> Block:
        attention = build.attention(layer.under("self_attn"), rotary, window=config.sliding_window)
        return build.pre_norm_block(layer, attention, build.mlp(layer.under("mlp")))

    return build.decoder(block)
