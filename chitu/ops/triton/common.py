"""What the Triton kernels share: tile sizes for each architecture, and number conversions."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
FP8_MAX = tl.constexpr(448.0)


class Tile(NamedTuple):
    rows: int
    columns: int  # outputs of a GEMM, or keys of attention
    depth: int  # inputs that a GEMM takes at a time
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# For 16-bit operands, within each architecture's shared memory. A GEMM's tile is named by how many
# rows it multiplies, and attention's by its phase; "wide" is for values of over 128 channels.
TILES = {
    "sm_90": {  # 227 KiB. Its FP8 instructions take no fewer than 64 rows
        "few": Tile(16, 32, 256, 4, 4),
        "some": Tile(64, 64, 128, 4, 4),
        "many": Tile(128, 128, 64, 8, 4),
        "few fp8": Tile(64, 32, 128, 4, 5),
        "some fp8": Tile(64, 64, 128, 4, 4),
        "many fp8": Tile(128, 128, 128, 8, 3),
        "decode": Tile(16, 64, 0, 4, 3),
        "prefill": Tile(128, 64, 0, 8, 3),
        "decode wide": Tile(16, 64, 0, 8, 2),
        "prefill wide": Tile(32, 64, 0, 8, 2),
    },
    "sm_80": {  # 99 KiB, which is all that sm_86, sm_89 and sm_120 have
        "few": Tile(16, 32, 256, 4, 3),
        "some": Tile(64, 64, 64, 4, 4),
        "many": Tile(128, 128, 64, 8, 3),
        "few fp8": Tile(16, 32, 128, 4, 4),
        "some fp8": Tile(64, 64, 128, 4, 3),
        "many fp8": Tile(128, 128, 128, 8, 2),
        "decode": Tile(16, 64, 0, 4, 2),
        "prefill": Tile(128, 32, 0, 8, 3),
        "decode wide": Tile(16, 32, 0, 8, 2),
        "prefill wide": Tile(32, 32, 0, 8, 2),
    },
    "gfx942": {  # 64 KiB, and a warp of 64
        "few": Tile(16, 64, 128, 4, 2),
        "some": Tile(64, 64, 64, 4, 2),
        "many": Tile(128, 128, 64, 8, 2),
        "decode": Tile(16, 64, 0, 4, 1),
        "prefill": Tile(128, 64, 0, 4, 1),
        "decode wide": Tile(16, 32, 0, 4, 1),
        "prefill wide": Tile(32, 32, 0, 4, 1),
    },
}
FLOAT32_TILE = Tile(16, 16, 32, 4, 1)  # for float32, which has no matrix units and is not for speed


def tile_for(gpu: Gpu, shape: str) -> Tile:
    if not gpu.capability:
        return TILES["gfx942"][shape]
    return TILES["sm_90" if gpu.capability // 10 in (9, 10) else "sm_80"][shape]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which multiplies the bits of a bfloat16 as if they were an integer
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def as_type(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and x.dtype != TYPE:  # which converts a bfloat16 only to and from float32,
        x = x.to(tl.float32)
    if INTERPRETED and x.dtype != TYPE and tl.bfloat16 == TYPE:  # and doesn't round to the nearest
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x.to(TYPE)


@triton.jit
def store_as(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at, as_type(x, at.dtype.element_ty), mask=mask)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # so small, at times, that adding it to 1 would lose it
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


def as_bytes_if_fp8(x: Tensor) -> Tensor:
    """Kernels convert FP8 by its bits, because GPUs before sm_89 have no such type."""
    return x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """As float16, which holds each exactly."""
    bits = codes.to(tl.uint16)
    return (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """From float32, to the nearest. It saturates."""
    size = tl.minimum(tl.abs(x), FP8_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    small = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # there, a float's step is 2^-9
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, small, normal) | sign).to(tl.uint8)
