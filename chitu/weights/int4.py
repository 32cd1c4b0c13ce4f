"""What quant=int4 makes of a matrix: how wide its codes are, and a search for each group's scale.

A weight's error matters as much as its input is large. So the search minimises the squared error
weighted by each input's mean square, which is its *importance*. The stored results depend on
everything in this file: after a change, raise VERSION in `int4_cache.py`.
"""

import re
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from chitu.ops.encoding import Encoded, Encoding, pack_bits
from chitu.weights.formats.gguf import BLOCK_TYPES
from chitu.weights.parameters import Parameters, Role, Shape, VectorParameter
from chitu.weights.source import Source, WeightReader

# GGUF's types, which have the fastest kernels: for rows of whole super-blocks, and for others.
_SUPER = 256
_NARROW, _WIDER, _WIDEST = ("Q4_K", "Q4_1"), ("Q5_K", "Q5_1"), ("Q6_K", "Q5_1")
# Attention's values do the most harm for their size. These matrices make them, in each family.
_MAKES_VALUES = re.compile(r"\.(v_proj|qkv_proj|c_attn|kv_a_proj_with_mqa|kv_b_proj|wkv)\.")

# The grids that are tried, by how many steps their ends lie inside the group's range. These six
# were picked greedily on trained weights, where ten more lowered the error by only 2%.
_INSETS = torch.tensor([(0, 0), (0.6, -0.2), (-0.2, 0.4), (0.4, 0), (0.2, 0.4), (0, -0.4)])
_SYMMETRIC_INSETS = torch.tensor([0, 0.4, -0.4, -0.8, -1.2, -1.6])
_BLOCK = 1 << 19  # weights that are searched at a time. With fewer, threads queue for Python's lock
_FLOOR = 0.02  # of a group's importance, is spread evenly: the text can't show every use
_TINY = 1e-20


