"""FP8 (e4m3) weights, with a scale for each block, each row or the whole matrix."""

from math import gcd, prod

import torch
from msgspec import Struct, convert
from torch import Tensor
from torch.nn.functional import pad

from chitu.config.schema import Quant
from chitu.errors import ChituError
from chitu.ops.encoding import FLOATS, Encoded, Encoding
from chitu.weights.formats import Fields, QuantConfig, StoredModule, require, unreadable
from chitu.weights.source import Source, quantized

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # scales that are powers of two
FMT_NAMES = ["e4m3", "float8_e4m3fn"]


class FP8Config(QuantConfig, frozen=True):
    title = "FP8"

    weight_block_size: tuple[int, int] | None = None

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if fields.get("quant_method") == "compressed-tensors":
            return _compressed_tensors(fields)
        if fields.get("quant_method") not in ("fp8", "fbgemm_fp8"):
            return None
        require(fields, fmt=FMT_NAMES, expert_dtype=["fp8"])
        return convert(fields, cls)

    @classmethod
    def is_implied(cls, fields: Fields) -> bool:
        if fields["quant_method"] != "modelopt":
            return False
        nested = fields.get("quantization")
        algorithm = (nested if isinstance(nested, dict) else fields).get("quant_algo")
        if algorithm not in (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
            raise unreadable(f"ModelOpt's {algorithm}")
        return True

    @property
    def quant(self) -> Quant:
        return "fp8"

    def matches(self, module: StoredModule) -> bool:
        return module.weight_dtype == torch.float8_e4m3fn

    def read(self, module: StoredModule) -> Source:
        """Every scale multiplies, even one that is named `weight_scale_inv`."""
        outputs, inputs = module.outputs, module.inputs
        weight = module.take("weight", (outputs, inputs), [torch.float8_e4m3fn])
        scale = module.tensors.take(scale_name(module), None, [*FLOATS, *EXPONENTS])
        high, wide = self.weight_block_size or (128, 128)
        blocks = (-(-outputs // high), -(-inputs // wide))  # the last ones may be partial
        if prod(scale.shape) == 1 and scale.shape != blocks:
            high, wide = outputs, inputs
        elif scale.shape in [(outputs,), (outputs, 1)] and scale.shape != blocks:
            high, wide = 1, inputs
        elif scale.shape != blocks:
            raise ChituError(
                f"{scale_name(module)} has shape {list(scale.shape)}; blocks of {high} × {wide} "
                f"imply {list(blocks)}"
            )

        def read(rows: slice) -> Encoded:
            scales = scale_values(scale.read(...)).view(-(-outputs // high), -1)
            by_row = scales[torch.arange(rows.start, rows.stop) // high]
            return Encoded(weight.read(rows).view(torch.uint8), by_row)

        return module.source(_encoding(high, wide), read)

    def imitate(self, name: str, floats: Source) -> Source:
        if not self.weight_block_size:
            return quantized(floats, "fp8")
        (high, wide), (outputs, inputs) = self.weight_block_size, floats.shape

        def read(rows: slice) -> Encoded:
            before = rows.start % high
            whole = slice(rows.start - before, min(rows.stop + -rows.stop % high, outputs))
            weights = floats.floats(whole)
            padded = pad(weights.abs(), (0, -inputs % wide, 0, -len(weights) % high))
            largest = padded.view(-1, high, padded.shape[1] // wide, wide).amax((1, 3))
            own = slice(before, before + rows.stop - rows.start)
            scales = (largest.clamp(min=1e-30) / 448).repeat_interleave(high, 0)[own]
            codes = weights[own] / scales.repeat_interleave(wide, 1)[:, :inputs]
            return Encoded(codes.to(torch.float8_e4m3fn).view(torch.uint8), scales)

        return Source(floats.shape, _encoding(high, wide), read)


def _encoding(high: int, wide: int) -> Encoding:
    """Any part of a block has one scale too, and those of 128 rows are what kernels gain from."""
    return Encoding("float8_e4m3fn", wide, block_rows=gcd(high, 128))


def scale_name(module: StoredModule) -> str:
    names = ("weight_scale_inv", "weight_scale", "scale")
    return module.prefix + next(filter(module.has, names), names[0])


def scale_values(stored: Tensor) -> Tensor:
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype in EXPONENTS else stored).float()


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    block_structure: tuple[int, int] | None = None


class _Group(Struct):
    weights: _Weights | None = None
    format: str | None = None


def _compressed_tensors(fields: Fields) -> QuantConfig:
    groups = convert(fields.get("config_groups", {}), dict[str, _Group | list[str]])
    unpacked, blocks = ("float-quantized", "naive-quantized", "mixed-precision", None), set()
    for name, group in groups.items():
        if isinstance(group, list):  # the targets of a scheme that its name stands for
            if not name.upper().startswith("FP8"):
                raise unreadable(f"compressed-tensors' {name}")
        elif weights := group.weights:
            format_ = group.format or fields.get("format")
            is_fp8 = (weights.type, weights.num_bits, weights.symmetric) == ("float", 8, True)
            has_scales = weights.strategy in ("tensor", "channel", "block", None)
            if not (is_fp8 and has_scales and format_ in unpacked):
                raise unreadable(
                    f"compressed-tensors' {format_ or 'format'} ({weights.num_bits}-bit "
                    f"{weights.type} weights, scaled by {weights.strategy or 'tensor'})"
                )
            blocks |= {weights.block_structure} if weights.block_structure else set()
    if len(blocks) > 1:
        raise unreadable("compressed-tensors' blocks of several sizes")
    if fields.get("transform_config"):
        raise unreadable("compressed-tensors' rotations (transform_config)")
    sparsity = convert(fields.get("sparsity_config", {}), dict).get("format")
    if sparsity not in (None, "dense"):
        raise unreadable(f"compressed-tensors' {sparsity}")
    require(fields, format=[*unpacked, "dense"])
    if fields.get("format") == "dense":  # only the cache or activations have scales
        return QuantConfig()
    return convert(fields | {"weight_block_size": next(iter(blocks), None)}, FP8Config)
