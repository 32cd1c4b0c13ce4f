"""Qwen2, with biases on q, k and v; and Qwen3, dense or MoE, which norms each head of q and k."""

from typing import Any, ClassVar

from chitu.models.architecture import Architecture, Count, parse
from chitu.models.base import Decoder, FeedForward, Mixer
from chitu.models.builder import Builder, Target
from chitu.ops.interface import Routing
from chitu.weights.parameters import Parameters


class Qwen2(Architecture, frozen=True, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: int | None = 4096  # published configs set it, and leave it unused
    max_window_layers: int = 28  # despite the name, the number of leading layers without one

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class Qwen3(Qwen2, frozen=True, kw_only=True):
    head_dim: Count | None = 128
    attention_bias: bool = False


class Qwen3Moe(Qwen3, frozen=True, kw_only=True):
    has_experts: ClassVar[bool] = True
    head_dim: Count | None = None
    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


def qwen2(raw: dict[str, Any], target: Target) -> Decoder:
    config = parse(raw, Qwen2)
    build = Builder(config, target)
    windows = config.windows(config.window, config.max_window_layers)
    return build.decoder(
        lambda layer, i: (
            build.attention(layer, window=windows[i], qkv_bias=True),
            build.mlp(layer.under("mlp")),
        )
    )


def qwen3(raw: dict[str, Any], target: Target) -> Decoder:
    config = parse(raw, Qwen3)
    build, bias = Builder(config, target), config.attention_bias
    windows = config.windows(config.window, config.max_window_layers)
    return build.decoder(
        lambda layer, i: (
            build.attention(layer, window=windows[i], qkv_bias=bias, out_bias=bias, head_norm=True),
            build.mlp(layer.under("mlp")),
        )
    )


def qwen3_moe(raw: dict[str, Any], target: Target) -> Decoder:
    # transformers saves the count under another name than Qwen's.
    config = parse({"num_experts": raw.get("num_local_experts")} | raw, Qwen3Moe)
    build, bias, count = Builder(config, target), config.attention_bias, config.num_experts
    routing = Routing(chosen=config.num_experts_per_tok, normalize=config.norm_topk_prob)

    def blocks(layer: Parameters, i: int) -> tuple[Mixer, FeedForward]:
        mlp, window = layer.under("mlp"), config.window
        mixer = build.attention(layer, window=window, qkv_bias=bias, out_bias=bias, head_norm=True)
        if i in (config.mlp_only_layers or ()) or (i + 1) % config.decoder_sparse_step:
            return mixer, build.mlp(mlp)
        router = mlp.matrix("gate", count, config.hidden_size, role="router")
        width = config.moe_intermediate_size
        return mixer, build.mixture(
            mlp, router, routing, lambda e: build.expert(mlp.under(f"experts.{e}"), width)
        )

    return build.decoder(blocks)
