"""Llama, and Mistral, which adds a sliding window."""

from typing import Any

from chitu.models.architecture import Architecture, Count, parse
from chitu.models.decoder import Decoder
from chitu.models.dense import dense_decoder
from chitu.ops.interface import Ops


class Llama(Architecture, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class Mistral(Architecture, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096


def llama(raw: dict[str, Any], ops: Ops) -> Decoder:
    config = parse(raw, Llama)
    return dense_decoder(
        config,
        ops,
        windows=config.windows(None),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def mistral(raw: dict[str, Any], ops: Ops) -> Decoder:
    config = parse(raw, Mistral)
    return dense_decoder(config, ops, windows=config.windows(config.sliding_window))