@dataclass(frozen=True)
class Target:
    """A whole matrix of a checkpoint, and the encoding that it will have."""

    floats: Source
    encoding: Encoding

    @property
    def size(self) -> int:
        return self.encoding.size(*self.floats.shape)

    def fitted(self, importance: Tensor | None = None) -> Source:
        """`importance` has a value for each input. Without it, a grid spans its group's range."""
        encoding, (outputs, inputs) = self.encoding, self.floats.shape
        size, insets = encoding.group_size, _INSETS if encoding.has_offsets else _SYMMETRIC_INSETS
        insets = insets[:1] if importance is None else insets
        height = max(_BLOCK // inputs // 32, 1) * 32

        def read(rows: slice) -> Encoded:
            w = _grouped(torch.ones(1, inputs) if importance is None else importance[None], size)
            w = w * _inverse(w.sum(0)) + _grouped(torch.full((1, inputs), _FLOOR / size), size)
            w /= w.sum(0)
            # Blocks start at fixed rows, since their shape decides the order of torch's sums.
            first = rows.start - rows.start % height
            stop = min(rows.stop + -rows.stop % height, outputs)
            blocks = self.floats.floats(slice(first, stop)).split(height)
            parts = [_encode(_grouped(x, size), w, insets, encoding, inputs) for x in blocks]
            joined = Encoded._make(
                None if each[0] is None else torch.cat(each) for each in zip(*parts, strict=True)
            )
            return joined.select(slice(rows.start - first, rows.stop - first))

        return Source(self.floats.shape, encoding, read)


class Int4Reader:
    """Quantises whole rows, which are cut afterwards, so that every layout has the same weights."""

    def __init__(self, floats: WeightReader, parameters: Parameters) -> None:
        self._floats = floats
        self.targets: dict[str, Target] = {}
        self.searched: dict[str, Source] = {}  # any other target is only rounded
        for matrix in parameters.matrices:
            for shard in matrix.shards if matrix.role in ("projection", "table") else ():
                if not (source := floats.matrix(shard.name, shard.shape)).encoding.low_bit:
                    encoding = _encoding(shard.name, source.shape[1], matrix.role)
                    self.targets[shard.name] = Target(source, encoding)

    def vector(self, vector: VectorParameter) -> Tensor:
        return self._floats.vector(vector)

    def matrix(self, name: str, shape: Shape) -> Source:
        if name not in self.targets:
            return self._floats.matrix(name, shape)
        return self.searched.get(name) or self.targets[name].fitted()


def _encoding(name: str, inputs: int, role: Role) -> Encoding:
    """It depends on no weight, so that memory can be planned before a download."""
    types = _WIDEST if role == "table" else _WIDER if _MAKES_VALUES.search(name) else _NARROW
    return BLOCK_TYPES[types[inputs % _SUPER > 0]].encoding


# Below, weights `x` are [inputs of a group, rows, groups], so that a group's sum adds whole
# vectors. Their importance `w` is [inputs of a group, 1, groups], and sums to 1 in each group.


def _grouped(rows: Tensor, size: int) -> Tensor:
    groups = pad(rows, (0, -rows.shape[1] % size)).reshape(len(rows), -1, size)
    return groups.permute(2, 0, 1).contiguous()


def _encode(x: Tensor, w: Tensor, insets: Tensor, encoding: Encoding, inputs: int) -> Encoded:
    """Each of scale, offset and codes is chosen once those before it are rounded for storage."""
    top, groups = 2**encoding.bits - 1, _SUPER // encoding.group_size
    offsets = super_scales = super_offsets = None
    if not encoding.has_offsets:
        scale = _search_symmetric(x, w, insets, encoding.zero)
        scale, scales, super_scales = _two_levels(scale, groups, -127, 127)
        scales = pack_bits(scales + encoding.scale_zero, 8)
        offset = -encoding.zero * scale
    else:
        scale, mean_code, mean = _search(x, w, insets, top, reach_zero=bool(encoding.super_size))
        if encoding.super_size:  # whose offsets can't be positive
            scale = scale.maximum(mean * _inverse(mean_code))
            scale, scales, super_scales = _two_levels(scale, groups, 0, 63)
            depth = (scale * mean_code - mean).clamp(min=0)
            depth, offsets, super_offsets = _two_levels(depth, groups, 0, 63)
            offset, super_offsets = -depth, -super_offsets
            scales, offsets = pack_bits(scales, 6), pack_bits(offsets, 6)
        else:
            scale = (scales := scale.half()).float()
            offset = (offsets := (mean - scale * mean_code).half()).float()
    codes = (x - offset).mul_(_inverse(scale)).round_().clamp_(0, top).to(torch.uint8)
    codes = pack_bits(codes.permute(1, 2, 0).flatten(1)[:, :inputs], encoding.bits)
    return Encoded(codes, scales, None, offsets, super_scales, super_offsets)


def _search(
    x: Tensor, w: Tensor, insets: Tensor, top: int, *, reach_zero: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds to each grid, fits a line from the codes to the weights, and keeps the best fit.

    Gives that line's slope and a point on it: the weighted means of the codes and the weights.
    """
    mean = (w * x).sum(0)
    x = x - mean
    low, high = x.amin(0), x.amax(0)
    low = low.minimum(-mean) if reach_zero else low
    below, above = insets.T[..., None, None]
    gains = (top + below + above) * _inverse(high - low)  # [grids, rows, groups]
    shifts = -below - low * gains
    mean_codes, squares, covariances = sums = torch.empty(3, *gains.shape)
    codes, weighted = torch.empty_like(x), torch.empty_like(x)
    for gain, shift, (first, second, third) in zip(gains, shifts, sums.unbind(1), strict=True):
        torch.addcmul(shift, x, gain, out=codes).round_().clamp_(0, top)
        torch.sum(torch.mul(w, codes, out=weighted), 0, out=first)
        torch.sum(codes.mul_(weighted), 0, out=second)
        torch.sum(weighted.mul_(x), 0, out=third)
    slopes = covariances / (squares - mean_codes.square()).clamp(min=1e-4)
    best = (slopes * covariances).max(0, keepdim=True).indices  # it explains the most variance
    return slopes.gather(0, best)[0], mean_codes.gather(0, best)[0], mean


def _search_symmetric(x: Tensor, w: Tensor, insets: Tensor, zero: int) -> Tensor:
    """The same, for a line through 0. The largest weight takes the end that has one more code."""
    low, high = x.amin(0), x.amax(0)
    gains = -(zero + insets[:, None, None]) * _inverse(torch.where(high > -low, high, low))
    squares, products = sums = torch.empty(2, *gains.shape)
    codes, weighted = torch.empty_like(x), torch.empty_like(x)
    for gain, (first, second) in zip(gains, sums.unbind(1), strict=True):
        torch.mul(x, gain, out=codes).round_().clamp_(-zero, zero - 1)
        torch.sum(codes.mul_(torch.mul(w, codes, out=weighted)), 0, out=first)
        torch.sum(weighted.mul_(x), 0, out=second)
    slopes: Tensor = products * _inverse(squares)
    return slopes.gather(0, (slopes * products).max(0, keepdim=True).indices)[0]


def _two_levels(values: Tensor, groups: int, low: int, high: int) -> tuple[Tensor, Tensor, Tensor]:
    """The values as rounded, their integers, and the float16 that each run of `groups` shares."""
    values = values.unflatten(1, (-1, groups))
    shared = (values.abs().amax(2, keepdim=True) / high).half()
    integers = (values * _inverse(shared.float())).round().clamp(low, high)
    return (integers * shared).flatten(1), integers.flatten(1), shared[..., 0]


def _inverse(x: Tensor) -> Tensor:
    """0 for 0, so that a group of zeros gets codes that are numbers."""
    return torch.where(x.abs() > _TINY, x.reciprocal(), 0)
