"""ModernBERT: a pre-norm encoder with rotary positions, and local layers between global ones."""

from typing import ClassVar, Literal

from msgspec import field

from chitu.layers.attention import AttentionNames
from chitu.layers.blocks import Block, PreNormBlock
from chitu.layers.mlp import MLPNames
from chitu.layers.pooler import Classifier
from chitu.layers.rotary import AnyRope
from chitu.models.architecture import Count, Eps, HiddenAct, Json, ModuleNames, split_ropes
from chitu.models.base import Decoder
from chitu.models.bert import EncoderConfig
from chitu.models.builder import Builder
from chitu.models.registry import family
from chitu.weights.parameters import Parameters


class ModernBertConfig(EncoderConfig, frozen=True, kw_only=True):
    names = ModuleNames(
        embedding="model.embeddings.tok_embeddings",
        attention=AttentionNames(qkv="Wqkv", out="Wo"),
        mlp=MLPNames(gate="Wi", up="Wi", down="Wo"),
        final_norm="model.final_norm",
    )
    miniature_limits: ClassVar[Json] = {"local_attention": 64}

    norm_eps: Eps = 1e-5
    hidden_act: HiddenAct = field(default="gelu", name="hidden_activation")
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Count = 128  # both sides together
    global_attn_every_n_layers: Count = 3
    sliding_rope: AnyRope
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu", "silu"] = "gelu"
    classifier_bias: bool = False

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        theta = raw.get("global_rope_theta", 160_000.0)
        local = raw.get("local_rope_theta", 1e4) or theta
        return split_ropes({"rope_theta": theta} | raw, sliding_theta=local) | {
            "tie_word_embeddings": False  # its head is never read
        }

    @property
    def norms_have_bias(self) -> bool:
        return self.norm_bias


@family(ModernBertConfig, "modernbert")
def modernbert(config: ModernBertConfig, build: Builder) -> Decoder:
    global_rotary, local_rotary = build.rotary(), build.rotary(config.sliding_rope)
    root, bias, reach = build.root, config.attention_bias, config.local_attention // 2 + 1

    def block(layer: Parameters, i: int) -> Block:
        local = config.is_sliding(i, default=i % config.global_attn_every_n_layers != 0)
        rotary, window = (local_rotary, reach) if local else (global_rotary, None)
        return PreNormBlock(
            build.norm(layer.under("attn_norm")) if i else None,
            build.attention(
                layer.under("attn"), rotary, window=window, qkv_bias=bias, out_bias=bias
            ),
            build.norm(layer.under("mlp_norm")),
            build.mlp(layer.under("mlp"), bias=config.mlp_bias),
        )

    def classifier() -> Classifier:
        activation = {"gelu": "GELU", "silu": "SiLU"}[config.classifier_activation]
        size, norm = config.hidden_size, build.norm(root.under("head.norm"))
        dense = build.projection("head.dense", size, activation, bias=config.classifier_bias)
        return Classifier(
            config.classifier_pooling, [dense, norm, build.projection("classifier", 1)]
        )

    for unused in ("head", "decoder", "classifier"):
        root.leave(unused)
    norm = build.norm(root.under("model.embeddings.norm"))
    return build.decoder(block, classifier=classifier, embedding_norm=norm)
