"""Qwen3.5's language model, dense or MoE: gated delta nets, with gated attention now and then."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Literal

from chitu.layers.delta_net import DeltaSizes
from chitu.models.architecture import Architecture, Count, parse
from chitu.models.base import MTP, Decoder, FeedForward, Mixer, Stack
from chitu.models.builder import Builder, Names, Target
from chitu.ops.interface import Routing
from chitu.weights.files import Stored
from chitu.weights.parameters import Parameters
from chitu.weights.published import renamed, unstacked

TEXT = "model.language_model"
NAMES = Names(embedding=f"{TEXT}.embed_tokens", layers=f"{TEXT}.layers", final_norm=f"{TEXT}.norm")


class Qwen35(Architecture, frozen=True, kw_only=True):
    rotates_part: ClassVar[bool] = True
    norm_offset: ClassVar[float] = 1.0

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

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.rope_parameters.partial_rotary_factor)


class Qwen35Moe(Qwen35, frozen=True, kw_only=True):
    has_experts: ClassVar[bool] = True

    intermediate_size: Count = 1  # no layer is dense
    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    shared_expert_intermediate_size: Count


def qwen3_5(raw: dict[str, Any], target: Target) -> Decoder:
    build = Builder(config := parse(raw, Qwen35), target, NAMES)
    return _decoder(config, build, build.mlp)


def qwen3_5_moe(raw: dict[str, Any], target: Target) -> Decoder:
    build = Builder(config := parse(raw, Qwen35Moe), target, NAMES)

    def mixture(mlp: Parameters) -> FeedForward:
        return build.mixture(
            mlp,
            mlp.matrix("gate", config.num_experts, config.hidden_size, role="router"),
            Routing(chosen=config.num_experts_per_tok),
            lambda e: build.expert(mlp.under(f"experts.{e}"), config.moe_intermediate_size),
            shared=build.expert(mlp.under("shared_expert"), config.shared_expert_intermediate_size),
            shared_gate=mlp.matrix("shared_expert_gate", 1, config.hidden_size, role="router"),
        )

    return _decoder(config, build, mixture)


def _decoder(config: Qwen35, build: Builder, mlp: Callable[[Parameters], FeedForward]) -> Decoder:
    sizes = DeltaSizes(
        hidden=config.hidden_size,
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key=config.linear_key_head_dim,
        value=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    kinds, bias = [*config.layer_types, "full_attention"], config.attention_bias

    def blocks(layer: Parameters, i: int) -> tuple[Mixer, FeedForward]:
        if kinds[i] == "linear_attention":
            return build.delta_net(layer.under("linear_attn"), sizes), mlp(layer.under("mlp"))
        mixer = build.attention(layer, qkv_bias=bias, out_bias=bias, head_norm=True, gated=True)
        return mixer, mlp(layer.under("mlp"))

    predicts = build.infer.uses_mtp and bool(config.mtp_num_hidden_layers)
    decoder = replace(build.decoder(blocks, predicts=predicts), snapshots=True, adapt=_as_published)
    build.root.leave("model.visual")
    if not (predicts and decoder.head):
        build.root.leave("mtp")
        return decoder
    mtp = build.root.under("mtp")
    join = build.side_by_side(mtp, "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")
    layer = build.layer(blocks, config.num_hidden_layers, mtp.under("layers.0"))
    stack = Stack(build.ops, [layer], build.norm(mtp, "norm"))
    return replace(decoder, predictor=MTP(mtp.prefix, join, stack))


def _as_published(stored: Stored) -> Stored:
    """A language model that was saved alone has a shorter prefix."""
    return unstacked(renamed(stored, {r"^model\.(?=layers|embed_tokens|norm)": f"{TEXT}."}))
