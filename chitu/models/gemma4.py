"""Gemma 4's language model: per-layer embeddings, shared KV, keys as values, and experts."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal, Self

import msgspec
import torch
from torch import Tensor

from chitu.layers.attention import QKV, Attention, SharedKVAttention
from chitu.layers.blocks import Block, FeedForward, Mixer, Residual, SandwichBlock
from chitu.layers.linear import Embedding, Linear
from chitu.layers.moe import FusedMoE
from chitu.layers.norm import Norm, RMSNorm, WeightlessNorm
from chitu.layers.rotary import AnyRope
from chitu.models.architecture import Count, Json, section, split_ropes
from chitu.models.base import Decoder, LayerStack, language_model_only
from chitu.models.builder import Builder
from chitu.models.gemma import GGUF_NORMS, GemmaConfig, sandwich
from chitu.models.gguf import pick, windowed_layers
from chitu.models.registry import family
from chitu.ops.reference import Ops
from chitu.ops.types import Activation, Batch, Routing
from chitu.weights.loader import renamed, unstacked
from chitu.weights.parameters import MatrixParameter, Parameters, VectorParameter
from chitu.weights.tensors import Stored, StoredTensor

_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_FROM_GGUF = GGUF_NORMS | {
    "pre_ffw_norm": "pre_feedforward_layernorm",
    r"layer_output_scale\.weight": "layer_scalar",
    "^per_layer_token_embd": "model.embed_tokens_per_layer",
    "^per_layer_model_proj": "model.per_layer_model_projection",
    "^per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    r"\.proj\.": ".per_layer_projection.",
    "post_norm": "post_per_layer_input_norm",
    r"mlp\.gate\.weight": "router.proj.weight",
    r"mlp\.gate\.scale": "router.scale",
    r"mlp\.experts": "experts",
}


class Gemma4Config(GemmaConfig, frozen=True, kw_only=True):
    defaults = GemmaConfig.defaults | {"rope_parameters": {"full_attention": _FULL_ROPE}}
    miniature_limits: ClassVar[Json] = {
        "sliding_window": 64,
        "global_head_dim": 64,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 320,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 256,
    }
    unsupported = ("attention_bias",)
    partial_rotary = True
    norm_type = "rms"

    vocab_size: Count = 262144
    sliding_window: Count = 512
    sliding_rope: AnyRope
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    attention_k_eq_v: bool = False  # in the global layers
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False  # in those that share
    hidden_size_per_layer_input: int | None = 256
    vocab_size_per_layer_input: Count = 262144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.enable_moe_block and not (
            self.num_experts and self.top_k_experts and self.moe_intermediate_size
        ):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        if any(self.kv_source(i) < 0 for i in range(self.num_hidden_layers)):
            raise ValueError("num_kv_shared_layers leaves a layer no earlier one of its kind")

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        if not raw.get("attention_k_eq_v"):
            raw = raw | {"num_global_key_value_heads": None}
        # transformers saves the global layers' sizes for each of them.
        sizes = list(msgspec.convert(section(raw, "per_layer_config"), dict[str, Json]).values())
        names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
        if any(each != sizes[0] or each.keys() - names for each in sizes):
            raise msgspec.ValidationError("per_layer_config may only size all global heads alike")
        if "per_layer_config" in raw:
            own = {"head_dim": raw.get("head_dim", 256)} | (sizes[0] if sizes else {})
            raw = raw | {names[key]: value for key, value in own.items()}
        return split_ropes(raw, sliding_theta=1e4)

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        own = pick(
            keys,
            final_logit_softcapping="final_logit_softcapping",
            num_kv_shared_layers="attention.shared_kv_layers",
            num_experts="expert_count",
            top_k_experts="expert_used_count",
        )
        local = keys["attention.sliding_window_pattern"]
        if not isinstance(local, list) or all(local) or not any(local):
            raise msgspec.ValidationError("sliding_window_pattern must list layers of both kinds")
        heads, sizes = (
            value if isinstance(value := keys[key], list) else [value] * len(local)
            for key in ("attention.head_count_kv", "feed_forward_length")
        )
        if table := tensors.get("per_layer_token_embd.weight"):
            own["vocab_size_per_layer_input"] = table[1]
        full = local.index(False)
        return (own | windowed_layers(keys)) | {
            "head_dim": keys["attention.key_length_swa"],
            "global_head_dim": keys["attention.key_length"],
            "num_key_value_heads": heads[local.index(True)],
            "num_global_key_value_heads": heads[full],
            "attention_k_eq_v": f"model.layers.{full}.self_attn.v_proj.weight" not in tensors,
            "intermediate_size": sizes[0],
            "use_double_wide_mlp": sizes[-1] != sizes[0],
            "hidden_size_per_layer_input": keys["embedding_length_per_layer_input"],
            "enable_moe_block": bool(keys.get("expert_count")),
            # The pairs of a global head that stand still have huge divisors in rope_freqs.
            "rope_parameters": {
                "full_attention": {"rope_theta": keys["rope.freq_base"]},
                "sliding_attention": pick(keys, rope_theta="rope.freq_base_swa"),
            },
        }

    def adapt_gguf(self, stored: Stored) -> Stored:
        """Its norms are as trained. The router's scale for each expert is with that expert."""
        stored, scales = renamed(stored, _FROM_GGUF), dict[str, list[StoredTensor]]()
        for name in list(stored):
            if found := re.fullmatch(r"(.*)\.experts\.\d+\.down_proj\.scale", name):
                scales.setdefault(found[1], []).append(stored.pop(name))
        return stored | {f"{k}.router.per_expert_scale": _joined(v) for k, v in scales.items()}

    def miniature(self) -> Self:
        """Its last layers may share, and so need an earlier one of each kind."""
        kinds = ["sliding_attention", "full_attention"] * 4
        small = GemmaConfig.miniature(msgspec.structs.replace(self, num_kv_shared_layers=0))
        shared = min(self.num_kv_shared_layers, 2)
        return msgspec.structs.replace(small, layer_types=kinds, num_kv_shared_layers=shared)

    @property
    def is_moe(self) -> bool:
        return self.enable_moe_block

    @property
    def unparted_layers(self) -> int:
        layers = range(self.num_hidden_layers)
        return len(layers) - min(
            (s for i in layers if (s := self.kv_source(i)) < i), default=layers[-1]
        )

    def is_local(self, layer: int) -> bool:
        return self.is_sliding(layer, default=layer % 6 != 5) and layer < self.num_hidden_layers - 1

    def kv_source(self, layer: int) -> int:
        """The layer whose keys and values this one attends to: its own, or the last of its kind."""
        if layer < (first := self.num_hidden_layers - self.num_kv_shared_layers):
            return layer
        return max(
            (i for i in range(first) if self.is_local(i) == self.is_local(layer)), default=-1
        )


