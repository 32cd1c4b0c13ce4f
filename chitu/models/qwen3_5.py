"""Qwen3.5's language model, dense or MoE: gated delta nets, with gated attention in some layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

from chitu.layers.blocks import Block, FeedForward, Mixer
from chitu.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
    ModuleNames,
)
from chitu.models.base import MTP, Decoder, LayerStack
from chitu.models.builder import Builder
from chitu.models.registry import family
from chitu.ops.types import Routing
from chitu.weights.loader import renamed, unstacked
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_TEXT = "model.language_model"


class Qwen35Config(Architecture, frozen=True, kw_only=True):
    names = ModuleNames(
        embedding=f"{_TEXT}.embed_tokens", layers=f"{_TEXT}.layers", final_norm=f"{_TEXT}.norm"
    )
    miniature_limits: ClassVar[Json] = {
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
    partial_rotary = True
    norm_type = "zero_centered_rms"

    layer_types: list[Literal["linear_attention", "full_attention"]]  # type: ignore[assignment]
    linear_num_key_heads: Count
    linear_num_value_heads: Count
    linear_key_head_dim: Count
    linear_value_head_dim: Count
    linear_conv_kernel_dim: Count
    attention_bias: bool = False
    attn_output_gate: bool = True
    mtp_num_hidden_layers: Literal[0, 1] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate must be true")


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    miniature_limits = Qwen35Config.miniature_limits | {
        "num_experts": 16,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
    }
    has_experts = True

    intermediate_size: Count = 1  # no layer is dense
    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    shared_expert_intermediate_size: Count


@family(Qwen35Config, "qwen3_5", "qwen3_5_text")
def qwen3_5(config: Qwen35Config, build: Builder) -> Decoder:
    return _decoder(config, build, build.mlp)


@family(Qwen35MoeConfig, "qwen3_5_moe", "qwen3_5_moe_text")
def qwen3_5_moe(config: Qwen35MoeConfig, build: Builder) -> Decoder:
    def moe(mlp: Parameters) -> FeedForward:
        return build.moe(
            mlp,
            config.num_experts,
            config.moe_intermediate_size,
            Routing(chosen=config.num_experts_per_tok),
            shared=build.expert(mlp.under("shared_expert"), config.shared_expert_intermediate_size),
            shared_gate=mlp.matrix("shared_expert_gate", 1, config.hidden_size, role="router"),
        )

    return _decoder(config, build, moe)


def _decoder(
    config: Qwen35Config, build: Builder, feed_forward: Callable[[Parameters], FeedForward]
) -> Decoder:
    rotary, root = build.rotary(), build.root
    layer_types = [*config.layer_types, "full_attention"]  # the last is the MTP layer's
    sizes = DeltaNetConfig(
        hidden_size=config.hidden_size,
        num_k_heads=config.linear_num_key_heads,
        num_v_heads=config.linear_num_value_heads,
        head_k_dim=config.linear_key_head_dim,
        head_v_dim=config.linear_value_head_dim,
        conv_kernel_size=config.linear_conv_kernel_dim,
    )

    def mixer(layer: Parameters, i: int) -> Mixer:
        if layer_types[i] == "linear_attention":
            own, tp = layer.under("linear_attn"), build.shard("tp", sizes.num_k_heads, "key heads")
            return GatedDeltaNet(build.ops, own, tp, sizes, config.norm_eps, build.infer.rewind)
        return build.attention(
            layer.under("self_attn"),
            rotary,
            qk_norm=build.norm,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            output_gate=True,
        )

    def block(layer: Parameters, i: int) -> Block:
        return build.pre_norm_block(layer, mixer(layer, i), feed_forward(layer.under("mlp")))

    uses_mtp = build.infer.uses_mtp and bool(config.mtp_num_hidden_layers)
    decoder = build.decoder(block, mtp=uses_mtp, snapshots=True, adapt=_as_published)
    root.leave("model.visual")
    if not (uses_mtp and build.is_last_stage):
        root.leave("mtp")
        return decoder
    mtp = root.under("mtp")
    project = build.mtp_projection(mtp, "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
    layers = [block(mtp.under("layers.0"), config.num_hidden_layers)]
    stack = LayerStack(build.ops, layers, build.norm(mtp.under("norm")), config.hidden_size)
    return replace(decoder, mtp=MTP(mtp.prefix, project, stack))


def _as_published(stored: Stored) -> Stored:
    """A language model that was saved alone has a shorter prefix."""
    return unstacked(renamed(stored, {r"^model\.(?=layers|embed_tokens|norm)": f"{_TEXT}."}))
