"""Signed integers of 2 to 8 bits with a scale for each group, as compressed-tensors stores them.

Packed ones lie end to end in int32 words, with half of their range added. So they are already the
bytes that `Encoded` wants.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.encoding import INTEGERS, Code, Encoded, Encoding, pack_bits, unpack_bits
from chitu.weights.formats import StoredModule
from chitu.weights.source import Source, in_groups, largest
from chitu.weights.tensors import StoredTensor

CODES: dict[int, Code] = {
    4: "nibble", 8: "int8", 2: "uint2", 3: "uint3", 5: "uint5", 6: "uint6", 7: "uint7",
}  # fmt: skip


def read_integers(module: StoredModule, group_sizes: Iterable[int], *, needs_zeros: bool) -> Source:
    """The tensors' shapes tell all, unless the last group is partial: then `group_sizes` do."""
    outputs, inputs = module.outputs, module.inputs
    bits, codes = _codes(module)
    scale = module.take("weight_scale", None)
    groups = scale.shape[1] if len(scale.shape) == 2 else 1
    sizes = (*group_sizes, inputs // groups if groups and inputs % groups == 0 else inputs)
    size = next((size for size in sizes if -(-inputs // size) == groups), 0)
    if not size or (prod(scale.shape) != 1 and scale.shape not in [(outputs,), (outputs, groups)]):
        raise ChituError(
            f"{module.prefix}weight_scale has shape {list(scale.shape)}, which is not one scale "
            f"for each group of a matrix of {outputs} × {inputs}"
        )
    has_zeros = needs_zeros or module.has("weight_zero_point")
    zeros = _zeros(module, bits, scale) if has_zeros else None
    assert isinstance(scale.dtype, torch.dtype)
    encoding = _encoding(bits, min(size, inputs), scale.dtype, symmetric=not zeros)

    def read(rows: slice, columns: range) -> Encoded:
        scales = _by_row(scale, rows)
        return _encoded(encoding, codes(rows, columns), scales, zeros(rows) if zeros else None)

    return module.scattered(module.repacked(encoding, read), "weight_g_idx", "weight_scale")


def imitate_integers(floats: Source, bits: int, group_size: int, *, symmetric: bool) -> Source:
    inputs, half = floats.shape[1], 1 << bits - 1
    size = min(group_size, inputs)
    encoding = _encoding(bits, size, floats.encoding.code_dtype, symmetric=symmetric)

    def read(rows: slice) -> Encoded:
        groups = in_groups(floats.floats(rows), size)
        scales = largest(groups) / (half - 1)
        codes = ((groups / scales).round() + half).flatten(1)[:, :inputs].to(torch.uint8)
        zeros = None if symmetric else torch.zeros(scales.shape[:2], dtype=torch.int16)
        packed = codes if bits == 8 else pack_bits(codes, bits)
        return _encoded(encoding, packed, scales[..., 0], zeros)

    return Source(floats.shape, encoding, read)


def _encoding(bits: int, size: int, scale_dtype: torch.dtype, *, symmetric: bool) -> Encoding:
    encoding = Encoding(CODES[bits], size, scale_dtype, levels=INTEGERS if bits == 4 else ())
    if bits < 8:
        return replace(encoding, zero=symmetric << bits - 1, has_zeros=not symmetric)
    # An int8's level is signed, and `Encoded` has no negative zeros.
    return encoding if symmetric else replace(encoding, scale_dtype=torch.float32, has_offsets=True)


def _encoded(encoding: Encoding, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Encoded:
    """`zeros` are signed."""
    scales = scales.to(encoding.scale_dtype)
    if zeros is None:
        return Encoded(codes, scales)
    if encoding.has_offsets:
        return Encoded(codes, scales, offsets=-zeros * scales)
    return Encoded(codes, scales, (zeros + (1 << encoding.bits - 1)).to(torch.uint8))


def _codes(module: StoredModule) -> tuple[int, Callable[[slice, range], Tensor]]:
    """Their width, and what reads them for some rows and columns."""
    outputs, inputs = module.outputs, module.inputs
    if not module.has("weight_packed"):
        signed = module.take("weight", (outputs, inputs), [torch.int8])
        return (
            8,
            lambda rows, columns: (
                signed.read((rows, slice(columns.start, columns.stop))).view(torch.uint8) ^ 128
            ),
        )
    stored = module.take("weight_packed", None, [torch.int32]).shape
    bits = next((bits for bits in CODES if stored[1:] == (_words(inputs, bits),)), 4)
    words = module.take("weight_packed", (outputs, _words(inputs, bits)), [torch.int32])
    if module.has("weight_shape"):
        module.take("weight_shape", (2,), [torch.int32, torch.int64])
    cut = Encoding(CODES[bits]).code_columns
    return bits, lambda rows, columns: cut(words.read(rows).view(torch.uint8), columns)


def _zeros(module: StoredModule, bits: int, scale: StoredTensor) -> Callable[[slice], Tensor]:
    """What reads them, signed, for some rows. Words run along the outputs."""
    name = "weight_zero_point"
    if module.take(name, None, [torch.int8, torch.int32]).dtype == torch.int8:
        signed = module.take(name, scale.shape, [torch.int8])
        return lambda rows: _by_row(signed, rows).short()
    words = module.take(name, (_words(module.outputs, bits), *scale.shape[1:2]), [torch.int32])

    def read(rows: slice) -> Tensor:
        first = rows.start - rows.start % 32  # it starts a word
        own = words.read(slice(_words(first, bits), _words(rows.stop, bits)))
        packed = own.view(len(own), -1).T.flatten().view(torch.uint8).view(-1, 4 * len(own))
        unsigned = unpack_bits(packed, bits, rows.stop - first)[:, rows.start - first :]
        return unsigned.T.short() - (1 << bits - 1)

    return read


def _by_row(stored: StoredTensor, rows: slice) -> Tensor:
    """[rows, groups], though the whole matrix may have just one."""
    count = rows.stop - rows.start
    if prod(stored.shape) == 1:
        return stored.read(...).reshape(1, 1).repeat(count, 1)
    return stored.read(rows).reshape(count, -1)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)
