"""The published number formats. Each is a function from a module's tensors to a Source.

A matrix's format is told from its own tensors: checkpoints mix formats, and their lists of what
was left unquantised are not reliable.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd, prod

import torch
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.encoding import (
    FLOATS,
    INTEGERS,
    Encoded,
    Encoding,
    join_nibbles,
    nibble_columns,
    split_nibbles,
)
from chitu.weights.files import StoredTensor
from chitu.weights.parameters import Shape
from chitu.weights.quantize import MXFP4
from chitu.weights.scheme import QuantConfig
from chitu.weights.source import Source
from chitu.weights.tensors import Tensors

EVERY = slice(None)
BYTES = (torch.uint8, torch.int8)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
NF4_STATE = "weight.quant_state.bitsandbytes__nf4"


@dataclass(frozen=True)
class Module:
    """The tensors whose names start with `prefix`, and the matrix that they should make."""

    tensors: Tensors
    prefix: str
    outputs: int
    inputs: int
    scheme: QuantConfig

    def scale_name(self) -> str:
        names = [self.prefix + name for name in ("weight_scale_inv", "weight_scale", "scale")]
        return next((name for name in names if name in self.tensors), names[0])

    def source(self, encoding: Encoding, read: Callable[[slice], Encoded]) -> Source:
        return Source((self.outputs, self.inputs), encoding, read)

    def repacked(self, encoding: Encoding, read: Callable[[slice, range], Encoded]) -> Source:
        """For codes that must be rearranged, which is done only for the inputs that are wanted."""
        shape, every = (self.outputs, self.inputs), range(self.inputs)
        return Source(shape, encoding, lambda rows: read(rows, every), read_within=read)


def open_matrix(tensors: Tensors, name: str, shape: Shape, scheme: QuantConfig) -> Source:
    prefix = name.removesuffix("weight")
    module = Module(tensors, prefix, shape[0], shape[1], scheme)
    if prefix + "qweight" in tensors:
        return _awq(module) if scheme.quant_method == "awq" else _gptq(module)
    if prefix + NF4_STATE in tensors:
        return _nf4(module)
    dtype = tensors.stored[name].dtype if name in tensors else None
    if dtype == torch.float8_e4m3fn:
        return _fp8(module)
    if (
        dtype in BYTES
        and module.scale_name() in tensors
        and scheme.quant_method in ("quark", "fp8")
    ):
        return _mxfp4(module)
    return _floats(module, name, shape)


def _floats(module: Module, name: str, shape: Shape) -> Source:
    weight = module.tensors.take(name, shape)
    assert isinstance(weight.dtype, torch.dtype)
    return Source.of_floats((module.outputs, module.inputs), weight.dtype, weight.read)


def _fp8(module: Module) -> Source:
    """One scale for each block, for each row, or for the whole matrix. They all multiply."""
    outputs, inputs = module.outputs, module.inputs
    weight = module.tensors.take(module.prefix + "weight", (outputs, inputs), [torch.float8_e4m3fn])
    scale = module.tensors.take(module.scale_name(), None, [*FLOATS, *EXPONENTS])
    high, wide = module.scheme.weight_block_size or (128, 128)
    blocks = (-(-outputs // high), -(-inputs // wide))  # the last ones may be partial
    if prod(scale.shape) == 1 and scale.shape != blocks:
        high, wide = outputs, inputs
    elif scale.shape in [(outputs,), (outputs, 1)] and scale.shape != blocks:
        high, wide = 1, inputs
    elif scale.shape != blocks:
        raise ChituError(
            f"{module.scale_name()} has shape {list(scale.shape)}; blocks of {high} × {wide} "
            f"imply {list(blocks)}"
        )

    def read(rows: slice) -> Encoded:
        scales = _scale_values(scale.read(...)).view(-(-outputs // high), -1)
        by_row = scales[torch.arange(rows.start, rows.stop) // high]
        return Encoded(weight.read(rows).view(torch.uint8), by_row)

    return module.source(Encoding("float8_e4m3fn", wide), read)


def _mxfp4(module: Module) -> Source:
    outputs, inputs = module.outputs, module.inputs
    weight = module.tensors.take(module.prefix + "weight", (outputs, -(-inputs // 2)), BYTES)
    scale = module.tensors.take(module.scale_name(), (outputs, MXFP4.groups(inputs)), EXPONENTS)

    def read(rows: slice) -> Encoded:
        scales = _scale_values(scale.read(rows)).to(MXFP4.scale_dtype)  # exact: powers of two
        return Encoded(weight.read(rows).view(torch.uint8), scales)

    return module.source(MXFP4, read)


def _scale_values(stored: Tensor) -> Tensor:
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype in EXPONENTS else stored).float()


def _awq(module: Module) -> Source:
    weight = module.tensors.take(
        module.prefix + "qweight", (module.inputs, module.outputs // 8), [torch.int32]
    )

    order = [0, 4, 1, 5, 2, 6, 3, 7]

    def codes(rows: slice, columns: range) -> Tensor:
        return join_nibbles(
            _output_nibbles(weight, rows, order, slice(columns.start, columns.stop))
        )

    return _grouped_integers(module, codes, lambda words, rows: _output_nibbles(words, rows, order))


def _gptq(module: Module) -> Source:
    tensors, prefix = module.tensors, module.prefix
    weight = tensors.take(prefix + "qweight", (module.inputs // 8, module.outputs), [torch.int32])
    offset = module.scheme.checkpoint_format != "gptq_v2"  # the first format stores zero - 1

    def codes(rows: slice, columns: range) -> Tensor:
        first, before = divmod(columns.start, 8)
        words = weight.read((slice(first, -(-columns.stop // 8)), rows)).T
        packed = (
            words.clone(memory_format=torch.contiguous_format)
            .flatten()
            .view(torch.uint8)
            .view(len(words), -1)
        )
        return nibble_columns(packed, range(before, before + len(columns)))

    source = _grouped_integers(
        module,
        codes,
        lambda words, rows: _output_nibbles(words, rows, order=list(range(8))) + offset,
    )
    if prefix + "g_idx" not in tensors:
        return source
    groups = tensors.take(prefix + "g_idx", (module.inputs,), [torch.int32, torch.int64]).read(...)
    if groups.min() < 0 or groups.max() >= source.encoding.groups(module.inputs):
        raise ChituError(f"{prefix}g_idx names a group that {prefix}scales lacks")
    # All zeros is how some early tools wrote "in order".
    if not groups.any() or (groups == source.encoding.group_of(module.inputs)).all():
        return source
    return replace(source, encoding=replace(source.encoding, scattered=tuple(groups.tolist())))


def _grouped_integers(
    module: Module,
    codes: Callable[[slice, range], Tensor],
    zeros: Callable[[StoredTensor, slice], Tensor],
) -> Source:
    """What AWQ and GPTQ share: scales and packed zeros, by group and then by output."""
    size = module.scheme.group_size if module.scheme.group_size > 0 else module.inputs
    groups = -(-module.inputs // size)
    scales = module.tensors.take(module.prefix + "scales", (groups, module.outputs))
    words = module.tensors.take(
        module.prefix + "qzeros", (groups, module.outputs // 8), [torch.int32]
    )
    assert isinstance(scales.dtype, torch.dtype)
    return module.repacked(
        Encoding("nibble", size, scales.dtype, has_zeros=True, levels=INTEGERS),
        lambda rows, columns: Encoded(
            codes(rows, columns), scales.read((EVERY, rows)).T, zeros(words, rows)
        ),
    )


def _output_nibbles(words: StoredTensor, rows: slice, order: list[int], n: slice = EVERY) -> Tensor:
    """[rows, n] from [n, outputs / 8] words, whose nibble order[i] is that of output i."""
    first = rows.start // 8
    stored = words.read((n, slice(first, -(-rows.stop // 8)))).contiguous()
    nibbles: Tensor = (
        split_nibbles(stored.view(torch.uint8)).unflatten(1, (-1, 8))[..., order].flatten(1)
    )
    return nibbles[:, rows.start - 8 * first : rows.stop - 8 * first].T


def _nf4(module: Module) -> Source:
    """bitsandbytes flattens the matrix, so a block may run on into the next row."""
    outputs, inputs = module.outputs, module.inputs

    def take(name: str, shape: Shape | None, dtype: torch.dtype) -> StoredTensor:
        return module.tensors.take(module.prefix + name, shape, [dtype])

    try:
        state = json.loads(take(NF4_STATE, None, torch.uint8).read(...).numpy().tobytes())
        shape, block = state["shape"], int(state["blocksize"])
        nested = "nested_blocksize" in state and (state["nested_blocksize"], state["nested_offset"])
    except (ValueError, KeyError, TypeError) as error:
        raise ChituError(f"{module.prefix}{NF4_STATE} can't be read: {error!r}") from None
    if shape != [outputs, inputs]:
        raise ChituError(
            f"{module.prefix}weight has shape {shape}; config.json implies {[outputs, inputs]}"
        )
    blocks = -(-outputs * inputs // block)
    weight = take("weight", (-(-outputs * inputs // 2), 1), torch.uint8)
    levels = take("weight.quant_map", (16,), torch.float32).read(...)
    absmax = take("weight.absmax", (blocks,), torch.uint8 if nested else torch.float32)
    if nested:
        outer = take("weight.nested_absmax", (-(-blocks // nested[0]),), torch.float32)
        outer_levels = take("weight.nested_quant_map", (256,), torch.float32)
    size = gcd(block, inputs)  # a run of this many inputs never leaves its block

    def read(rows: slice, columns: range) -> Encoded:
        start, stop = rows.start * inputs, rows.stop * inputs
        pairs = weight.read(slice(start // 2, -(-stop // 2))).flatten()
        if inputs % 2:  # a byte, too, may run on
            codes = split_nibbles(pairs >> 4 | pairs << 4)[start % 2 :][: stop - start]
            codes = nibble_columns(join_nibbles(codes.view(-1, inputs)), columns)
        else:
            first, before = divmod(columns.start, 2)
            pairs = pairs.view(-1, inputs // 2)[:, first : -(-columns.stop // 2)]
            codes = nibble_columns(pairs >> 4 | pairs << 4, range(before, before + len(columns)))
        block_of = torch.arange(start, stop, size).view(-1, inputs // size) // block
        scales = absmax.read(...)[block_of]
        if nested:
            scales = outer_levels.read(...)[scales.int()] * outer.read(...)[block_of // nested[0]]
            scales += nested[1]
        return Encoded(codes, scales)

    return module.repacked(Encoding("nibble", size, levels=tuple(levels.tolist())), read)
