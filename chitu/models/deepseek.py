"""DeepSeek-V3, R1 and Kimi K2: latent attention, grouped routing, a shared expert and an MTP layer.

DeepSeek-V3.2 and GLM-5 make the attention sparse, with an indexer.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from chitu.errors import ChituError
from chitu.layers.blocks import Block, FeedForward, Mixer
from chitu.layers.mla import MLA_MODES, IndexerConfig, MLAConfig, TokenIndexer
from chitu.layers.moe import FusedMoE
from chitu.layers.rotary import Rotary
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
)
from chitu.models.base import MTP, Decoder, LayerStack
from chitu.models.builder import Builder
from chitu.models.gguf import ROUTER_BIAS, pick
from chitu.models.registry import family
from chitu.ops.reference import Ops
from chitu.ops.types import Routing
from chitu.weights.formats.gguf import widened
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Index, Stored, StoredTensor

GGUF_KEYS = {  # that DeepSeek-V4 has too
    "q_lora_rank": "attention.q_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
_FROM_GGUF = {
    r"indexer\.attn_q_b": "indexer.wq_b",
    r"indexer\.attn_k": "indexer.wk",
    r"indexer\.proj": "indexer.weights_proj",
    "indexer": "self_attn.indexer",
    r"attn_(q|kv)_a_norm": r"self_attn.\1_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    r"attn_(q_a|q_b|kv_b|k_b|v_b)\.": r"self_attn.\1_proj.",
} | ROUTER_BIAS


class SigmoidRouted(Architecture, frozen=True, kw_only=True):
    """The keys of DeepSeek-V3's router, which other families have taken over."""

    miniature_limits: ClassVar[Json] = {
        "moe_intermediate_size": 256,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
    }

    moe_intermediate_size: Count
    n_routed_experts: Count
    num_experts_per_tok: Count
    n_group: Count
    topk_group: Count
    routed_scaling_factor: float
    norm_topk_prob: bool = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = pick(
            keys,
            n_routed_experts="expert_count",
            n_shared_experts="expert_shared_count",
            first_k_dense_replace="leading_dense_block_count",
        )
        return own | {
            "n_group": keys.get("expert_group_count", 1),
            "topk_group": keys.get("expert_group_used_count", 1),
            "routed_scaling_factor": keys.get("expert_weights_scale", 1),
            "norm_topk_prob": keys.get("expert_weights_norm", False),
            "scoring_func": "sigmoid" if keys.get("expert_gating_func", 2) == 2 else "softmax",
            "num_nextn_predict_layers": keys.get("nextn_predict_layers", 0),
        }

    def moe(self, build: Builder, mlp: Parameters, **options: Any) -> FusedMoE:
        """`options` are those of `Builder.moe`."""
        routing = Routing(
            chosen=self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            kept_groups=self.topk_group,
        )
        count, size = self.n_routed_experts, self.moe_intermediate_size
        bias = mlp.vector("gate.e_score_correction_bias", count)
        return build.moe(mlp, count, size, routing, bias=bias, **options)


class DeepSeekMoeConfig(SigmoidRouted, frozen=True, kw_only=True):
    """All of DeepSeek-V3 but its attention."""

    miniature_limits = SigmoidRouted.miniature_limits | {"first_k_dense_replace": 1}
    has_experts = True

    first_k_dense_replace: int
    n_shared_experts: int
    moe_layer_freq: Literal[1] = 1
    num_nextn_predict_layers: int = 1


class DeepSeekV3Config(DeepSeekMoeConfig, frozen=True, kw_only=True):
    miniature_limits = DeepSeekMoeConfig.miniature_limits | {
        "q_lora_rank": 128,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
    }
    unsupported = ("attention_bias",)

    q_lora_rank: Count | None
    kv_lora_rank: Count
    qk_nope_head_dim: Count
    qk_rope_head_dim: Count
    v_head_dim: Count
    rope_interleave: bool = True

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        """Older files lack V3's and R1's groups of experts, and Kimi K2's start of YaRN's ramp."""
        sizes = (keys.get("expert_count"), keys["embedding_length"])
        if sizes == (256, 7168):
            keys = {"expert_group_count": 8, "expert_group_used_count": 4} | keys
        own = {"q_lora_rank": None} | super().from_gguf(keys, tensors)
        own |= pick(keys, **GGUF_KEYS, kv_lora_rank="attention.kv_lora_rank")
        if sizes == (384, 7168):
            own["rope_scaling"] = {"beta_fast": keys.get("rope.scaling.yarn_beta_fast", 1)}
        # Newer files give the latent's sizes as those of keys and values.
        key, value = (
            keys.get(f"attention.{name}_length_mla") or keys[f"attention.{name}_length"]
            for name in ("key", "value")
        )
        own |= {"qk_nope_head_dim": key - keys["rope.dimension_count"], "v_head_dim": value}
        if full := keys.get("attention.indexer.types"):
            own["indexer_types"] = ["full" if each else "shared" for each in full]
        return own

    def adapt_gguf(self, stored: Stored) -> Stored:
        if any(".experts." in n for n in stored) and not any("exp_probs_b" in n for n in stored):
            raise ChituError("the GGUF file's router has no bias: chitu does not run DeepSeek-V2")
        stored = renamed(stored, _FROM_GGUF)
        for name in [name for name in stored if ".k_b_proj." in name]:
            if values := stored.pop(name.replace(".k_b_", ".v_b_"), None):
                stored[name.replace(".k_b_", ".kv_b_")] = _joined_up(stored.pop(name), values)
        return stored

    def indexer(self, ops: Ops, attention: Parameters, rotary: Rotary) -> TokenIndexer | None:
        return None


