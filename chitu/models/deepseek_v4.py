"""DeepSeek-V4: hyper-connections, compressed attention, and experts that a token's id may fix."""

from dataclasses import replace
from functools import partial, reduce
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from torch import Tensor

from chitu.errors import ChituError
from chitu.layers.compressed import CompressedSizes
from chitu.layers.linear import GatedMLP, Linear, gated_mlp
from chitu.layers.norm import WeightlessNorm
from chitu.layers.rotary import Positive, Rotary
from chitu.models.architecture import Architecture, Count, parse
from chitu.models.base import MTP, Decoder, FeedForward, Mixer, Stack
from chitu.models.builder import Blocks, Builder, Names, Target
from chitu.models.deepseek import index_sizes
from chitu.models.hyper import Connection, HyperStack, Streams
from chitu.ops.interface import Routing
from chitu.weights.parameters import Parameters
from chitu.weights.published import renamed

NAMES = Names(
    embedding="embed",
    layers="layers",
    mixer_norm="attn_norm",
    feed_forward_norm="ffn_norm",
    final_norm="norm",
    head="head",
)
FROM_TRANSFORMERS = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^lm_head\.": "head.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
KINDS = {"sliding_attention": 0, SPARSE: 4, HEAVY: 128}  # by the ratios that stand for them


class DeepSeekV4(Architecture, frozen=True, kw_only=True):
    has_experts: ClassVar[bool] = True
    rotates_part: ClassVar[bool] = True

    intermediate_size: Count = 1  # no layer is dense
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

    @property
    def rotary_width(self) -> int:
        part = self.rope_parameters.partial_rotary_factor
        return self.qk_rope_head_dim or int(self.head_width * part)

    @property
    def rotary_interleaved(self) -> bool:
        return True

    def hashes(self, layer: int) -> bool:
        kinds = self.mlp_layer_types or ["hash_moe"] * self.num_hash_layers
        return layer < min(len(kinds), self.num_hidden_layers) and kinds[layer] == "hash_moe"

    def attention(self, layer: int, rewind: int) -> CompressedSizes:
        kind = self.compress_ratios[layer] if layer < self.num_hidden_layers else 0
        return CompressedSizes(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            width=self.head_width,
            query_rank=self.q_lora_rank,
            out_groups=self.o_groups,
            out_rank=self.o_lora_rank,
            window=self.sliding_window,
            eps=self.rms_norm_eps,
            rewind=rewind,
            ratio={0: 0, 4: self.compress_rate_csa, 128: self.compress_rate_hca}[kind],
            index=index_sizes(self) if kind == 4 else None,
        )


def deepseek_v4(raw: dict[str, Any], target: Target) -> Decoder:
    config, near = (parse(each, DeepSeekV4) for each in _by_rope(raw))
    build, count, hidden = (
        Builder(config, target, NAMES),
        config.n_routed_experts,
        config.hidden_size,
    )
    plain = Rotary(build.ops, near.rope_parameters, config.rotary_width, interleaved=True)
    chosen, width = config.num_experts_per_tok, config.moe_intermediate_size
    routing = Routing(
        chosen=chosen,
        scoring="sqrtsoftplus",
        normalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )

    def expert(parameters: Parameters, size: int) -> GatedMLP:
        names = ("w1", "w3", "w2")
        return gated_mlp(
            build.ops, parameters, hidden, size, names=names, limit=config.swiglu_limit
        )

    def blocks(layer: Parameters, i: int) -> tuple[Mixer, FeedForward]:
        sizes, ffn, hashes = (
            config.attention(i, build.infer.rewind),
            layer.under("ffn"),
            config.hashes(i),
        )
        rotary, table = build.rotary if sizes.ratio else plain, (config.vocab_size, chosen)
        return build.compressed_attention(layer.under("attn"), rotary, sizes), build.mixture(
            ffn,
            ffn.matrix("gate", count, hidden, role="router"),
            routing,
            lambda e: expert(ffn.under(f"experts.{e}"), width),
            bias=None if hashes else ffn.vector("gate.bias", count),
            fixed=ffn.vector("gate.tid2eid", *table, choices=count) if hashes else None,
            shared=expert(ffn.under("shared_experts"), config.n_shared_experts * width),
        )

    norm = WeightlessNorm(build.ops, config.hc_mult * hidden, config.rms_norm_eps)
    streams = Streams(build.ops, config.hc_mult, norm, config.hc_eps, config.hc_sinkhorn_iters)
    predicts = build.infer.uses_mtp and bool(config.num_nextn_predict_layers)
    decoder = build.decoder(blocks, predicts=predicts)
    layers, drafts = list(map(build.under_layer, build.own_layers())), predicts and decoder.head
    if not drafts:
        build.root.leave("mtp")
    return replace(
        decoder,
        stack=_connected(streams, decoder.stack, layers, build.root),
        predictor=_predictor(build, blocks, streams) if drafts else None,
        rotaries=[build.rotary, plain],
        snapshots=True,
        adapt=partial(renamed, names=FROM_TRANSFORMERS),
    )


def _by_rope(raw: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """In the published keys: with the compressed layers' rotary settings, and with the others'."""
    for key in ("rope_parameters", "rope_scaling", "compress_rates"):
        if not isinstance(raw.get(key) or {}, dict):
            raise ChituError(f"config.json is not supported: {key} must be an object")
    ropes = raw.get("rope_parameters") or {}
    far = ropes.get("compress") or raw.get("rope_scaling") or ropes
    far = {"rope_theta": raw.get("compress_rope_theta"), "attention_factor": 1.0} | far
    near = ropes.get("main") or {"rope_type": "default", "rope_theta": raw.get("rope_theta")}
    raw = raw | {"rope_scaling": None}
    if kinds := raw.pop("layer_types", None):
        raw["compress_ratios"] = [KINDS.get(kind, kind) for kind in kinds]
    if rates := raw.get("compress_rates"):
        raw |= {"compress_rate_csa": rates.get(SPARSE), "compress_rate_hca": rates.get(HEAVY)}
    return raw | {"rope_parameters": far}, raw | {"rope_parameters": near}


def _connected(streams: Streams, stack: Stack, layers: list[Parameters], top: Parameters) -> Stack:
    if not stack.final_norm:
        for part in ("fn", "base", "scale"):
            top.leave(f"hc_head_{part}")
    return HyperStack(
        stack.ops,
        stack.layers,
        stack.final_norm,
        streams=streams.count,
        connections=[
            (Connection(streams, layer, "hc_attn"), Connection(streams, layer, "hc_ffn"))
            for layer in layers
        ],
        final_connection=Connection(streams, top, "hc_head", last=True)
        if stack.final_norm
        else None,
    )


def _predictor(build: Builder, blocks: Blocks, streams: Streams) -> MTP:
    ops, mtp, size = build.ops, build.root.under("mtp.0"), build.config.hidden_size
    embedding_norm, stream_norm = build.norm(mtp, "enorm"), build.norm(mtp, "hnorm")
    of_embedding, of_stream = (Linear(ops, mtp.matrix(n, size, size)) for n in ("e_proj", "h_proj"))

    def join(embedding: Tensor, output: Tensor) -> Tensor:
        added = of_embedding(embedding_norm(embedding))
        each = [of_stream(stream_norm(stream)) for stream in output[:, size:].split(size, 1)]
        for stream in each:
            ops.add(added, into=stream)
        return reduce(ops.concat, each)

    layer = build.layer(blocks, build.config.num_hidden_layers, mtp)
    stack = Stack(ops, [layer], build.norm(mtp, "norm"))
    return MTP(mtp.prefix, join, _connected(streams, stack, [mtp], mtp))
