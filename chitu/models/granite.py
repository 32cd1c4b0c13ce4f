"""Granite: Llama with a multiplier at four places. It may have experts, and Mamba-2 layers."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal

from chitu.layers.blocks import Block, FeedForward, Mixer
from chitu.layers.mlp import MLPNames
from chitu.layers.recurrent import MambaConfig
from chitu.layers.rotary import Positive, Rotary
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
    ModuleNames,
    mamba_layers,
)
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import has, layer_types, pick, restore_ssm, unpair_rotary
from chitu.models.registry import family
from chitu.ops.types import Routing
from chitu.weights.loader import renamed, unstacked
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_STACKS = {
    r"moe\.input_linear\.weight(?=$|_scale$)": "moe.experts.gate_up_proj",
    r"moe\.output_linear\.weight(?=$|_scale$)": "moe.experts.down_proj",
    r"router\.weight$": "router.layer.weight",
}
_SHARED = MLPNames("input_linear", "input_linear", "output_linear")
_SHARED_SIZE = "expert_shared_feed_forward_length"  # a GGUF file's key


class GraniteConfig(Architecture, frozen=True, kw_only=True):
    mlp_bias: bool = False
    attention_bias: bool = False
    attention_multiplier: Positive = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = pick(
            keys,
            embedding_multiplier="embedding_scale",
            residual_multiplier="residual_scale",
            logits_scaling="logit_scale",
        )
        if not keys.get("expert_count"):  # Granite 4's only MLP is the shared one
            own |= pick(keys, intermediate_size=_SHARED_SIZE)
        return own | {"attention_multiplier": keys["attention.scale"]}

    def adapt_gguf(self, stored: Stored) -> Stored:
        return unpair_rotary(stored, self.head_size)


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    names = ModuleNames(mlp=MLPNames("gate", "up", "down"))  # as preprocessed checkpoints have them
    miniature_limits: ClassVar[Json] = {"num_local_experts": 8, "num_experts_per_tok": 3}
    has_experts = True

    num_local_experts: Count
    num_experts_per_tok: Count

    @classmethod
    def suits_gguf(cls, keys: Json) -> bool:
        """A file with a shared expert is Granite 4, though it has this name if it has no Mamba."""
        return not keys.get(_SHARED_SIZE)

    def adapt_gguf(self, stored: Stored) -> Stored:
        names = {r"mlp\.gate\.": "mlp.router.layer.", r"\.mlp\.": ".block_sparse_moe."}
        return _by_expert(renamed(super().adapt_gguf(stored), names))

    def moe(self, build: Builder, layer: Parameters, **options: Any) -> FeedForward:
        own, routing = layer.under("block_sparse_moe"), Routing(chosen=self.num_experts_per_tok)
        sizes = (self.num_local_experts, self.intermediate_size)
        return build.moe(own, *sizes, routing, router="router.layer", **options)


class GraniteHybridConfig(GraniteMoeConfig, frozen=True, kw_only=True):
    """Granite 4. Despite its model_type, it may have no experts, or no Mamba."""

    miniature_limits = GraniteMoeConfig.miniature_limits | {
        "shared_intermediate_size": 256,
        "mamba_n_heads": 16,
        "mamba_d_state": 16,
    }

    layer_types: list[Literal["linear_attention", "full_attention"]]  # type: ignore[assignment]
    num_local_experts: int = 8
    num_experts_per_tok: int = 2
    shared_intermediate_size: Count = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    mamba_expand: Count = 2
    mamba_n_heads: Count = 128
    mamba_n_groups: Count = 1
    mamba_d_state: Count = 256
    mamba_d_conv: Count = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    fused_shared_mlp: bool = True  # in a GGUF file its halves are apart, and may differ in type

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        kinds = raw.get("layer_types") or raw.get("layers_block_type")
        return raw | {"layer_types": mamba_layers(raw, kinds)}

    @classmethod
    def suits_gguf(cls, keys: Json) -> bool:
        return not super().suits_gguf(keys)

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = super().from_gguf(keys, tensors) | pick(
            keys,
            shared_intermediate_size=_SHARED_SIZE,
            mamba_n_heads="ssm.time_step_rank",
            mamba_n_groups="ssm.group_count",
            mamba_d_state="ssm.state_size",
            mamba_d_conv="ssm.conv_kernel",
        )
        if "ssm.inner_size" in keys:
            own["mamba_expand"] = keys["ssm.inner_size"] // keys["embedding_length"]
        has_rope = keys.get("rope.scaling.finetuned", True)  # the converter borrows this key
        return own | {
            "layer_types": layer_types(keys, tensors, "full_attention", linear_attention="ssm_in"),
            "num_local_experts": keys.get("expert_count", 0),
            "position_embedding_type": "rope" if has_rope else "nope",
            "attention_bias": has(tensors, "o_proj.bias"),
            "mamba_conv_bias": has(tensors, "ssm_conv1d.bias"),
            "mamba_proj_bias": has(tensors, "ssm_in.bias"),
            "fused_shared_mlp": False,
        }

    def adapt_gguf(self, stored: Stored) -> Stored:
        shared = {r"mlp\.(shared_experts\.)?(?=\w+_proj)": "shared_mlp."}
        return super().adapt_gguf(restore_ssm(renamed(stored, shared), "mamba"))

    @property
    def is_moe(self) -> bool:
        return self.num_local_experts > 0


@family(GraniteConfig, "granite", gguf="granite")
def granite(config: GraniteConfig, build: Builder) -> Decoder:
    def mlp(layer: Parameters) -> FeedForward:
        return build.mlp(layer.under("mlp"), bias=config.mlp_bias)

    return _decoder(config, build, _attention(config, build, build.rotary()), mlp)


@family(GraniteMoeConfig, "granitemoe", gguf="granitemoe")
def granitemoe(config: GraniteMoeConfig, build: Builder) -> Decoder:
    attention = _attention(config, build, build.rotary())
    return _decoder(config, build, attention, lambda layer: config.moe(build, layer))


@family(GraniteHybridConfig, "granitemoehybrid", gguf=("granitehybrid", "granitemoe"))
def granitemoehybrid(config: GraniteHybridConfig, build: Builder) -> Decoder:
    rotary = build.rotary() if config.position_embedding_type == "rope" else None
    attention, snapshots = (
        _attention(config, build, rotary),
        "linear_attention" in config.layer_types,
    )
    mamba = MambaConfig(
        hidden_size=config.hidden_size,
        num_heads=config.mamba_n_heads,
        head_dim=config.mamba_expand * config.hidden_size // config.mamba_n_heads,
        num_groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        conv_kernel_size=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
        proj_bias=config.mamba_proj_bias,
    )

    def mixer(layer: Parameters, i: int) -> Mixer:
        if config.layer_types[i] == "full_attention":
            return attention(layer, i)
        return build.mamba(layer.under("mamba"), mamba)

    def mlp(layer: Parameters) -> FeedForward:
        shared = (layer.under("shared_mlp"), config.shared_intermediate_size)
        names = _SHARED if config.fused_shared_mlp else MLPNames()
        if not config.is_moe:
            return build.mlp(*shared, names=names)
        return config.moe(build, layer, shared=build.expert(*shared, names=names))

    return _decoder(config, build, mixer, mlp, snapshots=snapshots)


def _attention(
    config: GraniteConfig, build: Builder, rotary: Rotary | None
) -> Callable[[Parameters, int], Mixer]:
    bias, scale = config.attention_bias, config.attention_multiplier
    return lambda layer, _: build.attention(
        layer.under("self_attn"), rotary, scale=scale, qkv_bias=bias, out_bias=bias
    )


def _decoder(
    config: GraniteConfig,
    build: Builder,
    mixer: Callable[[Parameters, int], Mixer],
    mlp: Callable[[Parameters], FeedForward],
    *,
    snapshots: bool = False,
) -> Decoder:
    def block(layer: Parameters, i: int) -> Block:
        scale = config.residual_multiplier
        return build.pre_norm_block(layer, mixer(layer, i), mlp(layer), scale=scale)

    return build.decoder(
        block,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
        snapshots=snapshots,
        adapt=_by_expert,
    )


def _by_expert(stored: Stored) -> Stored:
    return renamed(unstacked(renamed(stored, _STACKS)), {r"(\.experts\.\d+\.[a-z]+)_proj": r"\1"})
