"""Rotary position embeddings, and their scaling to longer contexts."""

import math
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.reference import Ops

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True, kw_only=True, tag_field="rope_type"):
    """config.json's rope_parameters. Each kind scales the frequencies in its own way."""

    rope_theta: Annotated[float, Meta(gt=1)]
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0

    def frequencies(self, width: int) -> Tensor:
        # In float32, as the models were trained: far positions magnify the last bit.
        plain: Tensor = 1.0 / self.rope_theta ** (torch.arange(0, width, 2).float() / width)
        return self.scaled(plain)

    def scaled(self, frequencies: Tensor) -> Tensor:
        return frequencies

    def width(self, head_dim: int) -> int:
        """How many of a head's channels it rotates."""
        return int(head_dim * self.partial_rotary_factor)

    def serving(self, longest: int) -> "Rope":
        """The one for a server whose requests may be this long."""
        return self

    def attention_scaling(self) -> float:
        return 1.0

    def softmax_mscale(self) -> float:
        """What latent attention multiplies its softmax scale by."""
        return 1.0

    def context(self, stated: int) -> int:
        """The longest sequence, given config.json's max_position_embeddings."""
        return stated


class DefaultRope(Rope, frozen=True, tag="default"):
    pass


class LinearRope(Rope, frozen=True, kw_only=True, tag="linear"):
    factor: Positive

    def scaled(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class Llama3Rope(Rope, frozen=True, kw_only=True, tag="llama3"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive

    def scaled(self, frequencies: Tensor) -> Tensor:
        rotations = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        kept = _ramp(rotations, self.low_freq_factor, self.high_freq_factor)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


class DividedRope(Rope, frozen=True, kw_only=True, tag="divided"):
    """A divisor for each frequency, which is how a GGUF file has Llama 3's scaling."""

    divisors: list[Positive]
    attention_factor: float = 1.0

    def scaled(self, frequencies: Tensor) -> Tensor:
        if len(self.divisors) != len(frequencies):
            raise ChituError(
                f"the rotary scaling has {len(self.divisors)} factors, not {len(frequencies)}"
            )
        return frequencies / torch.tensor(self.divisors)

    def attention_scaling(self) -> float:
        return self.attention_factor


class LongRope(Rope, frozen=True, kw_only=True, tag="longrope"):
    """transformers changes its factors when a text outgrows the original context. That would make
    the text's cached keys stale, so here the served context chooses them once."""

    short_factor: list[Positive]
    long_factor: list[Positive]
    original_max_position_embeddings: Annotated[int, Meta(gt=1)]
    max_position_embeddings: Positive
    factor: Positive | None = None
    attention_factor: float | None = None

    def serving(self, longest: int) -> Rope:
        original = self.original_max_position_embeddings
        factor = max(self.factor or self.max_position_embeddings / original, 1)
        return DividedRope(
            rope_theta=self.rope_theta,
            partial_rotary_factor=self.partial_rotary_factor,
            divisors=self.long_factor if longest > original else self.short_factor,
            attention_factor=self.attention_factor or math.sqrt(1 + math.log(factor, original)),
        )


class ProportionalRope(Rope, frozen=True, kw_only=True, tag="proportional"):
    """Its pairs span the whole head, but only the first partial_rotary_factor of them turn."""

    factor: Positive = 1.0

    def width(self, head_dim: int) -> int:
        return head_dim

    def scaled(self, frequencies: Tensor) -> Tensor:
        turning = int(self.partial_rotary_factor * len(frequencies))
        return frequencies / self.factor * (torch.arange(len(frequencies)) < turning)


class YarnRope(Rope, frozen=True, kw_only=True, tag="yarn"):
    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def scaled(self, frequencies: Tensor) -> Tensor:
        pairs = len(frequencies)

        def correction_dim(rotations: float) -> float:
            period = self.original_max_position_embeddings / rotations
            return pairs * math.log(period / (2 * math.pi)) / math.log(self.rope_theta)

        low, high = correction_dim(self.beta_fast), correction_dim(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        interpolated = _ramp(torch.arange(pairs), max(low, 0), min(high, 2 * pairs - 1))
        return interpolated * frequencies / self.factor + (1 - interpolated) * frequencies

    def attention_scaling(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth

    def softmax_mscale(self) -> float:
        return (1 + 0.1 * self.mscale_all_dim * math.log(max(self.factor, 1))) ** 2

    def context(self, stated: int) -> int:
        # Users add YaRN to a config by hand, and leave the stated length as it was.
        return max(stated, int(self.original_max_position_embeddings * self.factor))


AnyRope = (
    DefaultRope | LinearRope | Llama3Rope | DividedRope | YarnRope | LongRope | ProportionalRope
)


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low or 1e-3)).clamp(0, 1)


class Rotary:
    """A cos and sin cache, which layers share. It rotates heads of `width` channels in place."""

    table: Tensor  # [positions, cos of each pair and then sin of each pair]

    def __init__(self, ops: Ops, rope: Rope, width: int, interleaved: bool) -> None:
        self.ops, self.rope, self.width, self.interleaved = ops, rope, width, interleaved

    def tabulate(self, positions: int, dtype: torch.dtype) -> None:
        frequencies = self.rope.frequencies(self.width)
        table = torch.empty(positions, 2 * len(frequencies), dtype=dtype)
        # In parts, or a long context would take six times its table for a moment.
        for rows, part in zip(torch.arange(positions).split(8192), table.split(8192), strict=True):
            angles = rows.float().outer(frequencies)
            part.copy_(
                torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope.attention_scaling()
            )
        self.table = table.to(self.ops.device.torch_device)

    def __call__(self, x: Tensor, positions: Tensor, *, back: int = 0, undo: bool = False) -> None:
        self.ops.rope(x, positions, self.table, self.interleaved, back, undo)
