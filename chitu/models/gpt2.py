"""GPT-2: learned positions, LayerNorm, a plain GELU MLP, and biases throughout."""

import re

from msgspec import field
from torch import Tensor

from chitu.layers.attention import AttentionNames
from chitu.layers.blocks import Block
from chitu.layers.mlp import MLPNames
from chitu.models.architecture import (
    Architecture,
    Count,
    Eps,
    HiddenAct,
    Json,
    ModuleNames,
)
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import pick
from chitu.models.registry import family
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Index, Stored, StoredTensor

_FROM_GGUF = {
    r"^model\.embed_tokens": "wte",
    "^position_embd": "wpe",
    r"^model\.layers": "h",
    r"^model\.norm": "ln_f",
    "input_layernorm": "ln_1",
    "attn_qkv": "attn.c_attn",
    r"self_attn\.o_proj": "attn.c_proj",
    "post_attention_layernorm": "ln_2",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


class GPT2Config(Architecture, frozen=True, kw_only=True):
    names = ModuleNames(
        embedding="wte",
        position_embedding="wpe",
        layers="h",
        mixer_norm="ln_1",
        attention=AttentionNames(qkv="c_attn", out="c_proj"),
        mlp_norm="ln_2",
        mlp=MLPNames(gate=None, up="c_fc", down="c_proj"),
        final_norm="ln_f",
    )
    norm_type = "layer"
    # A few channels reach the head at over 100, so bfloat16 there would move logprobs by about 0.4.
    table_role = "float32"

    hidden_size: Count = field(name="n_embd")
    intermediate_size: Count = field(name="n_inner")
    num_hidden_layers: Count = field(name="n_layer")
    num_attention_heads: Count = field(name="n_head")
    max_position_embeddings: Count = field(default=1024, name="n_positions")
    norm_eps: Eps = field(default=1e-5, name="layer_norm_epsilon")
    hidden_act: HiddenAct = field(default="gelu_new", name="activation_function")
    tie_word_embeddings: bool = True
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        if raw.get("n_inner") is None and isinstance(hidden_size := raw.get("n_embd"), int):
            return raw | {"n_inner": 4 * hidden_size}
        return raw

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        return pick(
            keys,
            n_embd="embedding_length",
            n_inner="feed_forward_length",
            n_layer="block_count",
            n_head="attention.head_count",
            n_positions="context_length",
            layer_norm_epsilon="attention.layer_norm_epsilon",
        )

    def adapt_gguf(self, stored: Stored) -> Stored:
        return renamed(stored, _FROM_GGUF)


@family(GPT2Config, "gpt2", gguf="gpt2")
def gpt2(config: GPT2Config, build: Builder) -> Decoder:
    def block(layer: Parameters, i: int) -> Block:
        scale = config.head_size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= i + 1
        attention = build.attention(
            layer.under("attn"), rotary=None, scale=scale, qkv_bias=True, out_bias=True
        )
        layer.leave("attn.bias")  # older checkpoints hold the causal mask in these two
        layer.leave("attn.masked_bias")
        return build.pre_norm_block(layer, attention, build.mlp(layer.under("mlp"), bias=True))

    return build.decoder(block, adapt=_as_linear)


def _as_linear(stored: Stored) -> Stored:
    """Conv1D stores [inputs, outputs]. transformers adds a prefix that the published file lacks."""
    return {
        name: _transposed(tensor) if re.search(r"\.c_\w+\.weight$", name) else tensor
        for name, tensor in renamed(stored, {r"^transformer\.": ""}).items()
    }


def _transposed(tensor: StoredTensor) -> StoredTensor:
    def read(index: Index) -> Tensor:
        return tensor.read(...).T[index].contiguous()

    return StoredTensor(tensor.shape[::-1], tensor.dtype, read)
