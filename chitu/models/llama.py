"""Llama; Mistral, which adds a sliding window; and Mixtral, which adds experts to that."""

from typing import Any, ClassVar

from chitu.layers.linear import GatedMLP, gated_mlp
from chitu.models.architecture import Architecture, Count, Eps, parse
from chitu.models.base import Decoder, FeedForward, Mixer
from chitu.models.builder import Builder, Target
from chitu.ops.interface import Routing
from chitu.weights.parameters import Parameters


class Llama(Architecture, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class Mistral(Architecture, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096


class Mixtral(Mistral, frozen=True, kw_only=True):
    default_theta: ClassVar[float] = 1e6
    has_experts: ClassVar[bool] = True
    sliding_window: Count | None = None
    rms_norm_eps: Eps = 1e-5
    num_local_experts: Count
    num_experts_per_tok: Count


def llama(raw: dict[str, Any], target: Target) -> Decoder:
    config = parse(raw, Llama)
    build, bias = Builder(config, target), config.attention_bias
    return build.decoder(
        lambda layer, _: (
            build.attention(layer, qkv_bias=bias, out_bias=bias),
            build.mlp(layer.under("mlp"), bias=config.mlp_bias),
        )
    )


def mistral(raw: dict[str, Any], target: Target) -> Decoder:
    config = parse(raw, Mistral)
    build, windows = Builder(config, target), config.windows(config.sliding_window)
    return build.decoder(
        lambda layer, i: (build.attention(layer, window=windows[i]), build.mlp(layer.under("mlp")))
    )


def mixtral(raw: dict[str, Any], target: Target) -> Decoder:
    config = parse(raw, Mixtral)
    build, hidden, count = Builder(config, target), config.hidden_size, config.num_local_experts
    routing = Routing(chosen=config.num_experts_per_tok)

    def blocks(layer: Parameters, _: int) -> tuple[Mixer, FeedForward]:
        moe, width = layer.under("block_sparse_moe"), config.intermediate_size
        router = moe.matrix("gate", count, hidden, role="router")

        def expert(e: int) -> GatedMLP:
            names = ("w1", "w3", "w2")
            return gated_mlp(build.ops, moe.under(f"experts.{e}"), hidden, width, names=names)

        attention = build.attention(layer, window=config.sliding_window)
        return attention, build.mixture(moe, router, routing, expert)

    return build.decoder(blocks)
