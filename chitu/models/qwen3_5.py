"""Qwen3.5's language model, dense or MoE: gated delta nets, with gated attention in some layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

import torch

from chitu.layers.blocks import Block, FeedForward, Mixer
from chitu.layers.recurrent import DeltaNetConfig, GatedDeltaNet
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
    ModuleNames,
)
from chitu.models.base import MTP, Decoder, LayerStack
from chitu.models.builder import Builder
from chitu.models.gguf import POST_NORMS, centre_norms, partial_rotary_factor, pick, restore_ssm
from chitu.models.registry import family
from chitu.ops.types import Routing
from chitu.weights.loader import renamed, unstacked
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored, StoredTensor

_TEXT = "model.language_model"
_FROM_GGUF = POST_NORMS | {
    r"attn_qkv\.": "linear_attn.in_proj_qkv.",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "shared_experts": "shared_expert",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    r"^.*\.eh_proj": "mtp.fc",
    r"^.*\.enorm": "mtp.pre_fc_norm_embedding",
    r"^.*\.hnorm": "mtp.pre_fc_norm_hidden",
    r"^.*\.shared_head\.norm": "mtp.norm",
}
_JOINED_IN_GGUF = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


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
    fused_qkvz: bool = False
    mtp_num_hidden_layers: Literal[0, 1] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate must be true")

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = pick(
            keys,
            linear_num_key_heads="ssm.group_count",
            linear_num_value_heads="ssm.time_step_rank",
            linear_key_head_dim="ssm.state_size",
            linear_conv_kernel_dim="ssm.conv_kernel",
            num_experts="expert_count",
            shared_expert_intermediate_size="expert_shared_feed_forward_length",
        )
        layers = range(keys["block_count"] - keys.get("nextn_predict_layers", 0))
        interval = keys.get("full_attention_interval", 4)
        linear = keys.get("attention.recurrent_layers") or [(i + 1) % interval for i in layers]
        own |= partial_rotary_factor(keys)
        return own | {
            "layer_types": ["linear_attention" if linear[i] else "full_attention" for i in layers],
            "linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
            "mtp_num_hidden_layers": keys.get("nextn_predict_layers", 0),
        }

    def adapt_gguf(self, stored: Stored) -> Stored:
        stored = _as_published(self.restored(stored))
        return {name: self._by_key_head(name, tensor) for name, tensor in stored.items()}

    def restored(self, stored: Stored) -> Stored:
        """Undoes the part of conversion to GGUF that Qwen3-Next has too."""
        mtp = {rf"^model\.layers\.{self.num_hidden_layers}\.": "mtp.layers.0."}
        stored = restore_ssm(renamed(self._parted(stored), _FROM_GGUF | mtp), "linear_attn")
        stored = centre_norms(stored, r"(?<!linear_attn\.)norm(_\w+)?\.weight$")
        return stored | {
            name: tensor.mapped(torch.clone, (1, self.hidden_size))
            for name, tensor in stored.items()
            if "shared_expert_gate" in name
        }

    def _parted(self, stored: Stored) -> Stored:
        """Newer files join the matrices that share an input."""
        heads, result = self.linear_num_value_heads, dict(stored)
        lasts = [heads * self.linear_value_head_dim, heads]
        for (joined, parts), last in zip(_JOINED_IN_GGUF.items(), lasts, strict=True):
            for name in (name for name in stored if joined in name):
                tensor = result.pop(name)
                halves = torch.arange(tensor.shape[0]).tensor_split([-last])
                for part, rows in zip(parts, halves, strict=True):
                    result[name.replace(joined, part)] = tensor.take_rows(rows)
        return result

    def _by_key_head(self, name: str, tensor: StoredTensor) -> StoredTensor:
        """A file has the first value head of every key head, then the second, and so on."""
        module = name.removesuffix(".weight").rpartition(".")[2]
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if "linear_attn" not in name or module == "norm" or keys == values:
            return tensor
        is_scalar = module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")
        width = 1 if is_scalar else self.linear_value_head_dim
        order = torch.arange(values * width).view(-1, keys, width).transpose(0, 1).flatten()
        if module == "out_proj":
            return tensor.take_columns(order)
        first = 2 * keys * self.linear_key_head_dim if module in ("in_proj_qkv", "conv1d") else 0
        return tensor.take_rows(torch.cat([torch.arange(first), first + order]))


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

    def moe(self, build: Builder, mlp: Parameters, *, normalize: bool = True) -> FeedForward:
        return build.moe(
            mlp,
            self.num_experts,
            self.moe_intermediate_size,
            Routing(chosen=self.num_experts_per_tok, normalize=normalize),
            shared=build.expert(mlp.under("shared_expert"), self.shared_expert_intermediate_size),
            shared_gate=mlp.matrix("shared_expert_gate", 1, self.hidden_size, role="float32"),
        )


@family(Qwen35Config, "qwen3_5", "qwen3_5_text", gguf="qwen35")
def qwen3_5(config: Qwen35Config, build: Builder) -> Decoder:
    return hybrid_decoder(config, build, lambda mlp, _: build.mlp(mlp), _as_published)


@family(Qwen35MoeConfig, "qwen3_5_moe", "qwen3_5_moe_text", gguf="qwen35moe")
def qwen3_5_moe(config: Qwen35MoeConfig, build: Builder) -> Decoder:
    return hybrid_decoder(config, build, lambda mlp, _: config.moe(build, mlp), _as_published)


def hybrid_decoder(
    config: Qwen35Config,
    build: Builder,
    feed_forward: Callable[[Parameters, int], FeedForward],
    adapt: Callable[[Stored], Stored],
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
        fused_qkvz=config.fused_qkvz,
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
        return build.pre_norm_block(layer, mixer(layer, i), feed_forward(layer.under("mlp"), i))

    uses_mtp = build.infer.uses_mtp and bool(config.mtp_num_hidden_layers or build.infer.mtp_path)
    decoder = build.decoder(block, mtp=uses_mtp, snapshots=True, adapt=adapt)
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
