"""Ministral 3, and the language model of Mistral 3: queries grow past the original context."""

from typing import ClassVar

from chitu.layers.attention import QKV
from chitu.layers.blocks import Block
from chitu.models.architecture import Architecture, Count, Json, section
from chitu.models.base import Decoder, language_model_only
from chitu.models.builder import Builder
from chitu.models.gguf import unpair_rotary
from chitu.models.registry import family
from chitu.ops.types import Batch
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored


class Ministral3Config(Architecture, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = {"rms_norm_eps": 1e-5}
    miniature_limits: ClassVar[Json] = {"sliding_window": 64, "query_period": 32}

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    sliding_window: Count | None = None
    query_beta: float = 0.0
    query_period: Count = 16384

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        rope = section(raw, "rope_scaling") | section(raw, "rope_parameters")
        if not (beta := rope.get("llama_4_scaling_beta")):
            return raw
        return raw | {
            "query_beta": beta,
            "query_period": rope.get("original_max_position_embeddings"),
        }

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        if not (beta := keys.get("attention.temperature_scale")):
            return {}
        return {"query_beta": beta, "query_period": keys["rope.scaling.original_context_length"]}

    def adapt_gguf(self, stored: Stored) -> Stored:
        return unpair_rotary(stored, self.head_size)


@family(Ministral3Config, "ministral3", "mistral3", gguf="mistral3")
def ministral3(config: Ministral3Config, build: Builder) -> Decoder:
    rotary = build.rotary()

    def scaled(qkv: QKV, batch: Batch) -> QKV:
        build.ops.scale_by_position(qkv[0], batch.positions, config.query_beta, config.query_period)
        return qkv

    def block(layer: Parameters, _: int) -> Block:
        attention = build.attention(
            layer.under("self_attn"),
            rotary,
            window=config.sliding_window,
            edit_qkv=scaled if config.query_beta else None,
        )
        return build.pre_norm_block(layer, attention, build.mlp(layer.under("mlp")))

    return build.decoder(block, adapt=language_model_only)
