"""Gemma 3's language model: sandwich norms, and five local layers to each global one."""

from typing import ClassVar

from msgspec import field

from chitu.layers.blocks import Block, SandwichBlock
from chitu.layers.rotary import AnyRope, Positive
from chitu.models.architecture import (
    Architecture,
    Count,
    HiddenAct,
    Json,
    centre_norms,
    pick,
    split_ropes,
)
from chitu.models.base import Decoder, language_model_only
from chitu.models.builder import Builder
from chitu.models.registry import family
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_FROM_GGUF = {
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class Gemma3Config(Architecture, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = {"rope_theta": 1e6, "tie_word_embeddings": True}
    miniature_limits: ClassVar[Json] = {"sliding_window": 64}
    unsupported = ("attention_bias", "attn_logit_softcapping", "use_bidirectional_attention")
    norm_type = "zero_centered_rms"

    vocab_size: Count = 262208
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    hidden_act: HiddenAct = field(default="gelu_pytorch_tanh", name="hidden_activation")
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    sliding_rope: AnyRope
    final_logit_softcapping: Positive | None = None

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        return split_ropes(raw, sliding_theta=raw.get("rope_local_base_freq", 1e4))

    @classmethod
    def from_gguf(cls, keys: Json) -> Json:
        """The file lacks the scale of attention, which only the 27B model has its own rule for."""
        scalar = keys.get("attention.key_length", 256)
        if keys["block_count"] == 62:
            scalar = keys["embedding_length"] / keys["attention.head_count"]
        own = pick(
            keys,
            rope_local_base_freq="rope.freq_base_swa",
            final_logit_softcapping="final_logit_softcapping",
        )
        own |= {"query_pre_attn_scalar": scalar, "head_dim": keys.get("attention.key_length", 256)}
        # Ollama's own files leave out the scaling that the 4B, 12B and 27B models have.
        if keys["block_count"] in (34, 48, 62) and "rope.scaling.factor" not in keys:
            own["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
        pattern = keys.get("attention.sliding_window_pattern", 6)
        if isinstance(pattern, list):
            kinds = ["sliding_attention" if local else "full_attention" for local in pattern]
            return own | {"layer_types": kinds}
        return own | {
            "sliding_window_pattern": pattern if keys.get("attention.sliding_window") else 1
        }

    def adapt_gguf(self, stored: Stored) -> Stored:
        return centre_norms(renamed(stored, _FROM_GGUF), r"norm\.weight$")


@family(Gemma3Config, "gemma3_text", "gemma3", gguf="gemma3")
def gemma3(config: Gemma3Config, build: Builder) -> Decoder:
    global_rotary, local_rotary = build.rotary(), build.rotary(config.sliding_rope)
    scale = config.query_pre_attn_scalar**-0.5

    def block(layer: Parameters, i: int) -> Block:
        local = config.is_sliding(i, default=(i + 1) % config.sliding_window_pattern != 0)
        rotary, window = (local_rotary, config.sliding_window) if local else (global_rotary, None)
        return SandwichBlock(
            pre_mixer_norm=build.norm(layer.under("input_layernorm")),
            mixer=build.attention(
                layer.under("self_attn"), rotary, window=window, scale=scale, qk_norm=build.norm
            ),
            post_mixer_norm=build.norm(layer.under("post_attention_layernorm")),
            pre_mlp_norm=build.norm(layer.under("pre_feedforward_layernorm")),
            mlp=build.mlp(layer.under("mlp")),
            post_mlp_norm=build.norm(layer.under("post_feedforward_layernorm")),
        )

    return build.decoder(
        block,
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.final_logit_softcapping,
        adapt=language_model_only,
    )
