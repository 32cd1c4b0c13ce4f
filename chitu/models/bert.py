"""BERT and RoBERTa: encoders with learned positions, and a LayerNorm after each addition."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal

from msgspec import field

from chitu.distributed.group import Group
from chitu.layers.attention import AttentionNames
from chitu.layers.blocks import Block, PostNormBlock
from chitu.layers.linear import Embedding
from chitu.layers.mlp import MLPNames
from chitu.layers.pooler import Classifier
from chitu.layers.rotary import Rotary
from chitu.models.architecture import Architecture, Count, Eps, HiddenAct, ModuleNames
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.registry import family
from chitu.weights.loader import renamed
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored

_OLDER_NAMES = {
    r"^(bert|roberta|mpnet|nomic_bert)\.": "",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}


class EncoderConfig(Architecture, frozen=True, kw_only=True):
    """What BERT's relatives share."""

    names: ClassVar[ModuleNames] = ModuleNames(
        embedding="embeddings.word_embeddings",
        position_embedding="embeddings.position_embeddings",
        layers="encoder.layer",
        attention=AttentionNames(qkv=("self.query", "self.key", "self.value"), out="output.dense"),
        mixer_norm="attention.output.LayerNorm",
        mlp=MLPNames(gate=None, up="intermediate.dense", down="output.dense"),
        mlp_norm="output.LayerNorm",
        final_norm=None,
    )
    unsupported: ClassVar[tuple[str, ...]] = ("is_decoder", "add_cross_attention")
    norm_type = "layer"

    norm_eps: Eps = field(default=1e-12, name="layer_norm_eps")
    hidden_act: HiddenAct = "gelu"

    @property
    def is_encoder(self) -> bool:
        return True


class BertConfig(EncoderConfig, frozen=True, kw_only=True):
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    pad_token_id: int = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


@family(BertConfig, "bert")
def bert(config: BertConfig, build: Builder) -> Decoder:
    block = post_norm_block(build, "attention", "", bias=True)
    return encoder(build, block, ("pooler.dense", "classifier"), config.type_vocab_size)


@family(RobertaConfig, "roberta", "xlm-roberta")
def roberta(config: RobertaConfig, build: Builder) -> Decoder:
    block = post_norm_block(build, "attention", "", bias=True)
    head = ("classifier.dense", "classifier.out_proj")
    return encoder(build, block, head, config.type_vocab_size, pairs=False)


def post_norm_block(
    build: Builder,
    attention: str,
    mlp: str,
    *,
    bias: bool,
    rotary: Rotary | None = None,
    **options: Any,
) -> Callable[[Parameters, int], Block]:
    """`attention` and `mlp` name a layer's modules, and `options` are Attention's."""

    def block(layer: Parameters, _: int) -> Block:
        own = layer.under(attention)
        return PostNormBlock(
            build.attention(own, rotary, qkv_bias=bias, out_bias=bias, **options),
            build.norm(layer.under(build.names.mixer_norm)),
            build.mlp(layer.under(mlp) if mlp else layer, bias=bias),
            build.norm(layer.under(build.names.mlp_norm)),
        )

    return block


def encoder(
    build: Builder,
    block: Callable[[Parameters, int], Block],
    head: tuple[str, str],
    segments: int,
    *,
    pairs: bool = True,
    names: dict[str, str] | None = None,
) -> Decoder:
    """`head` names a classifier's two layers. Without `pairs`, all tokens have the first segment.

    `names` renames the checkpoint's tensors.
    """
    root, size, embedding = build.root, build.config.hidden_size, None
    if segments:
        table = root.matrix("embeddings.token_type_embeddings", segments, size, role="float32")
        embedding = Embedding(build.ops, table, segments, Group())

    def classifier() -> Classifier:
        return Classifier(
            "cls", [build.projection(head[0], size, "Tanh"), build.projection(head[1], 1)]
        )

    for unused in ("pooler", "classifier", "cls"):
        root.leave(unused)
    return build.decoder(
        block,
        classifier=classifier,
        segment_embedding=embedding,
        has_pairs=pairs and segments > 1,
        embedding_norm=build.norm(root.under("embeddings.LayerNorm")),
        adapt=partial(_without_buffers, _OLDER_NAMES | (names or {})),
    )


def _without_buffers(names: dict[str, str], stored: Stored) -> Stored:
    buffers = ("embeddings.position_ids", "embeddings.token_type_ids")
    return {name: each for name, each in renamed(stored, names).items() if name not in buffers}
