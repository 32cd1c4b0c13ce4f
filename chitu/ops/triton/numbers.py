"""What kernels share about number formats."""

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
FP8_LARGEST = tl.constexpr(448.0)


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
def put(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at, as_type(x, at.dtype.element_ty), mask=mask)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # so small, at times, that adding it to 1 would lose it
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


# FP8 is held as bytes, and converted by its bits: older cards have no such type at all.


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """As float16, which holds each exactly."""
    bits = codes.to(tl.uint16)
    return (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """From float32, to the nearest. It saturates."""
    size = tl.minimum(tl.abs(x), FP8_LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    small = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # there, a float's step is 2^-9
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, small, normal) | sign).to(tl.uint8)