@dataclass(frozen=True)
class _MLPAndExperts:
    """Both take the residual stream, through norms of their own, and so does the router."""

    parts: tuple[FeedForward, FusedMoE]
    pre_norms: list[Norm]
    post_norms: list[Norm]
    router_norm: Norm

    @property
    def working_width(self) -> int:
        return sum(part.working_width for part in self.parts)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (mlp, moe), pre, post = self.parts, self.pre_norms, self.post_norms
        y = post[0](mlp(pre[0](x), batch))
        moe.ops.add(post[1](moe(pre[1](x), batch, router_input=self.router_norm(x))), into=y)
        return y


class _Residual(Residual):
    whole: Tensor  # [the stream | the token's embedding], which goes on to the next stage
    per_layer: Tensor  # [tokens, layers of this stage, width]


@dataclass(frozen=True)
class _PerLayerInput:
    """The part of a block that adds the token's embedding for that layer, through a gate."""

    index: int  # among the layers of this stage
    gate: MatrixParameter
    activation: Activation
    projection: Linear
    norm: Norm

    def __call__(self, ops: Ops, h: Residual) -> None:
        assert isinstance(h, _Residual)
        x = ops.linear(h.value(), [self.gate.value], self.activation)
        ops.apply_gate(x, h.per_layer[:, self.index])
        h.add(self.norm(self.projection(x)))


@dataclass(frozen=True)
class _Block:
    ops: Ops
    sandwich: Block
    per_layer_input: _PerLayerInput | None
    scalar: VectorParameter

    @property
    def mixer(self) -> Mixer | None:
        return self.sandwich.mixer

    @property
    def mlp(self) -> FeedForward | None:
        return self.sandwich.mlp

    def __call__(self, h: Residual, batch: Batch) -> None:
        self.sandwich(h, batch)
        if self.per_layer_input:
            self.per_layer_input(self.ops, h)
        self.ops.apply_gate(x := h.value(), self.scalar.value.expand(len(x), 1))


@dataclass(frozen=True)
class _PerLayerStack(LayerStack):
    """Each stage makes the inputs of its own layers: (norm(projection(embedding)) + table) / √2."""

    table: Embedding
    projection: Linear
    norm: RMSNorm

    def input(self, embedding: Tensor) -> Tensor:
        return self.ops.concat(embedding, embedding)

    def residual(self, stream: Tensor, batch: Batch) -> Residual:
        (own, embedding), layers = stream.chunk(2, 1), len(self.layers)
        h = _Residual(self.ops, own)
        h.whole = stream
        h.per_layer = self.norm(self.projection(embedding).unflatten(1, (layers, -1)))
        looked_up = self.table(batch.tokens, (h.per_layer.shape[2] / 2) ** 0.5)
        self.ops.add(looked_up, into=h.per_layer.flatten(1))
        return h

    def output(self, h: Residual) -> Tensor:
        assert isinstance(h, _Residual)
        return h.normed(self.final_norm) if self.final_norm else h.whole

    @property
    def output_width(self) -> int:
        return self.width // 2 if self.final_norm else self.width

    @property
    def working_width(self) -> int:
        return super().working_width + 3 * self.table.table.shape[1]


