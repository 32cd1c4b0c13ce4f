"""Inputs for testing one set of ops against another."""

from dataclasses import replace

import torch

from chitu.ops.encoding import COMPRESSED
from chitu.ops.interface import Routing
from chitu.weights.quantize import quantized
from chitu.weights.source import Source

ROUTINGS = [
    Routing(chosen=1),
    Routing(chosen=5, normalize=False, shared=True),
    Routing(chosen=4, scoring="sigmoid", scale=2.5, groups=7, kept_groups=2),
    Routing(chosen=6, scoring="sqrtsoftplus", scale=1.5),
    Routing(chosen=3, balanced=True),
]


def activations(rows, width):
    """A view into a wider tensor, of values that rounding to bfloat16 leaves alone."""
    wider = torch.full((rows, width + 5), torch.nan)
    wider[:, 2:-3] = torch.randn(rows, width).bfloat16()
    return wider[:, 2:-3]


def packed(ops, source, bias=None, coarsest=torch.bfloat16):
    if isinstance(source, torch.Tensor):
        source = as_source(source)
    bias = None if bias is None else bias.to(ops.device.place)
    matrix = ops.matrix(source.shape, source.encoding, coarsest, bias)
    for first in range(0, source.shape[0], 64):
        matrix.write_rows(first, source.read(slice(first, min(first + 64, source.shape[0]))))
    return matrix


def as_source(weights):
    return Source.of_floats(tuple(weights.shape), weights.dtype, weights.__getitem__)


def compressed(weights):
    return replace(as_source(weights), encoding=COMPRESSED)


def weights_in(format_, outputs, inputs):
    """Of a float dtype, a `quant`, 4-bit integers whose groups are scattered, or NF4's like."""
    weights = torch.randn(outputs, inputs) / inputs**0.5
    if isinstance(format_, torch.dtype):
        return as_source(weights.to(format_))
    if format_ == "compressed":
        return compressed(weights.bfloat16())
    if format_ == "table":
        source, levels = quantized(as_source(weights), "mxfp4", 64), torch.randn(16) * 3
        return replace(source, encoding=replace(source.encoding, levels=tuple(levels.tolist())))
    source = quantized(as_source(weights), "int4" if format_ == "scattered" else format_)
    if format_ == "scattered":
        groups = tuple((torch.randperm(inputs) // 32).tolist())
        return replace(source, encoding=replace(source.encoding, scattered=groups))
    return source
