"""Qwen2, with biases on q, k and v; and Qwen3, dense or MoE, with QK norm."""

from collections.abc import Callable
from typing import ClassVar

from chitu.layers.blocks import Block, FeedForward
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
)
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.registry import family
from chitu.ops.types import Routing
from chitu.weights.parameters import Parameters


class Qwen2Config(Architecture, frozen=True, kw_only=True):
    miniature_limits: ClassVar[Json] = {"sliding_window": 64, "max_window_layers": 4}

    use_sliding_window: bool = False
    sliding_window: int | None = 4096  # published configs set it, and leave it unused
    max_window_layers: int = 28  # despite the name, the number of leading layers without one

    def window(self, layer: int) -> int | None:
        sliding = self.is_sliding(layer, default=layer >= self.max_window_layers)
        return self.sliding_window if self.use_sliding_window and sliding else None


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False


class Qwen3MoeConfig(Qwen3Config, frozen=True, kw_only=True):
    miniature_limits: ClassVar[Json] = {
        "sliding_window": 64,
        "num_experts": 16,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 256,
    }
    has_experts = True

    head_dim: Count | None = None
    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] | None = None

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        return {"num_experts": raw.get("num_local_experts")} | raw  # as transformers saves it

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        return {"norm_topk_prob": True}

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


@family(Qwen2Config, "qwen2", gguf="qwen2")
def qwen2(config: Qwen2Config, build: Builder) -> Decoder:
    rotary = build.rotary()

    def block(layer: Parameters, i: int) -> Block:
        window = config.window(i)
        attention = build.attention(layer.under("self_attn"), rotary, window=window, qkv_bias=True)
        return build.pre_norm_block(layer, attention, build.mlp(layer.under("mlp")))

    return build.decoder(block)


@family(Qwen3Config, "qwen3", gguf="qwen3")
def qwen3(config: Qwen3Config, build: Builder) -> Decoder:
    return _qwen3(config, build, lambda mlp, _: build.mlp(mlp))


@family(Qwen3MoeConfig, "qwen3_moe", gguf="qwen3moe")
def qwen3_moe(config: Qwen3MoeConfig, build: Builder) -> Decoder:
    routing = Routing(chosen=config.num_experts_per_tok, normalize=config.norm_topk_prob)

    def feed_forward(mlp: Parameters, i: int) -> FeedForward:
        if i in (config.mlp_only_layers or ()) or (i + 1) % config.decoder_sparse_step:
            return build.mlp(mlp)
        return build.moe(mlp, config.num_experts, config.moe_intermediate_size, routing)

    return _qwen3(config, build, feed_forward)


def _qwen3(
    config: Qwen3Config, build: Builder, feed_forward: Callable[[Parameters, int], FeedForward]
) -> Decoder:
    rotary = build.rotary()

    def block(layer: Parameters, i: int) -> Block:
        attention = build.attention(
            layer.under("self_attn"),
            rotary,
            qk_norm=build.norm,
            window=config.window(i),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
        )
        return build.pre_norm_block(layer, attention, feed_forward(layer.under("mlp"), i))

    return build.decoder(block)
