"""The one form that every number format takes once it is read: codes, and what scales them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

Code = Literal[
    "bfloat16", "float16", "float32", "float8_e4m3fn", "int8",
    "uint2", "uint3", "nibble", "uint5", "uint6", "uint7",
]  # fmt: skip
BITS = {"bfloat16": 16, "float16": 16, "float32": 32, "float8_e4m3fn": 8, "int8": 8, "nibble": 4}
BITS |= {f"uint{bits}": bits for bits in (2, 3, 5, 6, 7)}
COMPRESSED_BITS = 12.15  # with the few weights that need all 16
WHOLE_ROW = 1 << 30  # as a `super_size`. A tensor's one scale is repeated for each row

# Levels of the 16 nibbles.
INTEGERS = tuple(map(float, range(16)))
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))


class Encoded(NamedTuple):
    """Some rows of a matrix. `Encoding.empty` gives each part's shape and dtype.

    Low-bit codes and integer scales are uint8, as `pack_bits` packs them. An int8 is stored
    plus 128.
    """

    codes: Tensor
    scales: Tensor | None = None  # [rows, groups], unless they are packed
    zeros: Tensor | None = None  # [rows, groups] in uint8
    offsets: Tensor | None = None  # stored as the scales are
    super_scales: Tensor | None = None  # [rows, super-blocks]
    super_offsets: Tensor | None = None  # the same

    def select(self, rows: Tensor | slice) -> "Encoded":
        return Encoded._make(None if part is None else part[rows] for part in self)


# Takes rows as a file has them, in uint8 [rows, bytes], apart. It only moves and flips bits.
Split = Callable[[Tensor], Encoded]


@dataclass(frozen=True)
class Encoding:
    """A float is just itself. A low-bit weight is

        (its code's level - zero) × (scale × super_scale) + (offset × super_offset)

    with whichever of those terms it has. A row's inputs share a scale, zero and offset in groups,
    and its groups share the second level in super-blocks. `decode` is the specification.
    """

    code: Code
    group_size: int = 0
    scale_dtype: torch.dtype = torch.float32  # of offsets too: any float type, or uint8
    has_zeros: bool = False  # each group has its own
    levels: tuple[float, ...] = ()  # of the 16 nibbles. Any other code is its own level
    scattered: tuple[int, ...] = ()  # the group of each input, if groups are not runs
    compressed: bool = False  # bfloat16 that the CPU kernels hold in 12 bits, losing nothing
    zero: int = 0  # of all groups
    has_offsets: bool = False
    scale_bits: int = 8  # that uint8 scales and offsets are packed to
    scale_zero: int = 0  # is taken from each uint8 scale, but not from offsets
    super_size: int = 0  # inputs in a super-block, which is whole groups; 0 for one level
    super_dtype: torch.dtype = torch.float16
    block_rows: int = 1  # with equal scales. `Encoded` repeats them, but a GPU holds them once

    def __post_init__(self) -> None:
        assert not (self.has_zeros and self.zero)
        assert self.scale_dtype == torch.uint8 or (self.scale_bits, self.scale_zero) == (8, 0)
        assert not self.super_size or not (self.scattered or self.super_size % self.group_size)

    @property
    def bits(self) -> int:
        return BITS[self.code]

    @property
    def low_bit(self) -> bool:
        return self.bits < 16

    @property
    def code_dtype(self) -> torch.dtype:
        dtype: torch.dtype = torch.uint8 if self.low_bit else getattr(torch, self.code)
        return dtype

    def decode(self, rows: Encoded, inputs: int) -> Tensor:
        """The weights, in float32."""
        if rows.scales is None:
            return rows.codes.float()
        groups = self.group_of(inputs).to(rows.codes.device)
        weights = self._levels_of(rows.codes, inputs)
        if self.zero or rows.zeros is not None:
            weights -= self.zero if rows.zeros is None else rows.zeros[:, groups]
        weights *= self._by_group(rows.scales, rows.super_scales, inputs, self.scale_zero)[
            :, groups
        ]
        if rows.offsets is not None:
            weights += self._by_group(rows.offsets, rows.super_offsets, inputs)[:, groups]
        return weights

    def empty(self, rows: int, inputs: int, device: torch.device | str | None = None) -> Encoded:
        return Encoded._make(
            part and torch.empty(rows, part[0], dtype=part[1], device=device)
            for part in self._parts(inputs)
        )

    def size(self, rows: int, inputs: int) -> int:
        """In bytes. If it is compressed, what trained weights come to."""
        if self.compressed:
            return int(rows * inputs * COMPRESSED_BITS / 8)
        codes, *factors = (part[0] * part[1].itemsize for part in self._parts(inputs) if part)
        return rows * codes + -(-rows // self.block_rows) * sum(factors)

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_size) if self.low_bit else 0

    def super_blocks(self, inputs: int) -> int:
        return -(-inputs // self.super_size) if self.super_size else 0

    def group_of(self, inputs: int) -> Tensor:
        if self.scattered:
            return torch.tensor(self.scattered)
        return torch.arange(inputs) // self.group_size

    def is_ragged(self, inputs: int, run: int = 16) -> bool:
        """Whether some aligned run of inputs is in two groups. Kernels are slow if one of 16 is."""
        return self.groups(inputs) > 1 and bool(self.scattered or self.group_size % run)

    def sorted_by_group(self) -> "Encoding":
        """The encoding once its inputs are sorted by group, if that makes every group a run.

        Otherwise it is this one: in a slice of the inputs, scattered groups have uneven sizes.
        """
        if not self.scattered:
            return self
        runs = replace(self, scattered=())
        groups = torch.tensor(self.scattered)
        return runs if groups.sort().values.equal(runs.group_of(len(groups))) else self

    def code_columns(self, codes: Tensor, columns: range) -> Tensor:
        """The codes of these inputs alone: a view, unless they start within a byte."""
        if not self.low_bit:
            return codes[:, columns.start : columns.stop]
        return _packed_columns(codes, self.bits, columns)

    def narrow(
        self, inputs: int, columns: range
    ) -> tuple["Encoding", Callable[[Encoded], Encoded]]:
        """The encoding of these inputs alone, and what cuts all parts but the codes to match.

        A cut through a group or a super-block makes those smaller, and repeats their scales.
        """
        if not self.low_bit or len(columns) == inputs:
            return self, lambda rows: rows
        count = self.groups(inputs)
        scattered = self.scattered[columns.start : columns.stop]
        if 0 < len(scattered) < count:  # fewer inputs than groups: each becomes its own
            narrow, groups = replace(self, group_size=1, scattered=()), list(scattered)
        elif scattered:  # any input may be in any group, so all stay
            narrow = replace(self, group_size=len(columns) // count, scattered=scattered)
            groups = [min(group, count - 1) for group in range(narrow.groups(len(columns)))]
        else:
            group_size, groups = _runs_within(self.group_size, columns)
            narrow = replace(self, group_size=group_size)
        super_size, blocks = _runs_within(self.super_size, columns) if self.super_size else (0, [])

        def pick(part: Tensor | None, which: list[int], bits: int = 8) -> Tensor | None:
            if part is None or bits == 8:
                return None if part is None else part[:, which]
            return pack_bits(unpack_bits(part, bits, count)[:, which], bits)

        return replace(narrow, super_size=super_size), lambda rows: Encoded(
            rows.codes,
            pick(rows.scales, groups, self.scale_bits),
            pick(rows.zeros, groups),
            pick(rows.offsets, groups, self.scale_bits),
            pick(rows.super_scales, blocks),
            pick(rows.super_offsets, blocks),
        )

    def _parts(self, inputs: int) -> list[tuple[int, torch.dtype] | None]:
        """The width and dtype of each field of `Encoded`."""
        if not self.low_bit:
            return [(inputs, self.code_dtype), None, None, None, None, None]
        scales = (_bytes(self.groups(inputs), self.scale_bits), self.scale_dtype)
        super_scales = (self.super_blocks(inputs), self.super_dtype) if self.super_size else None
        return [
            (_bytes(inputs, self.bits), torch.uint8),
            scales,
            (self.groups(inputs), torch.uint8) if self.has_zeros else None,
            scales if self.has_offsets else None,
            super_scales,
            super_scales if self.has_offsets else None,
        ]

    def _levels_of(self, codes: Tensor, inputs: int) -> Tensor:
        if self.code == "float8_e4m3fn":
            return codes.view(torch.float8_e4m3fn).float()
        if self.code == "int8":
            return codes.float() - 128
        codes = unpack_bits(codes, self.bits, inputs)
        if self.code == "nibble":
            return torch.tensor(self.levels, device=codes.device)[codes.int()]
        return codes.float()

    def _by_group(self, first: Tensor, second: Tensor | None, inputs: int, zero: int = 0) -> Tensor:
        """Scales or offsets, with both levels multiplied out: float32 [rows, groups]."""
        count = self.groups(inputs)
        if self.scale_dtype == torch.uint8:
            first = unpack_bits(first, self.scale_bits, count).float() - zero
        if second is None:
            return first.float()
        blocks = torch.arange(count, device=first.device) * self.group_size // self.super_size
        return first.float() * second.float()[:, blocks]


FLOATS = {
    torch.bfloat16: Encoding("bfloat16"),
    torch.float16: Encoding("float16"),
    torch.float32: Encoding("float32"),
}
COMPRESSED = Encoding("bfloat16", compressed=True)


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Lays the last dimension's integers end to end in bytes, from the lowest bit up."""
    values = values.to(torch.uint8)
    if bits == 4:
        values = pad(values, (0, values.shape[-1] % 2))
        return values[..., 0::2] | values[..., 1::2] << 4
    eights = pad(values, (0, -values.shape[-1] % 8)).unflatten(-1, (-1, 8)).long()
    words = (eights << bits * torch.arange(8, device=values.device)).sum(-1, keepdim=True)
    packed: Tensor = words.view(torch.uint8)[..., :bits].flatten(-2)
    return packed[..., : _bytes(values.shape[-1], bits)]


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` integers of each row, in uint8."""
    if bits == 8:
        return packed[..., :count]
    if bits == 4:
        return split_nibbles(packed)[..., :count]
    starts = bits * torch.arange(count, device=packed.device)
    pairs = packed.int() | pad(packed[..., 1:], (0, 1)).int() << 8
    return (pairs[..., starts // 8] >> starts.int() % 8 & (1 << bits) - 1).to(torch.uint8)


def split_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return pack_bits(codes, 4)


def nibble_columns(packed: Tensor, columns: range) -> Tensor:
    return _packed_columns(packed, 4, columns)


def _packed_columns(packed: Tensor, bits: int, columns: range) -> Tensor:
    skipped = columns.start % (8 // gcd(bits, 8))  # since the last code that starts a byte
    touched = packed[:, (columns.start - skipped) * bits // 8 : _bytes(columns.stop, bits)]
    if not skipped:
        return touched
    return pack_bits(unpack_bits(touched, bits, skipped + len(columns))[:, skipped:], bits)


def _runs_within(size: int, columns: range) -> tuple[int, list[int]]:
    """Cuts the columns into equal runs that cross no multiple of `size`, and says where each is."""
    run = size if columns[0] // size == columns[-1] // size else gcd(size, columns.start)
    return run, [column // size for column in columns[::run]]


def _bytes(count: int, bits: int) -> int:
    return -(-count * bits // 8)
