"""SmolLM3: Llama, with no position embedding (NoPE) in every fourth layer."""

from typing import ClassVar

from chitu.layers.blocks import Block
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
)
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import unpair_rotary
from chitu.models.registry import family
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored


class SmolLM3Config(Architecture, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = {
        "rope_theta": 2e6,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    }
    miniature_limits: ClassVar[Json] = {"sliding_window": 64}

    no_rope_layers: list[int] | None = None  # despite the name, 1 for a layer that has RoPE
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    attention_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each layer")

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        return {"no_rope_layers": list(map(int, keys.get("attention.rope_pattern", [])))}

    def adapt_gguf(self, stored: Stored) -> Stored:
        return unpair_rotary(stored, self.head_size)

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return (layer + 1) % self.no_rope_layer_interval != 0


@family(SmolLM3Config, "smollm3", gguf="smollm3")
def smollm3(config: SmolLM3Config, build: Builder) -> Decoder:
    rotary = build.rotary()

    def block(layer: Parameters, i: int) -> Block:
        sliding = config.is_sliding(i, default=config.use_sliding_window and not config.has_rope(i))
        attention = build.attention(
            layer.under("self_attn"),
            rotary if config.has_rope(i) else None,
            window=config.sliding_window if sliding else None,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
        )
        mlp = build.mlp(layer.under("mlp"), bias=config.mlp_bias)
        return build.pre_norm_block(layer, attention, mlp)

    return build.decoder(block)
