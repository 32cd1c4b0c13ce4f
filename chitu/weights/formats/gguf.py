"""GGUF's block formats. A row is a run of blocks, each with the codes and scales of its weights.

The common types keep their stored values and their size. Any other is widened to floats.
"""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod

import torch
from msgspec import convert
from torch import Tensor

from chitu.config.schema import Quant
from chitu.errors import ChituError
from chitu.ops.encoding import E2M1, INTEGERS, Encoded, Encoding, pack_bits
from chitu.weights.formats import Fields, QuantConfig, StoredModule
from chitu.weights.source import Source
from chitu.weights.tensors import Index, Stored, StoredTensor

logger = logging.getLogger(__name__)

_PIECE_BYTES = 2 << 20

# Takes blocks as [rows, blocks, bytes], and gives one field of each as [rows, blocks, values].
Field = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Plane:
    """Some bits of each value. A `run` of bytes gives all its lowest bits, and then the next."""

    start: int
    stop: int
    bits: int
    run: int

    def __call__(self, blocks: Tensor) -> Tensor:
        runs = blocks[..., self.start : self.stop].unflatten(-1, (-1, 1, self.run))
        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8)[:, None]
        return torch.flatten(runs >> shifts & (1 << self.bits) - 1, -3)


def _joined(low: _Plane, high: _Plane) -> Field:
    return lambda blocks: low(blocks) | high(blocks) << low.bits


def _signed(start: int, stop: int) -> Field:
    return lambda blocks: blocks[..., start:stop] ^ 128


def _half(start: int, *, negated: bool = False) -> Field:
    sign = torch.tensor([0, 128 * negated], dtype=torch.uint8)
    return lambda blocks: (blocks[..., start : start + 2] ^ sign).view(torch.int16)


def _six_bits(start: int, shift: int) -> Field:
    """Q4_K's eight scales or offsets. The last four have their top bits above the first four."""

    def field(blocks: Tensor) -> Tensor:
        first, low = blocks[..., start : start + 4], blocks[..., 12:16] >> shift & 15
        return torch.cat([first & 63, low | first >> 6 << 4], -1)

    return field


