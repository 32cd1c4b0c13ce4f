"""Nomic BERT: BERT with rotary positions, a gated MLP and no biases."""

from typing import ClassVar, Literal

from chitu.layers.attention import AttentionNames
from chitu.layers.mlp import MLPNames
from chitu.models.architecture import Count, HiddenAct, Json, ModuleNames
from chitu.models.base import Decoder
from chitu.models.bert import EncoderConfig, encoder, post_norm_block
from chitu.models.builder import Builder
from chitu.models.registry import family

_FIRST_KEYS = {  # of the checkpoints that came with code of their own
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "max_trained_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}


class NomicBertConfig(EncoderConfig, frozen=True, kw_only=True):
    names = ModuleNames(
        embedding="embeddings.word_embeddings",
        layers="encoder.layers",
        attention=AttentionNames(qkv="Wqkv", out="out_proj"),
        mixer_norm="norm1",
        mlp=MLPNames(gate="fc12", up="fc11", down="fc2"),
        mlp_norm="norm2",
        final_norm=None,
    )
    unsupported: ClassVar[tuple[str, ...]] = (
        *("prenorm", "causal", "use_rms_norm", "parallel_block", "rotary_emb_interleaved"),
        *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "moe_every_n_layers"),
    )

    max_position_embeddings: Count = 2048
    hidden_act: HiddenAct = "silu"
    type_vocab_size: Count = 2
    activation_function: Literal["swiglu"] = "swiglu"
    rotary_emb_fraction: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotary_emb_fraction != 1:
            raise ValueError("rotary_emb_fraction must be 1")

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        first = {key: raw[old] for key, old in _FIRST_KEYS.items() if raw.get(old)}
        return {"rope_theta": 1000.0} | first | raw


@family(NomicBertConfig, "nomic_bert")
def nomic_bert(config: NomicBertConfig, build: Builder) -> Decoder:
    block = post_norm_block(build, "attn", "mlp", bias=False, rotary=build.rotary())
    head, names = ("pooler.dense", "classifier"), {r"^emb_ln\.": "embeddings.LayerNorm."}
    return encoder(build, block, head, config.type_vocab_size, names=names)
