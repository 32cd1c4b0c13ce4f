"""gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases."""

import re
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import ClassVar

from torch import Tensor

from chitu.layers.blocks import Block
from chitu.layers.rotary import Positive
from chitu.models.architecture import Architecture, Count, Json
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import POST_NORMS, windowed_layers
from chitu.models.registry import family
from chitu.ops.types import Activation, Routing
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Index, Stored, StoredTensor

# Which of a stack's outputs each module has: the gate's alternate with the up projection's.
_OUTPUTS = {
    "gate_up_proj": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
    "down_proj": {"down_proj": slice(None)},
}
_SUFFIXES = {"": "weight", "_bias": "bias", "_blocks": "weight_blocks", "_scales": "weight_scales"}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_FROM_GGUF = POST_NORMS | {r"attn_sinks\.weight": "self_attn.sinks", r"mlp\.gate\.": "mlp.router."}


class GptOssConfig(Architecture, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = {
        "rope_theta": 1.5e5,
        "rope_parameters": _YARN | {"truncate": False},
        "rms_norm_eps": 1e-5,
    }
    miniature_limits: ClassVar[Json] = {
        "sliding_window": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
    }
    has_experts = True

    head_dim: Count | None = 64
    num_local_experts: Count
    num_experts_per_tok: Count = 4
    sliding_window: Count | None = 128
    attention_bias: bool = True
    swiglu_limit: Positive = 7.0
    swiglu_alpha: float = 1.702

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.swiglu_alpha != 1.702:
            raise ValueError("swiglu_alpha must be 1.702")

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        truncate = keys.get("rope.scaling.yarn_truncate", False)  # older files don't say
        return {"rope_scaling": {"truncate": truncate}} | windowed_layers(keys)

    def adapt_gguf(self, stored: Stored) -> Stored:
        return renamed(stored, _FROM_GGUF)

    @property
    def activation(self) -> Activation:
        return "swiglu_oai"


@family(GptOssConfig, "gpt_oss", gguf="gpt-oss")
def gpt_oss(config: GptOssConfig, build: Builder) -> Decoder:
    rotary, bias = build.rotary(), config.attention_bias

    def block(layer: Parameters, i: int) -> Block:
        window = config.sliding_window if config.is_sliding(i, default=i % 2 == 0) else None
        attention = build.attention(
            layer.under("self_attn"),
            rotary,
            window=window,
            sinks=True,
            qkv_bias=bias,
            out_bias=bias,
        )
        moe = build.moe(
            layer.under("mlp"),
            config.num_local_experts,
            config.intermediate_size,
            Routing(chosen=config.num_experts_per_tok),
            router="router",
            router_bias=True,
            expert=partial(build.expert, bias=True, limit=config.swiglu_limit),
        )
        return build.pre_norm_block(layer, attention, moe)

    return build.decoder(block, adapt=_by_expert)


def _by_expert(stored: Stored) -> Stored:
    """Stacks of floats are [experts, inputs, outputs]. All others have their outputs first."""
    result = {}
    for name, stack in stored.items():
        match = re.fullmatch(rf"(.*\.experts)\.({'|'.join(_OUTPUTS)})({'|'.join(_SUFFIXES)})", name)
        if not match or len(stack.shape) < 2:
            result[name] = stack
            continue
        prefix, kind, suffix = match.groups()
        outputs, *rest = stack.shape[1:] if suffix else stack.shape[:0:-1]
        for expert, (module, own) in product(range(stack.shape[0]), _OUTPUTS[kind].items()):
            shape, read = (len(range(outputs)[own]), *rest), _reader(stack, expert, own, not suffix)
            tensor = StoredTensor(shape, stack.dtype, read)
            result[f"{prefix}.{expert}.{module}.{_SUFFIXES[suffix]}"] = tensor
    return result


def _reader(
    stack: StoredTensor, expert: int, outputs: slice, transposed: bool
) -> Callable[[Index], Tensor]:
    def read(index: Index) -> Tensor:
        own = stack.read(slice(expert, expert + 1))[0]
        return (own.T if transposed else own)[outputs][index].contiguous()

    return read