@dataclass(frozen=True, eq=False)
class BlockType:
    """Where a block has each part of an `Encoded`. Floats are moved as integers of their size."""

    size: int  # in bytes
    encoding: Encoding
    codes: Field
    scales: Field
    offsets: Field | None = None
    super_scales: Field | None = None
    super_offsets: Field | None = None

    @property
    def weights(self) -> int:
        return self.encoding.super_size or self.encoding.group_size

    def split(self, rows: Tensor, columns: Tensor | None = None, run: int = 0) -> Encoded:
        """From [rows, bytes]. `columns` reorders the inputs, in aligned runs of `run`."""
        blocks, encoding = rows.unflatten(1, (-1, self.size)), self.encoding

        def part(field: Field | None, span: int, dtype: torch.dtype, bits: int) -> Tensor | None:
            if field is None:
                return None
            values = field(blocks).flatten(1)
            if columns is not None:
                values = values[:, columns[:: gcd(span, run)] // span]
            return (pack_bits(values, bits) if bits < 8 else values).contiguous().view(dtype)

        by_group = (encoding.group_size, encoding.scale_dtype, encoding.scale_bits)
        by_block = (encoding.super_size, encoding.super_dtype, 16)
        codes = part(self.codes, 1, torch.uint8, encoding.bits)
        assert codes is not None
        return Encoded(
            codes,
            scales=part(self.scales, *by_group),
            offsets=part(self.offsets, *by_group),
            super_scales=part(self.super_scales, *by_block),
            super_offsets=part(self.super_offsets, *by_block),
        )


_IQ4 = (-127.0, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_legacy = partial(Encoding, group_size=32, scale_dtype=torch.float16)
_k = partial(Encoding, scale_dtype=torch.uint8, super_size=256)
_K_SCALES = (_six_bits(4, 0), _six_bits(8, 4), _half(0), _half(2, negated=True))

BLOCK_TYPES = {
    "Q4_0": BlockType(
        18, _legacy("nibble", levels=INTEGERS, zero=8), _Plane(2, 18, 4, 16), _half(0)
    ),
    "Q4_1": BlockType(
        20, _legacy("nibble", levels=INTEGERS, has_offsets=True),
        _Plane(4, 20, 4, 16), _half(0), _half(2),
    ),
    "Q5_0": BlockType(
        22, _legacy("uint5", zero=16), _joined(_Plane(6, 22, 4, 16), _Plane(2, 6, 1, 1)), _half(0)
    ),
    "Q5_1": BlockType(
        24, _legacy("uint5", has_offsets=True),
        _joined(_Plane(8, 24, 4, 16), _Plane(4, 8, 1, 1)), _half(0), _half(2),
    ),
    "Q8_0": BlockType(34, _legacy("int8"), _signed(2, 34), _half(0)),
    "Q2_K": BlockType(
        84, _k("uint2", 16, scale_bits=4, has_offsets=True), _Plane(16, 80, 2, 32),
        lambda blocks: blocks[..., :16] & 15, lambda blocks: blocks[..., :16] >> 4,
        _half(80), _half(82, negated=True),
    ),
    "Q3_K": BlockType(
        110, _k("uint3", 16, scale_bits=6, scale_zero=32, zero=4),
        _joined(_Plane(32, 96, 2, 32), _Plane(0, 32, 1, 32)),
        _joined(_Plane(96, 104, 4, 8), _Plane(104, 108, 2, 4)), super_scales=_half(108),
    ),
    "Q4_K": BlockType(
        144, _k("nibble", 32, levels=INTEGERS, scale_bits=6, has_offsets=True),
        _Plane(16, 144, 4, 32), *_K_SCALES,
    ),
    "Q5_K": BlockType(
        176, _k("uint5", 32, scale_bits=6, has_offsets=True),
        _joined(_Plane(48, 176, 4, 32), _Plane(16, 48, 1, 32)), *_K_SCALES,
    ),
    "Q6_K": BlockType(
        210, _k("uint6", 16, scale_zero=128, zero=32),
        _joined(_Plane(0, 128, 4, 64), _Plane(128, 192, 2, 32)),
        _signed(192, 208), super_scales=_half(208),
    ),
    "IQ4_NL": BlockType(18, _legacy("nibble", levels=_IQ4), _Plane(2, 18, 4, 16), _half(0)),
    "IQ4_XS": BlockType(
        136, _k("nibble", 32, levels=_IQ4, scale_bits=6, scale_zero=32), _Plane(8, 136, 4, 16),
        _joined(_Plane(4, 8, 4, 1), _Plane(2, 4, 2, 1)), super_scales=_half(0),
    ),
    "MXFP4": BlockType(
        17, Encoding("nibble", 32, torch.float8_e8m0fnu, levels=E2M1),
        _Plane(1, 17, 4, 16), lambda blocks: blocks[..., :1],
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class BlockSource(Source):
    """Whole blocks, which a back end can repack straight from the file."""

    block: BlockType
    blocks: Callable[[slice], Tensor]  # these rows, as bytes

    @classmethod
    def of(
        cls, shape: tuple[int, int], block: BlockType, blocks: Callable[[slice], Tensor]
    ) -> "BlockSource":
        return cls(
            shape,
            block.encoding,
            lambda rows: block.split(blocks(rows)),
            block=block,
            blocks=blocks,
        )

    def part(self, rows: range, columns: range) -> Source:
        """Only the blocks that hold these columns are read."""
        weights, size = self.block.weights, self.block.size
        first, last = columns.start // weights, -(-columns.stop // weights)

        def blocks(within: slice) -> Tensor:
            within = slice(rows.start + within.start, rows.start + within.stop)
            return self.blocks(within)[:, first * size : last * size]

        wide = BlockSource.of((len(rows), (last - first) * weights), self.block, blocks)
        skipped = columns.start % weights
        return Source.part(wide, range(len(rows)), range(skipped, skipped + len(columns)))

    def pieces(self, weights: int = 0, start: int = 0) -> Iterator[slice]:
        """Blocks are only moved, not decoded, so their pieces go by bytes."""
        (rows, inputs), block = self.shape, self.block
        step = max(_PIECE_BYTES // (inputs // block.weights * block.size) // 32, 1) * 32
        return (slice(first, min(first + step, rows)) for first in range(start, rows, step))


class GGUFConfig(QuantConfig, frozen=True):
    title = "GGUF files"

    type: str = ""  # of most matrices

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        return convert(fields, cls) if fields.get("quant_method") == "gguf" else None

    @property
    def quant(self) -> Quant:
        return "int8" if self.type == "Q8_0" else "mxfp4" if self.type == "MXFP4" else "int4"

    def matches(self, module: StoredModule) -> bool:
        dtype = module.weight_dtype  # a draft may be quantised where its model is not
        return dtype in BLOCK_TYPES or (self.quant_method == "gguf" and isinstance(dtype, str))

    def read(self, module: StoredModule) -> Source:
        shape, dtype = (module.outputs, module.inputs), str(module.weight_dtype)
        weight = module.take("weight", shape, [dtype])
        if not (block := BLOCK_TYPES.get(dtype)):
            # NVFP4 has a second scale, for the whole matrix.
            scale = module.take("scale", (1,)).read(...).item() if module.has("scale") else 1.0
            wide = widened(weight)
            return Source.of_floats(shape, torch.float32, lambda rows: wide.read(rows) * scale)
        if (columns := weight.columns) is None:
            return BlockSource.of(shape, block, weight.read)
        # Groups and super-blocks shrink to the runs of columns that stay together.
        jumps = (columns.diff() != 1).nonzero()[:, 0] + 1
        run = gcd(
            block.weights, len(columns), int(columns[0]), *jumps.tolist(), *columns[jumps].tolist()
        )
        size, super_size = block.encoding.group_size, block.encoding.super_size
        encoding = replace(block.encoding, group_size=gcd(size, run), super_size=super_size and run)
        return module.source(encoding, lambda rows: block.split(weight.read(rows), columns, run))

    def review(self, stored: Stored) -> None:
        wide = Counter[str]()
        for name, tensor in stored.items():
            if isinstance(dtype := tensor.dtype, str) and dtype not in BLOCK_TYPES:
                if not wide[dtype]:
                    _check_known(name, tensor)
                wide[dtype] += prod(tensor.shape)
        for dtype, count in wide.items():
            import gguf

            weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
            logger.warning(
                "%s has no kernel, so its weights are widened to floats: %.1f MiB in the file take "
                "up to %.1f MiB at 16 bits, and decoding slows in step. These types keep their "
                "size: %s",
                dtype,
                count * size / weights / 2**20,
                count * 2 / 2**20,
                ", ".join(BLOCK_TYPES),
            )

    def imitate_as(self, dtype: str, floats: Source) -> Source:
        if not (block := BLOCK_TYPES.get(dtype)):
            return floats
        encoding, inputs = block.encoding, floats.shape[1]

        def read(rows: slice) -> Encoded:
            """Random codes, under scales that keep the weights small."""
            noise = floats.floats(rows)
            generator = torch.Generator().manual_seed(zlib.crc32(noise[0].numpy().tobytes()))
            parts = encoding.empty(len(noise), inputs)
            for part in parts:
                if part is not None and part.dtype == torch.uint8:
                    part.random_(256, generator=generator)
                elif part is not None:
                    part.copy_(torch.full(part.shape, 2.0**-14))
            return parts

        return Source(floats.shape, encoding, read)


def widened(tensor: StoredTensor) -> StoredTensor:
    """As floats, whatever its type."""
    if not isinstance(dtype := tensor.dtype, str):
        return tensor

    def read(index: Index) -> Tensor:
        import gguf  # other checkpoints never need it

        rows = tensor.read(index).contiguous().numpy()
        floats = torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[dtype]))
        return floats if tensor.columns is None else floats[:, tensor.columns]

    return StoredTensor(tensor.shape, torch.float32, read)


def _check_known(name: str, tensor: StoredTensor) -> None:
    try:
        widened(tensor).read(slice(0, 1))
    except NotImplementedError:
        raise ChituError(
            f"{name} is stored as {tensor.dtype}, which chitu does not read. Use a file of another "
            "type, such as Q4_K_M"
        ) from None
