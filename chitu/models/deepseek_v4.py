"""DeepSeek-V4: hyper-connections, compressed attention, and hash routing in the first layers.

The residual is `hc_mult` streams. A hyper-connection mixes them into a sublayer's input, and mixes
the sublayer's output back into them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta
from torch import Tensor

from chitu.layers.blocks import Block, FeedForward, Mixer, Residual
from chitu.layers.compressed import CompressedAttention, CompressedAttentionConfig
from chitu.layers.linear import Linear
from chitu.layers.mla import IndexerConfig
from chitu.layers.mlp import MLPNames
from chitu.layers.norm import Norm, WeightlessNorm
from chitu.layers.rotary import AnyRope, Positive
from chitu.models.architecture import (
    Architecture,
    Count,
    Json,
    ModuleNames,
    section,
)
from chitu.models.base import MTP, Decoder, LayerStack
from chitu.models.builder import Builder
from chitu.models.deepseek import GGUF_KEYS
from chitu.models.gguf import pick
from chitu.models.registry import family
from chitu.ops.reference import Ops
from chitu.ops.types import Batch, Routing
from chitu.weights.formats.gguf import widened
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_FROM_TRANSFORMERS = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}
_FROM_GGUF = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "^output_hc_": "hc_head_",
    "attn_sinks": "attn.attn_sink",
    "attn_q_a_norm": "attn.q_norm",
    "attn_kv_a_norm": "attn.kv_norm",
    r"indexer\.attn_q_b": "attn.indexer.wq_b",
    r"indexer\.proj": "attn.indexer.weights_proj",
    "indexer_compressor": "attn.indexer.compressor",
    "attn_compressor": "attn.compressor",
    "compressor_(kv|gate)": r"compressor.w\1",
    "compressor_": "compressor.",
    "attn_(q_a|q_b|kv)": r"attn.w\1",
    "attn_output_": "attn.wo_",
    "exp_probs_b": "ffn.gate",
    "ffn_gate_tid2eid": "ffn.gate.tid2eid",
    r"\.mlp\.": ".ffn.",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    r"shared_head\.norm": "norm",
    r"(_fn|_base|_scale|_sink|\.ape|\.tid2eid)\.weight$": r"\1",
}
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RATIOS = {"sliding_attention": 0, _SPARSE: 4, _HEAVY: 128}  # what stands for each layer type


class DeepSeekV4Config(Architecture, frozen=True, kw_only=True):
    names = ModuleNames(
        embedding="embed",
        layers="layers",
        mlp=MLPNames("w1", "w3", "w2"),
        final_norm="norm",
        head="head",
    )
    miniature_limits: ClassVar[Json] = {
        "q_lora_rank": 128,
        "qk_rope_head_dim": 16,
        "o_groups": 8,
        "o_lora_rank": 32,
        "sliding_window": 64,
        "index_n_heads": 32,
        "index_head_dim": 32,
        "index_topk": 32,
        "moe_intermediate_size": 256,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
        "num_hash_layers": 1,
    }
    has_experts = True
    partial_rotary = True

    intermediate_size: Count = 1  # no layer is dense
    sliding_rope: AnyRope  # rope_parameters is that of the compressed layers
    q_lora_rank: Count
    qk_rope_head_dim: Count | None = None
    o_groups: Count
    o_lora_rank: Count
    sliding_window: Count
    compress_ratios: list[Literal[0, 4, 128]]
    compress_rate_csa: Count = 4
    compress_rate_hca: Count = 128
    index_n_heads: Count
    index_head_dim: Count
    index_topk: Count

    hc_mult: Annotated[int, Meta(ge=2)]
    hc_eps: Positive = 1e-6
    hc_sinkhorn_iters: Count = 20

    moe_intermediate_size: Count
    n_routed_experts: Count
    n_shared_experts: Count
    num_experts_per_tok: Count
    num_hash_layers: int = 0
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    routed_scaling_factor: float
    norm_topk_prob: bool = True
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    swiglu_limit: Positive
    num_nextn_predict_layers: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.compress_ratios) < self.num_hidden_layers:
            raise ValueError("compress_ratios must have an entry for each layer")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("num_attention_heads is not a multiple of o_groups")

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        """transformers saves other keys than DeepSeek published."""
        ropes = section(raw, "rope_parameters")
        compressed = section(ropes, "compress") or section(raw, "rope_scaling") or ropes
        unscaled = {"rope_theta": raw.get("compress_rope_theta"), "attention_factor": 1.0}
        sliding = {"rope_type": "default", "rope_theta": raw.get("rope_theta", 1e4)}
        raw = raw | {
            "rope_scaling": None,
            "rope_parameters": unscaled | compressed,
            "sliding_rope": sliding | section(ropes, "main"),
        }
        if kinds := raw.pop("layer_types", None):
            raw["compress_ratios"] = [_RATIOS.get(kind, kind) for kind in kinds]
        if rates := section(raw, "compress_rates"):
            raw |= {"compress_rate_csa": rates.get(_SPARSE), "compress_rate_hca": rates.get(_HEAVY)}
        return raw

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = pick(
            keys,
            **GGUF_KEYS,
            o_groups="attention.output_group_count",
            o_lora_rank="attention.output_lora_rank",
            compress_ratios="attention.compress_ratios",
            compress_rope_theta="attention.compress_rope_freq_base",
            hc_mult="hyper_connection.count",
            hc_eps="hyper_connection.epsilon",
            hc_sinkhorn_iters="hyper_connection.sinkhorn_iterations",
            num_hash_layers="hash_layer_count",
            norm_topk_prob="expert_weights_norm",
        )
        return own | {"swiglu_limit": keys["swiglu_clamp_exp"][0], "num_nextn_predict_layers": 0}

    def adapt_gguf(self, stored: Stored) -> Stored:
        stored = renamed(stored, _FROM_GGUF | _FROM_TRANSFORMERS)
        stored |= {n: widened(t) for n, t in stored.items() if not n.endswith(".weight")}
        # The MTP layer comes in a file of its own, as one more block.
        last = f"layers.{self.num_hidden_layers}"
        if joined := stored.pop(f"{last}.eh_proj.weight", None):
            for name, half in zip("eh", torch.arange(joined.shape[1]).chunk(2), strict=True):
                stored[f"{last}.{name}_proj.weight"] = joined.take_columns(half)
            return renamed(stored, {rf"^{last}\.": "mtp.0.", "^hc_head": "mtp.0.hc_head"})
        return stored

    def is_hashed(self, layer: int) -> bool:
        kinds = self.mlp_layer_types or ["hash_moe"] * self.num_hash_layers
        return layer < min(len(kinds), self.num_hidden_layers) and kinds[layer] == "hash_moe"

    def attention(self, layer: int, rewind: int) -> CompressedAttentionConfig:
        kind = self.compress_ratios[layer] if layer < self.num_hidden_layers else 0
        indexer = IndexerConfig(
            hidden_size=self.hidden_size,
            q_lora_rank=self.q_lora_rank,
            num_heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            topk=self.index_topk,
        )
        return CompressedAttentionConfig(
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            head_dim=self.head_size,
            q_lora_rank=self.q_lora_rank,
            o_groups=self.o_groups,
            o_lora_rank=self.o_lora_rank,
            window=self.sliding_window,
            eps=self.norm_eps,
            rewind=rewind,
            ratio={0: 0, 4: self.compress_rate_csa, 128: self.compress_rate_hca}[kind],
            indexer=indexer if kind == 4 else None,
        )


class _HyperConnection:
    def __init__(
        self, config: DeepSeekV4Config, norm: WeightlessNorm, parameters: Parameters, name: str
    ) -> None:
        """`norm` is over all streams together. hc_head has no sublayer, and only merges them."""
        self.ops, self.config, self.norm = norm.ops, config, norm
        n, is_head = config.hc_mult, name == "hc_head"
        count = n if is_head else n * (2 + n)
        matrix = parameters.bare_matrix(f"{name}_fn", count, n * config.hidden_size, "float32")
        self.logits = Linear(self.ops, matrix)
        self.scale = parameters.vector(f"{name}_scale", 1 if is_head else 3)
        self.base = parameters.vector(f"{name}_base", count)

    def __call__(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """A sublayer's input, and the weights that mix its output back in.

        streams: [tokens, hc_mult, hidden_size].
        """
        c, logits = self.config, self.logits(self.norm(streams.flatten(1)))
        weights = self.ops.hyper_connection(
            logits, self.scale.value, self.base.value, c.hc_mult, c.hc_eps, c.hc_sinkhorn_iters
        )
        return self.ops.mix(streams, weights[:, :1])[:, 0], weights[:, 1:]


@dataclass(frozen=True, kw_only=True)
class _HyperBlock:
    ops: Ops
    hc_mult: int
    mixer_connection: _HyperConnection
    mixer_norm: Norm
    mixer: Mixer
    mlp_connection: _HyperConnection
    mlp_norm: Norm
    mlp: FeedForward

    def __call__(self, h: Residual, batch: Batch) -> None:
        streams = h.value().unflatten(1, (self.hc_mult, -1))
        x, weights = self.mixer_connection(streams)
        streams = self.ops.mix(streams, weights, self.mixer(self.mixer_norm(x), batch))
        x, weights = self.mlp_connection(streams)
        h.replace(self.ops.mix(streams, weights, self.mlp(self.mlp_norm(x), batch)).flatten(1))


@dataclass(frozen=True)
class _HyperStack(LayerStack):
    """The last stage outputs the hidden state and then the streams, which the MTP layer takes."""

    hc_mult: int
    head: _HyperConnection | None

    def input(self, embedding: Tensor) -> Tensor:
        return reduce(self.ops.concat, [embedding] * self.hc_mult)

    def output(self, h: Residual) -> Tensor:
        if not (self.final_norm and self.head):
            return h.value()
        merged, _ = self.head(h.value().unflatten(1, (self.hc_mult, -1)))
        return self.ops.concat(self.final_norm(merged), h.value())

    @property
    def output_width(self) -> int:
        return self.width + self.width // self.hc_mult if self.final_norm else self.width


@family(DeepSeekV4Config, "deepseek_v4", gguf="deepseek4")
def deepseek_v4(config: DeepSeekV4Config, build: Builder) -> Decoder:
    ops, root, width = build.ops, build.root, config.hc_mult * config.hidden_size
    connection = partial(_HyperConnection, config, WeightlessNorm(ops, width, config.norm_eps))
    compressed_rotary = build.rotary(width=config.qk_rope_head_dim, interleaved=True)
    rotary = build.rotary(config.sliding_rope, width=compressed_rotary.width, interleaved=True)

    def attention(own: Parameters, i: int) -> Mixer:
        sizes = config.attention(i, build.infer.rewind)
        tp = build.shard("tp", config.o_groups, "groups of attention heads")
        return CompressedAttention(
            ops, own, compressed_rotary if sizes.ratio else rotary, tp, sizes
        )

    def block(layer: Parameters, i: int) -> Block:
        return _HyperBlock(
            ops=ops,
            hc_mult=config.hc_mult,
            mixer_connection=connection(layer, "hc_attn"),
            mixer_norm=build.norm(layer.under("attn_norm")),
            mixer=attention(layer.under("attn"), i),
            mlp_connection=connection(layer, "hc_ffn"),
            mlp_norm=build.norm(layer.under("ffn_norm")),
            mlp=_moe(config, build, layer.under("ffn"), config.is_hashed(i)),
        )

    def stack(top: Parameters, layers: Sequence[Block], norm: Norm | None) -> LayerStack:
        head = connection(top, "hc_head") if norm else None
        return _HyperStack(ops, layers, norm, width, config.hc_mult, head)

    uses_mtp = build.infer.uses_mtp and bool(
        config.num_nextn_predict_layers or build.infer.mtp_path
    )
    adapt = partial(renamed, names=_FROM_TRANSFORMERS)
    decoder = build.decoder(block, mtp=uses_mtp, snapshots=True, adapt=adapt)
    decoder = replace(decoder, stack=stack(root, decoder.stack.layers, decoder.stack.final_norm))
    if not build.is_last_stage:
        for part in ("fn", "base", "scale"):
            root.leave(f"hc_head_{part}")
    if not (uses_mtp and build.is_last_stage):
        root.leave("mtp")
        return decoder
    mtp = root.under("mtp.0")
    mtp_stack = stack(mtp, [block(mtp, config.num_hidden_layers)], build.norm(mtp.under("norm")))
    return replace(decoder, mtp=MTP(mtp.prefix, _mtp_projection(build, mtp), mtp_stack))


def _moe(config: DeepSeekV4Config, build: Builder, ffn: Parameters, hashed: bool) -> FeedForward:
    count, size, limit = config.n_routed_experts, config.moe_intermediate_size, config.swiglu_limit
    routing = Routing(
        chosen=config.num_experts_per_tok,
        scoring="sqrtsoftplus",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    table_shape = (config.vocab_size, config.num_experts_per_tok)
    return build.moe(
        ffn,
        count,
        size,
        routing,
        expert=partial(build.expert, limit=limit),
        bias=None if hashed else ffn.vector("gate.bias", count),
        hash_table=ffn.vector("gate.tid2eid", *table_shape, choices=count) if hashed else None,
        shared=build.expert(
            ffn.under("shared_experts"), config.n_shared_experts * size, limit=limit
        ),
    )


def _mtp_projection(build: Builder, mtp: Parameters) -> Callable[[Tensor, Tensor], Tensor]:
    """Each stream becomes h_proj(hnorm(stream)) + e_proj(enorm(embedding))."""
    ops, size = build.ops, build.config.hidden_size
    enorm, hnorm = build.norm(mtp.under("enorm")), build.norm(mtp.under("hnorm"))
    e_proj, h_proj = (Linear(ops, mtp.matrix(name, size, size)) for name in ("e_proj", "h_proj"))

    def project(embedding: Tensor, output: Tensor) -> Tensor:
        added = e_proj(enorm(embedding))
        streams = [h_proj(hnorm(stream)) for stream in output[:, size:].split(size, 1)]
        for stream in streams:
            ops.add(added, into=stream)
        return reduce(ops.concat, streams)

    return project
