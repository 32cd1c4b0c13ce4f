"""Qwen3-Next: Qwen3.5's forerunner, whose delta nets have their projections by key head."""

from typing import ClassVar, Literal

import msgspec
import torch

from chitu.layers.blocks import FeedForward
from chitu.models.architecture import Count, Json, ModuleNames
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import has
from chitu.models.qwen3_5 import Qwen35MoeConfig, hybrid_decoder
from chitu.models.registry import family
from chitu.weights.loader import renamed, unstacked
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored


class Qwen3NextConfig(Qwen35MoeConfig, frozen=True, kw_only=True):
    names = ModuleNames()
    defaults: ClassVar[Json] = {"partial_rotary_factor": 0.25, "full_attention_interval": 4}

    head_dim: Count | None = 256
    fused_qkvz: bool = True
    mtp_num_hidden_layers: Literal[0, 1] = 1  # published checkpoints have it, and don't say so
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] | None = None

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        keys = ("num_hidden_layers", "full_attention_interval")
        count, interval = msgspec.convert(
            {key: raw.get(key) for key in keys}, dict[str, Count]
        ).values()
        kinds = [
            "linear_attention" if (i + 1) % interval else "full_attention" for i in range(count)
        ]
        return raw | {"layer_types": raw.get("layer_types") or kinds}

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        """Only older files have q, k, v and z in one matrix."""
        return super().from_gguf(keys, tensors) | {"fused_qkvz": has(tensors, "ssm_in.")}

    def adapt_gguf(self, stored: Stored) -> Stored:
        names = {r"ssm_in\.": "linear_attn.in_proj_qkvz.", "ssm_ba": "linear_attn.in_proj_ba"}
        return self.adapt(self.restored(renamed(stored, names)))

    def adapt(self, stored: Stored) -> Stored:
        """in_proj_ba has each key head's b and then its a."""
        result = unstacked(stored)
        for name in [name for name in stored if ".in_proj_ba." in name]:
            both, rows = result.pop(name), torch.arange(2 * self.linear_num_value_heads)
            halves = rows.view(self.linear_num_key_heads, 2, -1).unbind(1)
            for part, own in zip("ba", halves, strict=True):
                by_row = both.shape[:1] == rows.shape  # unlike a whole matrix's scale
                half = both.take_rows(own.flatten()) if by_row else both
                result[name.replace("_ba.", f"_{part}.")] = half
        return result


@family(Qwen3NextConfig, "qwen3_next", gguf="qwen3next")
def qwen3_next(config: Qwen3NextConfig, build: Builder) -> Decoder:
    def feed_forward(mlp: Parameters, i: int) -> FeedForward:
        if i in (config.mlp_only_layers or ()) or (i + 1) % config.decoder_sparse_step:
            return build.mlp(mlp)
        return config.moe(build, mlp, normalize=config.norm_topk_prob)

    return hybrid_decoder(config, build, feed_forward, config.adapt)
