"""MPNet: RoBERTa, with a bias on attention for each head and relative position."""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from chitu.layers.attention import AttentionNames
from chitu.models.base import Decoder
from chitu.models.bert import EncoderConfig, encoder, post_norm_block
from chitu.models.builder import Builder
from chitu.models.registry import family

_BUCKETS = 32  # half for the keys before a query, and half for those after it
_EXACT, _FAR = 8, 128  # between these distances, buckets widen geometrically


class MPNetConfig(EncoderConfig, frozen=True, kw_only=True):
    names = replace(
        EncoderConfig.names,
        attention=AttentionNames(qkv=("q", "k", "v"), out="o"),
        mixer_norm="attention.LayerNorm",
    )

    relative_attention_num_buckets: Literal[32] = 32

    @property
    def first_position(self) -> int:
        return 2


@family(MPNetConfig, "mpnet")
def mpnet(config: MPNetConfig, build: Builder) -> Decoder:
    bias = build.root.vector(
        "encoder.relative_attention_bias.weight",
        _BUCKETS,
        config.num_attention_heads,
        prepare=partial(_by_distance, config.max_position_embeddings),
    )
    block = post_norm_block(build, "attention.attn", "", bias=True, position_bias=bias)
    return encoder(build, block, ("classifier.dense", "classifier.out_proj"), segments=0)


def _by_distance(longest: int, by_bucket: Tensor) -> Tensor:
    """[buckets, heads] to [heads, 2 × longest + 1]."""
    offsets = torch.arange(-longest, longest + 1)
    distances = offsets.abs()
    growth = (distances.clamp(min=_EXACT) / _EXACT).log() / math.log(_FAR / _EXACT)
    wide = (_EXACT + (growth * (_BUCKETS // 2 - _EXACT)).long()).clamp(max=_BUCKETS // 2 - 1)
    buckets = torch.where(distances < _EXACT, distances, wide) + (offsets > 0) * (_BUCKETS // 2)
    return by_bucket[buckets].T
