"""config.json as typed values: the keys that all families share, and their miniature."""

from dataclasses import dataclass, field
from math import inf
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct

from chitu.checkpoint import MINIATURE_LAYERS
from chitu.layers.attention import AttentionNames
from chitu.layers.mlp import MLPNames
from chitu.layers.rotary import AnyRope
from chitu.ops.types import Activation
from chitu.weights.tensors import Stored

Json = dict[str, Any]
Count = Annotated[int, Meta(ge=1)]
Eps = Annotated[float, Meta(ge=0)]
HiddenAct = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu2"]

ACTIVATIONS: dict[HiddenAct, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """What a family's checkpoints call the modules that every model has. These are Llama's."""

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None  # where positions are learned
    layers: str = "model.layers"
    mixer_norm: str = "input_layernorm"
    attention: AttentionNames = field(default_factory=AttentionNames)
    mlp_norm: str = "post_attention_layernorm"
    mlp: MLPNames = field(default_factory=MLPNames)
    final_norm: str | None = "model.norm"
    head: str = "lm_head"


class Architecture(Struct, frozen=True, kw_only=True):
    """A family's subclass adds its keys, with the defaults that transformers gives them."""

    names: ClassVar[ModuleNames] = ModuleNames()
    defaults: ClassVar[Json] = {}  # the family's own, for keys that it inherits
    miniature_limits: ClassVar[Json] = {}  # the most that its own keys are in a miniature
    unsupported: ClassVar[tuple[str, ...]] = ()  # keys that must be false, null or missing
    has_experts: ClassVar[bool] = False
    partial_rotary: ClassVar[bool] = False  # it honours partial_rotary_factor
    norm_type: ClassVar[Literal["rms", "zero_centered_rms", "layer"]] = "rms"
    table_role: ClassVar[Literal["table", "float32"]] = "table"  # of the embedding and the head

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    rope_parameters: AnyRope
    norm_eps: Eps = msgspec.field(default=1e-6, name="rms_norm_eps")
    hidden_act: HiddenAct = "silu"
    tie_word_embeddings: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    quantization_config: Json | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")

    @classmethod
    def parse(cls, raw: Json) -> Self:
        """Raises msgspec.ValidationError, which names the key."""
        if "gguf" in raw:
            try:
                own = cls.from_gguf(raw["gguf"], raw["gguf_tensors"])
            except KeyError as error:
                raise msgspec.ValidationError(f"it lacks the key {error}") from None
            scaling = section(raw, "rope_scaling") | section(own, "rope_scaling")
            raw = raw | own | {"rope_scaling": scaling or None}
        raw = cls.normalize(cls.defaults | raw)
        if key := next(filter(raw.get, cls.unsupported), None):
            raise msgspec.ValidationError(f"{key} must be false or null")
        rope = _rope_parameters(raw)
        if rope["partial_rotary_factor"] != 1 and not cls.partial_rotary:
            raise msgspec.ValidationError("partial_rotary_factor must be 1")
        return msgspec.convert(raw | {"rope_parameters": rope}, cls)

    @classmethod
    def normalize(cls, raw: Json) -> Json:
        """Rewrites the other spellings of a family's keys into those that it declares."""
        return raw

    @classmethod
    def from_gguf(cls, keys: Json, tensors: Json) -> Json:
        """The family's own keys, from those that a GGUF file has under its architecture's name.

        `tensors` has each one's type and shape, by name. A rope_scaling adds to the file's.
        """
        return {}

    @classmethod
    def suits_gguf(cls, keys: Json) -> bool:
        """Decides between families whose GGUF files have one architecture."""
        return cls.has_experts == bool(keys.get("expert_count"))

    def adapt_gguf(self, stored: Stored) -> Stored:
        """Undoes what conversion did to the tensors, which come with Llama's names."""
        return stored

    @property
    def is_encoder(self) -> bool:
        """Whether a token sees those after it too. Such a model can't generate."""
        return False

    @property
    def is_moe(self) -> bool:
        """A family whose models may or may not have experts overrides this."""
        return self.has_experts

    @property
    def unparted_layers(self) -> int:
        """How many of the last layers have to be on one pipeline stage."""
        return 1

    @property
    def norms_have_bias(self) -> bool:
        """If they are LayerNorms."""
        return True

    @property
    def first_position(self) -> int:
        """The row of a learned position embedding that a text's first token has."""
        return 0

    @property
    def may_have_kv_scales(self) -> bool:
        quantization = self.quantization_config
        return bool(quantization and quantization.get("quant_method") != "gguf")

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    def is_sliding(self, layer: int, default: bool) -> bool:
        """`layer_types` decides, where config.json has it."""
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else default

    def miniature(self) -> Self:
        """At toy size, with the same kinds of layer. Sizes divide by 8, so that it shards."""
        limits = {"intermediate_size": 256} | self.miniature_limits
        small: Json = {
            "vocab_size": 320,  # bytes, and a few special tokens
            "hidden_size": 256,
            "num_hidden_layers": MINIATURE_LAYERS,
            "num_attention_heads": 8,
            "num_key_value_heads": 8 if self.num_kv_heads == self.num_attention_heads else 2,
            "head_dim": self.head_dim and 32,
        }
        for key, limit in limits.items():
            small[key] = (value := getattr(self, key)) and min(value, limit)
        for key, value in msgspec.structs.asdict(self).items():
            if isinstance(value, list) and len(value) == self.num_hidden_layers:
                small[key] = _sampled(value)
        return msgspec.structs.replace(self, **small)


def _sampled(layers: list[Any]) -> list[Any]:
    """Evenly spaced ones. A kind that those would miss replaces one of the commonest."""
    last = len(layers) - 1
    samples = [layers[i * last // (MINIATURE_LAYERS - 1)] for i in range(MINIATURE_LAYERS)]
    for kind in layers:
        if kind not in samples:
            samples[samples.index(max(samples, key=samples.count), 1)] = kind
    return samples


def section(raw: Json, key: str) -> Json:
    """The object under a key of config.json, which is empty if the key is missing or null."""
    if not isinstance(value := raw.get(key) or {}, dict):
        raise msgspec.ValidationError(f"{key} must be an object")
    return value


def mamba_layers(raw: Json, kinds: Any) -> list[str]:
    """A Mamba hybrid's kinds of layer, by their newer names. It refuses a limit on time steps."""
    if (limit := raw.get("time_step_limit")) and limit not in ([0, inf], [0, None]):
        raise msgspec.ValidationError("time_step_limit must be [0, Infinity]")
    newer = {"mamba": "linear_attention", "attention": "full_attention"}
    return [newer.get(kind, kind) for kind in msgspec.convert(kinds, list[str])]


def split_ropes(raw: Json, sliding_theta: float) -> Json:
    """Splits rope_parameters: the full layers' stay there, and the others' go to sliding_rope."""
    ropes = section(raw, "rope_parameters")
    plain = {"rope_type": "default", "rope_theta": sliding_theta}
    sliding = plain | section(ropes, "sliding_attention")
    full = ropes if "rope_type" in ropes else ropes.get("full_attention")
    return raw | {"rope_parameters": full, "sliding_rope": sliding}


def _rope_parameters(raw: Json) -> Json:
    """Gathers the older spellings into rope_parameters."""
    scaling, newer = section(raw, "rope_scaling"), section(raw, "rope_parameters")
    given = scaling or newer  # users add rope_scaling by hand, to configs of either age
    rope = {key: value for key, value in given.items() if value is not None}
    older = {
        # Parameters without a kind are left without one, which is an error.
        "rope_type": rope.get("type", "default" if "factor" not in rope else None),
        "rope_theta": newer.get("rope_theta", raw.get("rope_theta", 1e4)),
        "partial_rotary_factor": raw.get("partial_rotary_factor") or 1,
        "original_max_position_embeddings": raw.get("max_position_embeddings"),
        "max_position_embeddings": raw.get("max_position_embeddings"),
    }
    return older | rope
