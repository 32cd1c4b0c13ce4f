"""GraniteMoE: experts stacked in two tensors, and a multiplier at four places."""

from typing import ClassVar

from chitu.layers.blocks import Block
from chitu.layers.mlp import MLPNames
from chitu.layers.rotary import Positive
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
    ModuleNames,
    pick,
)
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.registry import family
from chitu.ops.types import Routing
from chitu.weights.loader import renamed, unstacked
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_STACKS = {
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
}


class GraniteMoeConfig(Architecture, frozen=True, kw_only=True):
    names = ModuleNames(mlp=MLPNames("gate", "up", "down"))  # as preprocessed checkpoints have them
    miniature_limits: ClassVar[Json] = {"num_local_experts": 8, "num_experts_per_tok": 3}
    has_experts = True

    num_local_experts: Count
    num_experts_per_tok: Count
    attention_bias: bool = False
    attention_multiplier: Positive = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    @classmethod
    def from_gguf(cls, keys: Json) -> Json:
        return pick(
            keys,
            attention_multiplier="attention.scale",
            embedding_multiplier="embedding_scale",
            residual_multiplier="residual_scale",
            logits_scaling="logit_scale",
        )

    def adapt_gguf(self, stored: Stored) -> Stored:
        names = {r"mlp\.gate\.": "mlp.router.layer.", "mlp": "block_sparse_moe"}
        return _by_expert(renamed(self.unpair_rotary(stored), names))


@family(GraniteMoeConfig, "granitemoe", gguf="granitemoe")
def granitemoe(config: GraniteMoeConfig, build: Builder) -> Decoder:
    rotary, bias, scale = build.rotary(), config.attention_bias, config.attention_multiplier
    count, size = config.num_local_experts, config.intermediate_size
    routing = Routing(chosen=config.num_experts_per_tok)

    def block(layer: Parameters, _: int) -> Block:
        attention = build.attention(
            layer.under("self_attn"), rotary, scale=scale, qkv_bias=bias, out_bias=bias
        )
        moe = build.moe(
            layer.under("block_sparse_moe"), count, size, routing, router="router.layer"
        )
        return build.pre_norm_block(layer, attention, moe, scale=config.residual_multiplier)

    return build.decoder(
        block,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
        adapt=_by_expert,
    )


def _by_expert(stored: Stored) -> Stored:
    return renamed(unstacked(renamed(stored, _STACKS)), {r"(\.experts\.\d+\.[a-z]+)_proj": r"\1"})
