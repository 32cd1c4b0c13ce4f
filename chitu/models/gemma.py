"""Gemma 2, and Gemma 3's language model: sandwich norms, and local layers between global ones."""

from typing import ClassVar, Literal

from msgspec import field

from chitu.layers.blocks import Block, FeedForward, Mixer, SandwichBlock
from chitu.layers.rotary import AnyRope, Positive
from chitu.models.architecture import (
    Architecture,
    Count,
    HiddenAct,
    Json,
    split_ropes,
)
from chitu.models.base import Decoder, language_model_only
from chitu.models.builder import Builder
from chitu.models.gguf import POST_NORMS, centre_norms, pick, windowed_layers
from chitu.models.registry import family
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

GGUF_NORMS = {"post_attention_layernorm": "pre_feedforward_layernorm"} | POST_NORMS


class GemmaConfig(Architecture, frozen=True, kw_only=True):
    """What all generations share."""

    defaults: ClassVar[Json] = {"tie_word_embeddings": True}
    miniature_limits: ClassVar[Json] = {"sliding_window": 64}
    norm_type: ClassVar[Literal["rms", "zero_centered_rms"]] = "zero_centered_rms"

    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    hidden_act: HiddenAct = field(default="gelu_pytorch_tanh", name="hidden_activation")
    sliding_window: Count = 4096
    final_logit_softcapping: Positive | None = None

    def adapt_gguf(self, stored: Stored) -> Stored:
        return centre_norms(renamed(stored, GGUF_NORMS), r"norm\.weight$")


class Gemma2Config(GemmaConfig, frozen=True, kw_only=True):
    unsupported = ("attention_bias", "use_bidirectional_attention")

    vocab_size: Count = 256000
    max_position_embeddings: Count = 8192
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        caps = {key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")}
        return pick(keys, **caps) | _heads_in_gguf(keys, layers_of_27b=46) | windowed_layers(keys)


class Gemma3Config(GemmaConfig, frozen=True, kw_only=True):
    defaults = GemmaConfig.defaults | {"rope_theta": 1e6}
    unsupported = ("attention_bias", "attn_logit_softcapping")

    vocab_size: Count = 262208
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    sliding_rope: AnyRope
    use_bidirectional_attention: bool | None = False  # as EmbeddingGemma does

    @property
    def is_encoder(self) -> bool:
        return bool(self.use_bidirectional_attention)

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        return split_ropes(raw, sliding_theta=raw.get("rope_local_base_freq", 1e4))

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = pick(
            keys,
            rope_local_base_freq="rope.freq_base_swa",
            final_logit_softcapping="final_logit_softcapping",
        )
        own |= _heads_in_gguf(keys, layers_of_27b=62)
        # Ollama's own files leave out the scaling that the 4B, 12B and 27B models have.
        if keys["block_count"] in (34, 48, 62) and "rope.scaling.factor" not in keys:
            own["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
        every = 6 if keys.get("attention.sliding_window") else 1
        return own | {"sliding_window_pattern": every} | windowed_layers(keys)


@family(Gemma2Config, "gemma2", gguf="gemma2")
def gemma2(config: Gemma2Config, build: Builder) -> Decoder:
    rotary = build.rotary()

    def block(layer: Parameters, i: int) -> Block:
        attention = build.attention(
            layer.under("self_attn"),
            rotary,
            window=config.sliding_window if config.is_sliding(i, default=i % 2 == 0) else None,
            scale=config.query_pre_attn_scalar**-0.5,
            soft_cap=config.attn_logit_softcapping,
        )
        return sandwich(build, layer, attention, build.mlp(layer.under("mlp")))

    cap = config.final_logit_softcapping
    return build.decoder(block, embedding_scale=config.hidden_size**0.5, logit_soft_cap=cap)


@family(Gemma3Config, "gemma3_text", "gemma3", gguf="gemma3")
def gemma3(config: Gemma3Config, build: Builder) -> Decoder:
    global_rotary, local_rotary = build.rotary(), build.rotary(config.sliding_rope)
    scale = config.query_pre_attn_scalar**-0.5
    reach = config.sliding_window // 2 + 1 if config.is_encoder else config.sliding_window

    def block(layer: Parameters, i: int) -> Block:
        local = config.is_sliding(i, default=(i + 1) % config.sliding_window_pattern != 0)
        rotary, window = (local_rotary, reach) if local else (global_rotary, None)
        attention = build.attention(
            layer.under("self_attn"), rotary, window=window, scale=scale, qk_norm=build.norm
        )
        return sandwich(build, layer, attention, build.mlp(layer.under("mlp")))

    return build.decoder(
        block,
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.final_logit_softcapping,
        adapt=language_model_only,
    )


def sandwich(build: Builder, layer: Parameters, mixer: Mixer, mlp: FeedForward) -> SandwichBlock:
    return SandwichBlock(
        pre_mixer_norm=build.norm(layer.under("input_layernorm")),
        mixer=mixer,
        post_mixer_norm=build.norm(layer.under("post_attention_layernorm")),
        pre_mlp_norm=build.norm(layer.under("pre_feedforward_layernorm")),
        mlp=mlp,
        post_mlp_norm=build.norm(layer.under("post_feedforward_layernorm")),
    )


def _heads_in_gguf(keys: Json, layers_of_27b: int) -> Json:
    """The file lacks the scale of attention, which only the 27B model has its own rule for."""
    scalar = head_dim = keys.get("attention.key_length", 256)
    if keys["block_count"] == layers_of_27b:
        scalar = keys["embedding_length"] / keys["attention.head_count"]
    return {"query_pre_attn_scalar": scalar, "head_dim": head_dim}