@family(Gemma4Config, "gemma4_text", "gemma4", gguf="gemma4")
def gemma4(config: Gemma4Config, build: Builder) -> Decoder:
    ops, hidden, width = build.ops, config.hidden_size, config.hidden_size_per_layer_input
    rotaries = {
        True: build.rotary(config.sliding_rope),
        False: build.rotary(width=config.rope_parameters.width(config.global_head_dim)),
    }
    sources: dict[int, Attention] = {}

    def attention(own: Parameters, i: int) -> Mixer:
        local = config.is_local(i)
        head_dim = config.head_size if local else config.global_head_dim
        if source := sources.get(config.kv_source(i)):
            for unused in ("k_proj", "v_proj", "k_norm"):
                own.leave(unused)
            sizes = {"hidden_size": hidden, "num_heads": config.num_attention_heads}
            return SharedKVAttention(
                own, source, **sizes, q_norm=build.norm(own.under("q_norm"), head_dim)
            )
        sources[i] = build.attention(
            own,
            rotaries[local],
            head_dim=head_dim,
            num_kv_heads=None if local else config.num_global_key_value_heads,
            window=config.sliding_window if local else None,
            scale=1.0,
            qk_norm=build.norm,
            value_is_key=config.attention_k_eq_v and not local,
            edit_qkv=partial(_norm_values, WeightlessNorm(ops, head_dim, config.norm_eps)),
        )
        return sources[i]

    def block(layer: Parameters, i: int) -> Block:
        double = config.use_double_wide_mlp and config.kv_source(i) < i
        mlp = build.mlp(layer.under("mlp"), config.intermediate_size * (1 + double))
        main = sandwich(build, layer, attention(layer.under("self_attn"), i), mlp)
        if config.enable_moe_block:
            main = replace(main, pre_mlp_norm=None, mlp=_with_experts(config, build, layer, main))
        per_layer = None
        if width:
            per_layer = _PerLayerInput(
                i - build.own_layers.start,
                layer.matrix("per_layer_input_gate", width, hidden),
                config.activation,
                Linear(ops, layer.matrix("per_layer_projection", hidden, width)),
                build.norm(layer.under("post_per_layer_input_norm")),
            )
        return _Block(ops, main, per_layer, layer.vector("layer_scalar", 1))

    decoder = build.decoder(
        block,
        embedding_scale=hidden**0.5,
        logit_soft_cap=config.final_logit_softcapping,
        adapt=lambda stored: unstacked(language_model_only(stored)),
    )
    if not width:
        return decoder
    return replace(decoder, stack=_per_layer_stack(config, build, decoder.stack, width))


def _joined(numbers: list[StoredTensor]) -> StoredTensor:
    return StoredTensor(
        (len(numbers),),
        numbers[0].dtype,
        lambda index: torch.cat([each.read(...) for each in numbers])[index],
    )


def _norm_values(norm: WeightlessNorm, qkv: QKV, _: Batch) -> QKV:
    return qkv[0], qkv[1], norm(qkv[2])


def _with_experts(
    config: Gemma4Config, build: Builder, layer: Parameters, dense: SandwichBlock
) -> FeedForward:
    count, size, hidden = config.num_experts, config.moe_intermediate_size, config.hidden_size
    assert count and size and config.top_k_experts and dense.pre_mlp_norm
    scales = layer.vector("router.per_expert_scale", count)
    routing = Routing(chosen=config.top_k_experts)
    moe = build.moe(layer, count, size, routing, router="router.proj", expert_scales=scales)
    router = layer.under("router")
    return _MLPAndExperts(
        (dense.mlp, moe),
        [dense.pre_mlp_norm, build.norm(layer.under("pre_feedforward_layernorm_2"))],
        [build.norm(layer.under(f"post_feedforward_layernorm_{n}")) for n in (1, 2)],
        RMSNorm(build.ops, router, hidden, config.norm_eps, name="scale", gain=hidden**-0.5),
    )


def _per_layer_stack(
    config: Gemma4Config, build: Builder, stack: LayerStack, width: int
) -> LayerStack:
    ops, model, tp = build.ops, build.root.under("model"), build.ranks.group("tp")
    hidden, tokens = config.hidden_size, config.vocab_size_per_layer_input
    own = range(build.own_layers.start * width, build.own_layers.stop * width)
    total = config.num_hidden_layers * width
    table = model.matrix("embed_tokens_per_layer", tokens, total, role="table").keep_inputs(own)
    projection = model.matrix("per_layer_model_projection", total, hidden).keep_outputs(own)
    # The projection should be divided by √hidden, which only changes what the norm's eps means.
    eps = config.norm_eps * hidden
    return _PerLayerStack(
        ops,
        stack.layers,
        stack.final_norm,
        2 * hidden,
        Embedding(ops, table.keep_outputs(tp.shard(tokens)), tokens, tp),
        Linear(ops, projection),
        RMSNorm(ops, model.under("per_layer_projection_norm"), width, eps, gain=0.5**0.5),
    )
