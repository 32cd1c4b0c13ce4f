"""What the Triton kernels share: tile sizes for each architecture, and number conversions."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from chitu.ops.gpu.device import Gpu

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
FP8_MAX = tl.constexpr(448.0)
SQRT_2_OVER_PI = tl.constexpr(math.sqrt(2 / math.pi))
# These start at any row of a buffer, and a kernel is not to be compiled anew for that.
UNALIGNED_ROWS = {"do_not_specialize_on_alignment": ["slots", "positions", "table"]}


class Tile(NamedTuple):
    rows: int
    columns: int  # outputs of a GEMM, or keys of attention
    depth: int  # inputs that a GEMM takes at a time, or a program's channels of a value (0: all)
    warps: int
    stages: int
    programs: int = 0  # for each processor. With fewer, a GEMM's inputs or the keys are split
    swapped: bool = False  # weights are the first operand, the one that must have 64 rows

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


ANY = 1 << 31
# By architecture and kind, and then by the most rows that a GEMM's tile is for. A GEMM multiplies
# 16-bit "floats" or "fp8", or gives a "router" its float32. Attention's kind is its phase, and
# "wide" is for values of over 128 channels. They come from the compiler's reports, not timings.
TILES = {
    "sm_90": {  # 227 KiB. Its quickest instructions take 64 rows of the first operand
        "floats": {
            16: Tile(16, 64, 128, 4, 4, 4, True),
            64: Tile(64, 64, 128, 4, 3, 2, True),
            ANY: Tile(128, 128, 64, 8, 3, 0, True),
        },
        "fp8": {
            16: Tile(16, 64, 128, 4, 5, 4, True),
            64: Tile(64, 64, 128, 4, 4, 2, True),
            ANY: Tile(64, 128, 128, 4, 4),
        },
        "router": {64: Tile(16, 16, 128, 4, 3, 2), ANY: Tile(128, 64, 64, 4, 3, 1, True)},
        "decode": {ANY: Tile(16, 64, 0, 4, 5, 3)},
        "prefill": {ANY: Tile(128, 64, 0, 8, 5, 1)},
        "decode wide": {ANY: Tile(16, 32, 0, 4, 5, 2)},
        "prefill wide": {ANY: Tile(64, 32, 256, 8, 3, 1)},
    },
    "sm_80": {  # 99 KiB, which is all that sm_86, sm_89 and sm_120 have
        "floats": {
            16: Tile(16, 32, 256, 4, 3, 2),
            128: Tile(64, 64, 64, 4, 4, 1),
            ANY: Tile(128, 128, 64, 8, 3),
        },
        "fp8": {
            16: Tile(16, 32, 128, 4, 4, 2),
            128: Tile(64, 64, 128, 4, 3, 1),
            ANY: Tile(128, 128, 128, 8, 2),
        },
        "router": {64: Tile(16, 16, 128, 4, 3, 2), ANY: Tile(64, 64, 64, 4, 3, 1)},
        "decode": {ANY: Tile(16, 64, 0, 4, 2, 2)},
        "prefill": {ANY: Tile(128, 32, 0, 8, 3, 1)},
        "decode wide": {ANY: Tile(16, 32, 0, 8, 2, 1)},
        "prefill wide": {ANY: Tile(32, 32, 0, 8, 2, 1)},
    },
    "gfx942": {  # 64 KiB, and a warp of 64
        "floats": {
            16: Tile(16, 64, 128, 4, 2),
            128: Tile(64, 64, 64, 4, 2),
            ANY: Tile(128, 128, 64, 8, 2),
        },
        "router": {64: Tile(16, 16, 128, 4, 2), ANY: Tile(64, 64, 64, 4, 2)},
        "decode": {ANY: Tile(16, 64, 0, 4, 1, 2)},
        "prefill": {ANY: Tile(128, 64, 0, 4, 1, 1)},
        "decode wide": {ANY: Tile(16, 32, 0, 4, 1, 1)},
        "prefill wide": {ANY: Tile(32, 32, 0, 4, 1, 1)},
    },
}
FLOAT32_TILE = Tile(16, 16, 32, 4, 1, 2)  # float32 has no matrix units, and is not for speed


def tile_for(gpu: Gpu, kind: str, rows: float = 0) -> Tile:
    nvidia = "sm_90" if gpu.capability // 10 in (9, 10) else "sm_80"
    tiles = TILES[nvidia if gpu.capability else "gfx942"][kind]
    return next(tile for most, tile in tiles.items() if rows <= most)


def tile_side(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


@triton.constexpr_function
def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@triton.jit
def await_inputs() -> None:
    """Every kernel calls this before it touches anything but weights. See `Gpu.options`."""
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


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
    """Bytes stand for FP8."""
    if at.dtype.element_ty == tl.uint8:
        tl.store(at, to_fp8(x), mask=mask)
    else:
        tl.store(at, as_type(x, at.dtype.element_ty), mask=mask)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # so small, at times, that adding it to 1 would lose it
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def activated(
    z: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """act(z), times `up` unless that is None."""
    if LIMIT is not None:
        z = tl.where(z > LIMIT, LIMIT, z)
    if ACTIVATION == "sigmoid":
        z = tl.sigmoid(z)
    elif ACTIVATION == "silu":
        z *= tl.sigmoid(z)
    elif ACTIVATION == "relu2":
        z = tl.where(z < 0, 0.0, z * z)
    elif ACTIVATION == "swiglu_oai":
        z *= tl.sigmoid(1.702 * z)
    elif ACTIVATION == "gelu":
        z *= 0.5 + 0.5 * tl.erf(z * 0.5**0.5)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        z *= tl.sigmoid((z + 0.044715 * z * z * z) * SQRT_2_OVER_PI * 2)  # (1 + tanh) / 2
    if up is not None:
        if LIMIT is not None:
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        z *= up + 1 if ACTIVATION == "swiglu_oai" else up
    return z


def as_bytes_if_fp8(x: Tensor) -> Tensor:
    """Kernels convert FP8 by its bits, because GPUs before sm_89 have no such type."""
    return x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """As float16, which holds each exactly."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        values = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """From float32, to the nearest. It saturates."""
    if not INTERPRETED and cuda_capability_geq(9):  # sm_89 would round twice
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # there, a float's step is 2^-9
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (tl.where(size < 0.015625, small, normal) | sign).to(tl.uint8)
    return codes


@triton.jit
def load_entries(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Bytes stand for FP8."""
    values = tl.load(at, mask=mask, other=0)
    if at.dtype.element_ty == tl.uint8:
        values = from_fp8(values)
    return values


@triton.jit
def load_channels(
    lines: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, SIDE: tl.constexpr
) -> tl.tensor:
    """SIDE channels of each line from FIRST on, with zeros from END on."""
    channel = FIRST + tl.arange(0, SIDE)[None, :]
    real = mask[:, None] & ((channel < END) | (FIRST + SIDE <= END))
    return load_entries(lines[:, None] + channel, real)
