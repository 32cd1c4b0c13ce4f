"""FP8 (e4m3) weights, with a scale for each block, each row or the whole matrix."""

from math import gcd, prod

import torch
from msgspec import convert
from torch import Tensor
from torch.nn.functional import pad

from chitu.config.schema import Quant
from chitu.errors import ChituError
from chitu.ops.encoding import FLOATS, Encoded, Encoding
from chitu.weights.formats import Fields, QuantConfig, StoredModule, require, wildcards
from chitu.weights.source import Source, quantized

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # scales that are powers of two
FMT_NAMES = ["e4m3", "float8_e4m3fn"]


class FP8Config(QuantConfig, frozen=True):
    title = "FP8"

    weight_block_size: tuple[int, int] | None = None

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if fields.get("quant_method") not in ("fp8", "fbgemm_fp8"):
            return None
        require(fields, fmt=FMT_NAMES, expert_dtype=["fp8"])
        exclude = convert(fields.get("exclude", []), list[str])
        exclude = exclude + wildcards(fields.get("modules_to_not_convert", []))
        return convert(fields | {"exclude": exclude}, cls)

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
        blocks = block_counts(module, (high, wide))
        if prod(scale.shape) == 1 and scale.shape != blocks:
            high, wide = outputs, inputs
        elif scale.shape in [(outputs,), (outputs, 1)] and scale.shape != blocks:
            high, wide = 1, inputs
        elif scale.shape not in [blocks, (blocks[0], 1, blocks[1], 1)]:  # the last is ModelOpt's
            raise ChituError(
                f"{scale_name(module)} has shape {list(scale.shape)}; blocks of {high} × {wide} "
                f"imply {list(blocks)}"
            )

        def read(rows: slice) -> Encoded:
            first, stop = rows.start // high, -(-rows.stop // high)
            own = scale.read(slice(first, stop) if scale.shape else ...)
            scales = scale_values(own).reshape(stop - first, -1)
            by_row = scales[torch.arange(rows.start, rows.stop) // high - first]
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


def block_counts(module: StoredModule, block: tuple[int, int]) -> tuple[int, int]:
    """The last ones may be partial."""
    return -(-module.outputs // block[0]), -(-module.inputs // block[1])


def scale_name(module: StoredModule) -> str:
    names = ("weight_scale_inv", "weight_scale", "scale")
    return module.prefix + next(filter(module.has, names), names[0])


def scale_values(stored: Tensor) -> Tensor:
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype in EXPONENTS else stored).float()
