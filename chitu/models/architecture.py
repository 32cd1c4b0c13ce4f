"""Reads config.json into typed values. A default here is the one that the format defines."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from chitu.errors import ChituError
from chitu.layers.rotary import AnyRope

Count = Annotated[int, Meta(ge=1)]
Eps = Annotated[float, Meta(ge=0)]
LayerType = Literal["full_attention", "sliding_attention"]


class Architecture(Struct, frozen=True, kw_only=True):
    """The keys that all families share. Each family adds its own."""

    default_theta: ClassVar[float] = 1e4
    has_experts: ClassVar[bool] = False
    rotates_part: ClassVar[bool] = False  # by partial_rotary_factor
    norm_offset: ClassVar[float] = 0.0  # is added to the norms' weights

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    rope_parameters: AnyRope
    rms_norm_eps: Eps = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    layer_types: list[LayerType] | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.rotary_width % 2 or not self.rotary_width:
            raise ValueError(f"a head_dim of {self.rotary_width} can't be rotated in pairs")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotary_width(self) -> int:
        return self.head_width

    @property
    def rotary_interleaved(self) -> bool:
        return False

    def windows(self, window: int | None, first_sliding: int = 0) -> list[int | None]:
        """Each layer's window. `layer_types`, if given, says which layers have one."""
        if self.layer_types:
            return [window if kind == "sliding_attention" else None for kind in self.layer_types]
        return [window if i >= first_sliding else None for i in range(self.num_hidden_layers)]


A = TypeVar("A", bound=Architecture)


def parse(config: dict[str, Any], family: type[A]) -> A:
    try:
        return msgspec.convert(config | {"rope_parameters": _rope(config, family)}, family)
    except msgspec.ValidationError as error:
        raise ChituError(f"config.json is not supported: {error}") from None


def _rope(config: dict[str, Any], family: type[Architecture]) -> dict[str, Any]:
    """Gathers the older spellings into rope_parameters."""
    scaling, newer = (
        msgspec.convert(config.get(key) or {}, dict) for key in ("rope_scaling", "rope_parameters")
    )
    given = scaling or newer  # users add rope_scaling by hand, to configs of either age
    rope = {key: value for key, value in given.items() if value is not None}
    part = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    if part != 1 and not family.rotates_part:
        raise msgspec.ValidationError("partial_rotary_factor must be 1")
    older = {
        # Parameters without a kind are left without one, which is an error.
        "rope_type": rope.get("type", "default" if "factor" not in rope else None),
        "rope_theta": newer.get("rope_theta", config.get("rope_theta", family.default_theta)),
        "partial_rotary_factor": part,
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return older | rope
