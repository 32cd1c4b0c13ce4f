"""Gemma 3's language model: sandwich norms, and five local layers to each global one."""

from functools import partial
from itertools import product
from typing import ClassVar

from msgspec import field

from chitu.layers.blocks import Block, SandwichBlock
from chitu.layers.rotary import AnyRope, Positive
from chitu.models.architecture import (
    Architecture,
    Count,
    HiddenAct,
    Json,
    section,
)
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.registry import family
from chitu.weights.parameters import Parameters
from chitu.weights.published import renamed

# A vision-language checkpoint nests the language model, under either of two prefixes.
_UNNESTED = {r"^language_model\.": "", r"^model\.language_model\.": "model."}


class Gemma3Config(Architecture, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
    }
    miniature_limits: ClassVar[Json] = {"sliding_window": 64, "query_pre_attn_scalar": 32}
    norm_type = "zero_centered_rms"

    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_act: HiddenAct = field(default="gelu_pytorch_tanh", name="hidden_activation")
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    local_rope: AnyRope  # rope_parameters is that of the global layers
    attn_logit_softcapping: None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention must be false")

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        ropes = section(raw, "rope_parameters")
        local = {"rope_type": "default", "rope_theta": raw.get("rope_local_base_freq", 1e4)}
        local |= section(ropes, "sliding_attention")
        return raw | {"rope_parameters": ropes.get("full_attention"), "local_rope": local}


@family(Gemma3Config, "gemma3_text", "gemma3")
def gemma3(config: Gemma3Config, build: Builder) -> Decoder:
    global_rotary, local_rotary = build.rotary(), build.rotary(config.local_rope)

    def block(layer: Parameters, i: int) -> Block:
        local = config.is_sliding(i, default=(i + 1) % config.sliding_window_pattern != 0)
        return SandwichBlock(
            pre_mixer_norm=build.norm(layer.under("input_layernorm")),
            mixer=build.attention(
                layer.under("self_attn"),
                local_rotary if local else global_rotary,
                scale=config.query_pre_attn_scalar**-0.5,
                qk_norm=build.norm,
                window=config.sliding_window if local else None,
                qkv_bias=config.attention_bias,
                out_bias=config.attention_bias,
            ),
            post_mixer_norm=build.norm(layer.under("post_attention_layernorm")),
            pre_mlp_norm=build.norm(layer.under("pre_feedforward_layernorm")),
            mlp=build.mlp(layer.under("mlp")),
            post_mlp_norm=build.norm(layer.under("post_feedforward_layernorm")),
        )

    for prefix, module in product(("", "model."), ("vision_tower", "multi_modal_projector")):
        build.root.leave(prefix + module)
    return build.decoder(
        block,
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.final_logit_softcapping,
        adapt=partial(renamed, names=_UNNESTED),
    )
