"""DeepSeek-V3 and R1: latent attention, grouped routing with a shared expert, and an MTP layer.

DeepSeek-V3.2 and GLM-5 add an indexer to the attention.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from chitu.layers.indexer import IndexSizes, TokenIndexer
from chitu.layers.mla import MLAConfig
from chitu.models.architecture import Architecture, Count, parse
from chitu.models.base import MTP, Decoder, FeedForward, Mixer, Stack
from chitu.models.builder import Blocks, Builder, Target
from chitu.ops.interface import Routing
from chitu.weights.parameters import Parameters

if TYPE_CHECKING:
    from chitu.models.deepseek_v4 import DeepSeekV4


class DeepSeekV3(Architecture, frozen=True, kw_only=True):
    has_experts: ClassVar[bool] = True

    q_lora_rank: Count | None
    kv_lora_rank: Count
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    rope_interleave: bool = True
    attention_bias: bool = False

    first_k_dense_replace: int
    moe_intermediate_size: Count
    n_routed_experts: Count
    n_shared_experts: int
    num_experts_per_tok: Count
    n_group: Count
    topk_group: Count
    routed_scaling_factor: float
    norm_topk_prob: bool = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    num_nextn_predict_layers: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention_bias:
            raise ValueError("attention_bias must be false")

    @property
    def rotary_width(self) -> int:
        return self.qk_rope_head_dim

    @property
    def rotary_interleaved(self) -> bool:
        return self.rope_interleave

    def indexer(self, build: Builder, layer: Parameters) -> TokenIndexer | None:
        return None


class Sparse(DeepSeekV3, frozen=True, kw_only=True):
    q_lora_rank: Count
    index_n_heads: Count
    index_head_dim: Count
    index_topk: Count
    indexer_rope_interleave: bool
    indexer_types: list[Literal["full"]] | None = None  # no layer takes another's choice

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_head_dim < self.rotary_width:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")

    def indexer(self, build: Builder, layer: Parameters) -> TokenIndexer:
        own, sizes = layer.under("self_attn.indexer"), index_sizes(self)
        return TokenIndexer(build.ops, own, sizes, build.rotary, self.indexer_rope_interleave)


def index_sizes(config: "Sparse | DeepSeekV4") -> IndexSizes:
    return IndexSizes(
        hidden=config.hidden_size,
        query_rank=config.q_lora_rank,
        heads=config.index_n_heads,
        width=config.index_head_dim,
        most=config.index_topk,
    )


def deepseek_v3(raw: dict[str, Any], target: Target) -> Decoder:
    return _decoder(parse(raw, DeepSeekV3), target)


def deepseek_v32(raw: dict[str, Any], target: Target) -> Decoder:
    raw = {"indexer_rope_interleave": False} | raw | {"layer_types": None}  # all are sparse
    return _decoder(parse(raw, Sparse), target)


def glm_moe_dsa(raw: dict[str, Any], target: Target) -> Decoder:
    return deepseek_v32({"indexer_rope_interleave": True, "rms_norm_eps": 1e-5} | raw, target)


def _decoder(config: DeepSeekV3, target: Target) -> Decoder:
    build, count = Builder(config, target), config.n_routed_experts
    widths = MLAConfig(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        rank=config.kv_lora_rank,
        plain=config.qk_nope_head_dim,
        rotary=config.qk_rope_head_dim,
        value=config.v_head_dim,
    )
    scale = (widths.plain + widths.rotary) ** -0.5 * config.rope_parameters.sharpening()
    routing = Routing(
        chosen=config.num_experts_per_tok,
        scoring="sigmoid",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        kept_groups=config.topk_group,
    )

    def blocks(layer: Parameters, i: int) -> tuple[Mixer, FeedForward]:
        attention = build.latent_attention(layer, widths, scale, config.indexer(build, layer))
        mlp, width = layer.under("mlp"), config.moe_intermediate_size
        if i < config.first_k_dense_replace:
            return attention, build.mlp(mlp)
        shared = config.n_shared_experts * width
        return attention, build.mixture(
            mlp,
            mlp.matrix("gate", count, config.hidden_size, role="router"),
            routing,
            lambda e: build.expert(mlp.under(f"experts.{e}"), width),
            bias=mlp.vector("gate.e_score_correction_bias", count),
            shared=build.expert(mlp.under("shared_experts"), shared) if shared else None,
        )

    has_layer = bool(config.num_nextn_predict_layers or build.infer.mtp_path)
    decoder = build.decoder(blocks, predicts=build.infer.uses_mtp and has_layer)
    drafts = bool(decoder.lookahead and decoder.head)
    for extra in range(drafts, config.num_nextn_predict_layers):
        build.root.leave(f"model.layers.{config.num_hidden_layers + extra}")
    return replace(decoder, predictor=_predictor(build, blocks)) if drafts else decoder


def _predictor(build: Builder, blocks: Blocks) -> MTP:
    layer = build.under_layer(number := build.config.num_hidden_layers)
    layer.leave("embed_tokens")  # these two are copies of the main model's
    layer.leave("shared_head.head")
    return MTP(
        layer.prefix,
        build.side_by_side(layer, "enorm", "hnorm", "eh_proj"),
        Stack(build.ops, [build.layer(blocks, number)], build.norm(layer, "shared_head.norm")),
    )
