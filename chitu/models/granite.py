"""GraniteMoE: experts stacked in two tensors, and a multiplier at four places."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from chitu.layers.linear import GatedMLP
from chitu.layers.rotary import Positive
from chitu.models.architecture import Architecture, Count, parse
from chitu.models.builder import Builder, Target
from chitu.models.decoder import Decoder, FeedForward, Mixer
from chitu.ops.interface import Routing
from chitu.weights.parameters import MatrixParameter, Parameters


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
        def part(
            name: str, stack: str, parts: int, index: int, shape: tuple[int, int]
        ) -> MatrixParameter:
            first = (e * parts + index) * shape[0]
            cut = moe.cut(
                stack, (count, parts * shape[0], shape[1]), range(first, first + shape[0])
            )
            return moe.made_from(f"experts.{e}.{name}", shape, [cut])

        return GatedMLP(
            build.ops,
            part("gate", "input_linear", 2, 0, (width, hidden)),
            part("up", "input_linear", 2, 1, (width, hidden)),
            part("down", "output_linear", 1, 0, (hidden, width)),
        )

    def blocks(layer: Parameters, _: int) -> tuple[Mixer, FeedForward]:
        moe, scale = layer.under("block_sparse_moe"), config.attention_multiplier
        attention = build.attention(layer, scale=scale, qkv_bias=bias, out_bias=bias)
        router = moe.matrix("router.layer", count, hidden, role="router")
        return attention, build.mixture(moe, router, routing, partial(expert, moe))

    return replace(
        build.decoder(blocks, residual_scale=config.residual_multiplier),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
