"""OLMo 3: norms after each part, QK norm across all heads, and a window in three layers of four."""

from typing import ClassVar

from chitu.layers.attention import QKV
from chitu.layers.blocks import Block, Mixer, SandwichBlock
from chitu.layers.norm import ShardedRMSNorm
from chitu.layers.rotary import AnyRope
from chitu.models.architecture import Architecture, Count, Json, section, split_ropes
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.gguf import POST_NORMS, pick, windowed_layers
from chitu.models.registry import family
from chitu.ops.types import Batch
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored


class Olmo3Config(Architecture, frozen=True, kw_only=True):
    defaults: ClassVar[Json] = {"rope_theta": 5e5, "rms_norm_eps": 1e-5}
    miniature_limits: ClassVar[Json] = {"sliding_window": 64}

    sliding_window: Count | None = 4096
    sliding_rope: AnyRope
    attention_bias: bool = False

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        """Where one rotary scaling is given, it is for the full layers alone."""
        theta = section(raw, "rope_parameters").get("rope_theta") or raw["rope_theta"]
        return split_ropes(raw, sliding_theta=theta)

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        if not keys.get("attention.sliding_window"):  # OLMo 2
            return {"sliding_window": None, "layer_types": ["full_attention"] * keys["block_count"]}
        ropes = {"sliding_attention": pick(keys, rope_theta="rope.freq_base_swa")}
        return {"rope_parameters": ropes} | windowed_layers(keys)

    def adapt_gguf(self, stored: Stored) -> Stored:
        return renamed(stored, POST_NORMS)


@family(Olmo3Config, "olmo3", gguf="olmo2")
def olmo3(config: Olmo3Config, build: Builder) -> Decoder:
    full_rotary, sliding_rotary = build.rotary(), build.rotary(config.sliding_rope)
    tp = build.shard("tp", config.num_kv_heads, "key-value heads, which share a norm")

    def attention(own: Parameters, sliding: bool) -> Mixer:
        q_norm, k_norm = (
            ShardedRMSNorm(
                build.ops, own.under(name), count * config.head_size, config.norm_eps, tp
            )
            for name, count in [
                ("q_norm", config.num_attention_heads),
                ("k_norm", config.num_kv_heads),
            ]
        )

        def normed(qkv: QKV, _: Batch) -> QKV:
            q, k, v = qkv
            return q_norm(q.flatten(1)).view_as(q), k_norm(k.flatten(1)).view_as(k), v

        return build.attention(
            own,
            sliding_rotary if sliding else full_rotary,
            window=config.sliding_window if sliding else None,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            edit_qkv=normed,
        )

    def block(layer: Parameters, i: int) -> Block:
        return SandwichBlock(
            pre_mixer_norm=None,
            mixer=attention(layer.under("self_attn"), config.is_sliding(i, default=i % 4 != 3)),
            post_mixer_norm=build.norm(layer.under("post_attention_layernorm")),
            pre_mlp_norm=None,
            mlp=build.mlp(layer.under("mlp")),
            post_mlp_norm=build.norm(layer.under("post_feedforward_layernorm")),
        )

    return build.decoder(block)
