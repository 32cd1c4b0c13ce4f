"""Nemotron-H and Nemotron 3: a layer is only one of Mamba-2, attention, an MLP or experts."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from msgspec import field
from torch import Tensor

from chitu.layers.blocks import Block, FeedForward, SingleBlock
from chitu.layers.linear import Linear
from chitu.layers.mlp import MLPNames
from chitu.layers.moe import FusedMoE
from chitu.layers.recurrent import MambaConfig
from chitu.models.architecture import (
    Count,
    Eps,
    HiddenAct,
    Json,
    ModuleNames,
    mamba_layers,
)
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.deepseek import SigmoidRouted
from chitu.models.gguf import ROUTER_BIAS, has, layer_types, pick, restore_ssm
from chitu.models.registry import family
from chitu.ops.types import Batch
from chitu.weights.loader import renamed, unstacked
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_PATTERN = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_PUBLISHED = {r"^model\.": "backbone.", r"^backbone\.embedding\.": "backbone.embeddings."}
_FROM_GGUF = ROUTER_BIAS | {
    "input_layernorm": "norm",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    r"\.(self_attn|mlp)\.": ".mixer.",
    r"^model\.embed_tokens": "model.embeddings",
    r"^model\.norm": "model.norm_f",
}


class NemotronHConfig(SigmoidRouted, frozen=True, kw_only=True):
    names = ModuleNames(
        embedding="backbone.embeddings",
        layers="backbone.layers",
        mlp=MLPNames(gate=None),
        final_norm="backbone.norm_f",
    )
    defaults: ClassVar[Json] = {
        "moe_intermediate_size": 7688,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1,
    }
    miniature_limits = SigmoidRouted.miniature_limits | {
        "mamba_num_heads": 16,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "moe_shared_expert_intermediate_size": 256,
        "moe_latent_size": 128,
    }
    unsupported = ("attention_bias", "mlp_bias", "sliding_window")

    layer_types: list[Literal["linear_attention", "full_attention", "mlp", "moe"]]  # type: ignore[assignment]
    head_dim: Count | None = 128
    norm_eps: Eps = field(default=1e-5, name="layer_norm_epsilon")
    hidden_act: HiddenAct = field(default="relu2", name="mlp_hidden_act")
    mamba_hidden_act: Literal["silu"] = "silu"
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    n_groups: Count = 8
    ssm_state_size: Count = 128
    conv_kernel: Count = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        pattern = [_PATTERN.get(kind, kind) for kind in str(raw.get("hybrid_override_pattern"))]
        kinds = mamba_layers(raw, raw.get("layers_block_type") or raw.get("layer_types") or pattern)
        older = {
            "attention_head_dim": "head_dim",
            "mamba_n_groups": "n_groups",
            "mamba_d_conv": "conv_kernel",
            "mamba_conv_bias": "use_conv_bias",
        }
        raw = {key: raw[old] for old, key in older.items() if raw.get(old) is not None} | raw
        return raw | {"layer_types": kinds, "num_hidden_layers": len(kinds)}

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = super().from_gguf(keys, tensors) | pick(
            keys,
            n_groups="ssm.group_count",
            ssm_state_size="ssm.state_size",
            conv_kernel="ssm.conv_kernel",
            moe_shared_expert_intermediate_size="expert_shared_feed_forward_length",
            moe_latent_size="moe_latent_size",
        )
        for key in ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"):
            own |= pick(keys, layer_norm_epsilon=key)
        # Some conversions count only layers of experts in feed_forward_length.
        dense = [tensor[1] for name, tensor in tensors.items() if ".mlp.up_proj.weight" in name]
        marks = {"linear_attention": "ssm_in", "mlp": "mlp.up_proj", "moe": "mlp.gate"}
        return own | {
            "layer_types": layer_types(keys, tensors, "full_attention", **marks),
            "intermediate_size": max(dense, default=keys.get("expert_feed_forward_length", 1)),
            "mamba_num_heads": keys["ssm.time_step_rank"],
            "mamba_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
            "use_conv_bias": has(tensors, "ssm_conv1d.bias"),
            "use_bias": has(tensors, "ssm_in.bias"),
        }

    def adapt_gguf(self, stored: Stored) -> Stored:
        """The channels of q and k are reordered alike, which only a rotation would notice."""
        mtp = {rf"^model\.layers\.{self.num_hidden_layers}\.": "mtp."}
        return renamed(restore_ssm(stored, "mixer"), mtp | _FROM_GGUF | _PUBLISHED)

    @property
    def is_moe(self) -> bool:
        return "moe" in self.layer_types


@dataclass(frozen=True)
class _LatentMoE:
    """The routed experts work on a narrower projection of what the router sees."""

    to_latent: Linear
    experts: FusedMoE
    from_latent: Linear
    shared: FeedForward

    @property
    def working_width(self) -> int:
        return self.experts.working_width + self.shared.working_width

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.from_latent(self.experts(self.to_latent(x), batch, router_input=x))
        self.experts.ops.add(self.shared(x, batch), into=y)
        return y


@family(NemotronHConfig, "nemotron_h", gguf=("nemotron_h", "nemotron_h_moe"))
def nemotron_h(config: NemotronHConfig, build: Builder) -> Decoder:
    mamba = MambaConfig(
        hidden_size=config.hidden_size,
        num_heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        num_groups=config.n_groups,
        state_size=config.ssm_state_size,
        conv_kernel_size=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        proj_bias=config.use_bias,
    )

    def moe(own: Parameters) -> FeedForward:
        shared = (own.under("shared_experts"), config.moe_shared_expert_intermediate_size)
        if not (latent := config.moe_latent_size):
            return config.moe(build, own, shared=build.expert(*shared))
        return _LatentMoE(
            Linear(build.ops, own.matrix("fc1_latent_proj", latent, config.hidden_size)),
            config.moe(build, own, expert=partial(build.expert, hidden_size=latent)),
            Linear(build.ops, own.matrix("fc2_latent_proj", config.hidden_size, latent)),
            build.mlp(*shared),
        )

    def block(layer: Parameters, i: int) -> Block:
        norm, own, kind = (
            build.norm(layer.under("norm")),
            layer.under("mixer"),
            config.layer_types[i],
        )
        if kind == "linear_attention":
            return SingleBlock(norm, mixer=build.mamba(own, mamba))
        if kind == "full_attention":
            return SingleBlock(norm, mixer=build.attention(own, rotary=None))
        return SingleBlock(norm, mlp=moe(own) if kind == "moe" else build.mlp(own))

    build.root.leave("mtp")
    return build.decoder(
        block,
        snapshots="linear_attention" in config.layer_types,
        adapt=lambda stored: unstacked(renamed(stored, _PUBLISHED)),
    )