class DeepSeekV32Config(DeepSeekV3Config, frozen=True, kw_only=True):
    miniature_limits = DeepSeekV3Config.miniature_limits | {
        "index_n_heads": 32,
        "index_head_dim": 32,
        "index_topk": 32,
    }

    q_lora_rank: Count
    index_n_heads: Count
    index_head_dim: Count
    index_topk: Count
    indexer_rope_interleave: bool = False
    indexer_types: list[Literal["full"]] | None = None  # no layer reuses another's top-k

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim is less than qk_rope_head_dim")

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        return raw | {"layer_types": None}  # all are sparse

    def indexer(self, ops: Ops, attention: Parameters, rotary: Rotary) -> TokenIndexer:
        sizes = IndexerConfig(
            hidden_size=self.hidden_size,
            q_lora_rank=self.q_lora_rank,
            num_heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            topk=self.index_topk,
        )
        own = attention.under("indexer")
        return TokenIndexer(ops, own, sizes, rotary, self.indexer_rope_interleave)


class Glm5Config(DeepSeekV32Config, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = {"indexer_rope_interleave": True, "rms_norm_eps": 1e-5}


@family(DeepSeekV3Config, "deepseek_v3", "kimi_k2", gguf="deepseek2")
def deepseek_v3(config: DeepSeekV3Config, build: Builder) -> Decoder:
    rotary = build.rotary(width=config.qk_rope_head_dim, interleaved=config.rope_interleave)
    mla = MLAConfig(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        kv_scales=config.may_have_kv_scales,
    )
    scale = mla.qk_head_dim**-0.5 * rotary.rope.softmax_mscale()

    def attention(own: Parameters) -> Mixer:
        tp = build.shard("tp", mla.num_heads, "attention heads")
        mode, indexer = MLA_MODES[build.infer.mla_mode], config.indexer(build.ops, own, rotary)
        return mode(build.ops, own, rotary, tp, mla, scale, config.norm_eps, indexer)

    return moe_decoder(config, build, attention)


deepseek_v32 = family(DeepSeekV32Config, "deepseek_v32", gguf="deepseek32")(deepseek_v3.build)
glm_moe_dsa = family(Glm5Config, "glm_moe_dsa", gguf="glm-dsa")(deepseek_v3.build)


def moe_decoder(
    config: DeepSeekMoeConfig, build: Builder, attention: Callable[[Parameters], Mixer]
) -> Decoder:
    def feed_forward(mlp: Parameters, i: int) -> FeedForward:
        if i < config.first_k_dense_replace:
            return build.mlp(mlp)
        size = config.n_shared_experts * config.moe_intermediate_size
        shared = build.expert(mlp.under("shared_experts"), size) if size else None
        return config.moe(build, mlp, shared=shared)

    def block(layer: Parameters, i: int) -> Block:
        mixer = attention(layer.under("self_attn"))
        return build.pre_norm_block(layer, mixer, feed_forward(layer.under("mlp"), i))

    has_mtp = bool(config.num_nextn_predict_layers or build.infer.mtp_path)
    decoder = build.decoder(block, mtp=build.infer.uses_mtp and has_mtp)
    holds_mtp = bool(decoder.lookahead and build.is_last_stage)
    for extra in range(holds_mtp, config.num_nextn_predict_layers):
        build.root.leave(f"model.layers.{config.num_hidden_layers + extra}")
    return replace(decoder, mtp=_mtp(build, block)) if holds_mtp else decoder


def _mtp(build: Builder, block: Callable[[Parameters, int], Block]) -> MTP:
    """It is stored as the layer after the last."""
    number, size = build.config.num_hidden_layers, build.config.hidden_size
    layer = build.root.under(f"model.layers.{number}")
    layer.leave("embed_tokens")  # these two are copies of the main model's
    layer.leave("shared_head.head")
    project = build.mtp_projection(layer, "enorm", "hnorm", "eh_proj")
    layers, norm = [block(layer, number)], build.norm(layer.under("shared_head.norm"))
    return MTP(layer.prefix, project, LayerStack(build.ops, layers, norm, size))


def _joined_up(keys: StoredTensor, values: StoredTensor) -> StoredTensor:
    """kv_b_proj, from a GGUF file's [heads, latent, key] and [heads, value, latent].

    Their blocks run along different axes, so they can be joined only as floats.
    """
    (heads, latent, key), keys, values = keys.shape, widened(keys), widened(values)
    height = key + values.shape[1]

    def read(rows: Index) -> Tensor:
        assert isinstance(rows, slice)
        own = slice(rows.start // height, -(-rows.stop // height))
        joined = torch.cat([keys.read(own).mT.float(), values.read(own).float()], 1).flatten(0, 1)
        return joined[rows.start % height :][: rows.stop - rows.start]

    return StoredTensor((heads * height, latent), torch.float32, read)
