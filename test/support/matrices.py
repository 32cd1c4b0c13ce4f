"""Inputs for testing one set of ops against another."""

from dataclasses import replace

import torch

from chitu.ops.encoding import COMPRESSED, E2M1, INTEGERS, WHOLE_ROW, Encoding
from chitu.ops.types import Routing
from chitu.weights.source import Source, quantized

ROUTINGS = [
    Routing(chosen=1),
    Routing(chosen=5, normalize=False, shared=True),
    Routing(chosen=4, scoring="sigmoid", scale=2.5, groups=7, kept_groups=2),
    Routing(chosen=6, scoring="sqrtsoftplus", scale=1.5),
    Routing(chosen=3, balanced=True),
]

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_HALF = {"group_size": 32, "scale_dtype": torch.float16}
_K = {"scale_dtype": torch.uint8, "super_size": 256}
_INTEGERS, _IQ4 = {"levels": INTEGERS}, {"levels": tuple(map(float, IQ4_LEVELS))}

# Block formats, as encodings. The last two are no file's: they combine what the others don't.
ENCODINGS = {
    "Q4_0": Encoding("nibble", **_HALF, **_INTEGERS, zero=8),
    "Q4_1": Encoding("nibble", **_HALF, **_INTEGERS, has_offsets=True),
    "Q5_0": Encoding("uint5", **_HALF, zero=16),
    "Q5_1": Encoding("uint5", **_HALF, has_offsets=True),
    "Q8_0": Encoding("int8", **_HALF),
    "Q2_K": Encoding("uint2", 16, **_K, scale_bits=4, has_offsets=True),
    "Q3_K": Encoding("uint3", 16, **_K, scale_bits=6, scale_zero=32, zero=4),
    "Q4_K": Encoding("nibble", 32, **_K, **_INTEGERS, scale_bits=6, has_offsets=True),
    "Q5_K": Encoding("uint5", 32, **_K, scale_bits=6, has_offsets=True),
    "Q6_K": Encoding("uint6", 16, **_K, scale_zero=128, zero=32),
    "IQ4_NL": Encoding("nibble", **_HALF, **_IQ4),
    "IQ4_XS": Encoding("nibble", 32, **_K, **_IQ4, scale_bits=6, scale_zero=32),
    "MXFP4": Encoding("nibble", 32, torch.float8_e8m0fnu, levels=E2M1),
    "NVFP4": Encoding(
        "nibble",
        16,
        torch.float8_e4m3fn,
        levels=E2M1,
        super_size=WHOLE_ROW,
        super_dtype=torch.float32,
    ),
    "uint7": Encoding("uint7", 64, has_zeros=True, has_offsets=True),
    "uneven": Encoding("uint3", 12, torch.uint8, scale_bits=5, has_offsets=True, super_size=36),
}
# What compressed-tensors and ModelOpt come to. The last is also AWQ's with small groups.
PUBLISHED = {
    "W4A16": Encoding("nibble", 128, torch.bfloat16, **_INTEGERS, zero=8),
    "W4A16 by row": Encoding("nibble", 301, torch.bfloat16, **_INTEGERS, zero=8),
    "W3A16 asymmetric": Encoding("uint3", 64, torch.float16, has_zeros=True),
    "W8A8": Encoding("int8", 301, torch.bfloat16),
    "W8A16 asymmetric": Encoding("int8", 128, has_offsets=True),
    "NVFP4": ENCODINGS["NVFP4"],
    "W4A16 in 16s": Encoding("nibble", 16, torch.bfloat16, **_INTEGERS, zero=8),
    "W4A16 in 16s, asymmetric": Encoding("nibble", 16, **_INTEGERS, has_zeros=True),
}


def activations(rows, width):
    """A view into a wider tensor, of values that rounding to bfloat16 leaves alone."""
    wider = torch.full((rows, width + 5), torch.nan)
    wider[:, 2:-3] = torch.randn(rows, width).bfloat16()
    return wider[:, 2:-3]


def packed(ops, source, bias=None, coarsest=torch.bfloat16):
    if isinstance(source, torch.Tensor):
        source = as_source(source)
    bias = None if bias is None else bias.to(ops.device.torch_device)
    matrix = ops.matrix(source.shape, source.encoding, coarsest, bias)
    for first in range(0, source.shape[0], 64):
        matrix.write_rows(first, source.read(slice(first, min(first + 64, source.shape[0]))))
    return matrix


def as_source(weights):
    return Source.of_floats(tuple(weights.shape), weights.dtype, weights.__getitem__)


def compressed(weights):
    return replace(as_source(weights), encoding=COMPRESSED)


def weights_in(format_, outputs, inputs):
    """Of a float dtype, a `quant`, one of ENCODINGS, scattered int4 groups, or a random table."""
    if format_ in ENCODINGS:
        return random_blocks(ENCODINGS[format_], outputs, inputs)
    weights = torch.randn(outputs, inputs) / inputs**0.5
    if isinstance(format_, torch.dtype):
        return as_source(weights.to(format_))
    if format_ == "compressed":
        return compressed(weights.bfloat16())
    if format_ == "table":
        source, levels = quantized(as_source(weights), "mxfp4", 64), torch.randn(16) * 3
        return replace(source, encoding=replace(source.encoding, levels=tuple(levels.tolist())))
    if format_ == "desc_act":
        return scattered(quantized(as_source(weights), "int4"))
    if format_ == "scattered":  # groups of uneven sizes, as in a rank's slice
        source = quantized(as_source(weights), "int4")
        groups = torch.randint(source.encoding.groups(inputs), (inputs,))
        return replace(source, encoding=replace(source.encoding, scattered=tuple(groups.tolist())))
    return quantized(as_source(weights), format_)


def scattered(source):
    """With the inputs dealt to the groups at random, as GPTQ's desc_act has them."""
    groups = torch.randperm(source.shape[1]) // source.encoding.group_size
    return replace(source, encoding=replace(source.encoding, scattered=tuple(groups.tolist())))


def random_blocks(encoding, outputs, inputs):
    """Random bits, under float scales that make products of about 1. It follows torch's seed."""
    rows = encoding.empty(outputs, inputs)
    for part in rows:
        if part is not None and part.dtype == torch.uint8:
            part.random_(256)
        elif part is not None:
            part.copy_(torch.rand(part.shape) + 0.5)
    factor = inputs**-0.5 / max(encoding.decode(rows, inputs).abs().mean(), 1)
    scales, offsets = rows[4:] if encoding.super_size else (rows.scales, rows.offsets)
    scales.copy_(scales.float() * factor)
    if offsets is not None:  # they about centre the weights
        offsets.copy_(offsets.float() * factor * -(2 ** (encoding.bits - 1)))
    return Source((outputs, inputs), encoding, rows.select)
