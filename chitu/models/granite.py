"""GraniteMoE: experts stacked in two tensors, and a multiplier at four places."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from chitu.layers.linear import GatedMLP, gated_mlp
from chitu.layers.rotary import Positive
from chitu.models.architecture import Architecture, Count, parse
from chitu.models.base import Decoder, FeedForward, Mixer
from chitu.models.builder import Builder, Target
from chitu.ops.interface import Routing
from chitu.weights.files import Stored
from chitu.weights.parameters import Parameters
from chitu.weights.published import renamed, unstacked

STACKS = {
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
}
EXPERT = ("gate", "up", "down")  # preprocessed checkpoints hold its matrices under these names


class GraniteMoe(Architecture, frozen=True, kw_only=True):
    has_experts: ClassVar[bool] = True
    num_local_experts: Count
    num_experts_per_tok: Count
    attention_bias: bool = False
    attention_multiplier: Positive = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0


def granitemoe(raw: dict[str, Any], target: Target) -> Decoder:
    config = parse(raw, GraniteMoe)
    build, bias = Builder(config, target), config.attention_bias
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
    routing = Routing(chosen=config.num_experts_per_tok)

    def expert(moe: Parameters, e: int) -> GatedMLP:
        return gated_mlp(build.ops, moe.under(f"experts.{e}"), hidden, width, names=EXPERT)

    def blocks(layer: Parameters, _: int) -> tuple[Mixer, FeedForward]:
        moe, scale = layer.under("block_sparse_moe"), config.attention_multiplier
        attention = build.attention(layer, scale=scale, qkv_bias=bias, out_bias=bias)
        router = moe.matrix("router.layer", count, hidden, role="router")
        return attention, build.mixture(moe, router, routing, partial(expert, moe))

    return replace(
        build.decoder(blocks, residual_scale=config.residual_multiplier),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
        adapt=_by_expert,
    )


def _by_expert(stored: Stored) -> Stored:
    return renamed(unstacked(renamed(stored, STACKS)), {r"(\.experts\.\d+\.[a-z]+)_proj": r"\1"})
