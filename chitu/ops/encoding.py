"""The one form that every number format takes once it is read: codes, scales and zeros."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Code = Literal["bfloat16", "float16", "float32", "float8_e4m3fn", "int8", "nibble"]
BITS = {"bfloat16": 16, "float16": 16, "float32": 32, "float8_e4m3fn": 8, "int8": 8, "nibble": 4}
COMPRESSED_BITS = 12.15  # with the few weights that need all 16

# Levels of the 16 nibbles.
INTEGERS = tuple(map(float, range(16)))
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


class Encoded(NamedTuple):
    """Some rows of a matrix.

    Low-bit codes are uint8: an int8 is stored plus 128, and a byte has its earlier nibble low.
    """

    codes: Tensor
    scales: Tensor | None = None  # [rows, groups]
    zeros: Tensor | None = None  # the same, in uint8

    def select(self, rows: Tensor | slice) -> "Encoded":
        return Encoded._make(None if part is None else part[rows] for part in self)


@dataclass(frozen=True)
class Encoding:
    """A low-bit weight is (its code's level - zero) × scale, and a row's inputs share scales and
    zeros in groups. A float is just itself."""

    code: Code
    group_size: int = 0
    scale_dtype: torch.dtype = torch.float32
    has_zeros: bool = False
    levels: tuple[float, ...] = ()  # of the 16 nibbles
    scattered: tuple[int, ...] = ()  # the group of each input, if groups are not runs
    compressed: bool = False  # bfloat16 that the CPU kernels hold in 12 bits, losing nothing

    @property
    def low_bit(self) -> bool:
        return BITS[self.code] < 16

    @property
    def code_dtype(self) -> torch.dtype:
        dtype: torch.dtype = torch.uint8 if self.low_bit else getattr(torch, self.code)
        return dtype

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_size) if self.low_bit else 0

    def group_of(self, inputs: int) -> Tensor:
        return (
            torch.tensor(self.scattered)
            if self.scattered
            else torch.arange(inputs) // self.group_size
        )

    def is_ragged(self, inputs: int) -> bool:
        """Whether some aligned run of 32 inputs is in two groups."""
        return self.groups(inputs) > 1 and bool(self.scattered or self.group_size % 32)

    def size(self, rows: int, inputs: int) -> int:
        """In bytes. If it is compressed, what trained weights come to."""
        if self.compressed:
            return int(rows * inputs * COMPRESSED_BITS / 8)
        per_group = self.scale_dtype.itemsize + self.has_zeros
        return rows * (inputs * BITS[self.code] // 8 + self.groups(inputs) * per_group)

    def decode(self, rows: Encoded, inputs: int) -> Tensor:
        """The weights, in float32."""
        if rows.scales is None:
            return rows.codes.float()
        if self.code == "nibble":
            weights = torch.tensor(self.levels)[split_nibbles(rows.codes)[:, :inputs].int()]
        elif self.code == "int8":
            weights = rows.codes.float() - 128
        else:
            weights = rows.codes.view(torch.float8_e4m3fn).float()
        groups = self.group_of(inputs)
        if rows.zeros is not None:
            weights -= rows.zeros[:, groups]
        return weights * rows.scales[:, groups]


FLOATS = {
    torch.bfloat16: Encoding("bfloat16"),
    torch.float16: Encoding("float16"),
    torch.float32: Encoding("float32"),
}
COMPRESSED = Encoding("bfloat16", compressed=True)


def split_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def nibble_columns(packed: Tensor, columns: range) -> Tensor:
    touched = packed[:, columns.start // 2 : -(-columns.stop // 2)]
    if columns.start % 2 == 0:
        return touched
    return join_nibbles(split_nibbles(touched)[:, 1 : 1 + len(columns)])


def join_nibbles(codes: Tensor) -> Tensor:
    codes = torch.nn.functional.pad(codes.to(torch.uint8), (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4
