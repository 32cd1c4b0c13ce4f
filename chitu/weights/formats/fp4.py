"""Pairs of e2m1 codes in bytes, the first in the low nibble, as several tools store them.

MXFP4 has a power of two for each 32 inputs. NVFP4 has an e4m3 scale for each 16, and one float32
for the whole matrix.
"""

from dataclasses import replace
from math import prod

import torch

from chitu.errors import ChituError
from chitu.ops.encoding import E2M1, WHOLE_ROW, Encoded, Encoding, join_nibbles
from chitu.weights.formats import StoredModule
from chitu.weights.formats.fp8 import EXPONENTS
from chitu.weights.source import MXFP4, Source, in_groups, largest, nearest_e2m1, quantized

MXFP4_E8M0 = replace(MXFP4, scale_dtype=torch.float8_e8m0fnu)
NVFP4 = Encoding(
    "nibble", 16, torch.float8_e4m3fn, levels=E2M1, super_size=WHOLE_ROW, super_dtype=torch.float32
)


def read_mxfp4(module: StoredModule, codes: str, scales: str, *, in_blocks: bool = False) -> Source:
    """The tensors have these names. `in_blocks` says that codes are [outputs, groups, 16]."""
    width, groups = -(-module.inputs // 2), MXFP4.groups(module.inputs)
    row = (groups, 16) if in_blocks else (width,)
    pairs = module.take(codes, (module.outputs, *row), [torch.uint8])
    exponents = module.take(scales, (module.outputs, groups), EXPONENTS)
    return module.source(
        MXFP4_E8M0,
        lambda rows: Encoded(
            pairs.read(rows).flatten(1)[:, :width], exponents.read(rows).view(torch.float8_e8m0fnu)
        ),
    )


def imitate_mxfp4(floats: Source) -> Source:
    return quantized(floats, "mxfp4", like=MXFP4_E8M0)


def read_nvfp4(module: StoredModule, codes: str, global_scale: str, *, divides: bool) -> Source:
    """The tensors have these names. One tool's global scale multiplies, and another's divides."""
    outputs, inputs = module.outputs, module.inputs
    pairs = module.take(codes, (outputs, -(-inputs // 2)), [torch.uint8])
    scales = module.take("weight_scale", (outputs, NVFP4.groups(inputs)), [torch.float8_e4m3fn])
    shared = module.take(global_scale, None)
    if prod(shared.shape) != 1:
        raise ChituError(
            f"{module.prefix}{global_scale} has shape {list(shared.shape)}; it must be one number"
        )

    def read(rows: slice) -> Encoded:
        factor = shared.read(...).float().reshape(1, 1).repeat(rows.stop - rows.start, 1)
        return Encoded(
            pairs.read(rows), scales.read(rows), super_scales=1 / factor if divides else factor
        )

    return module.source(NVFP4, read)


def imitate_nvfp4(floats: Source) -> Source:
    """Each row has a global scale of its own, so that it depends on no other row."""

    def read(rows: slice) -> Encoded:
        groups = in_groups(floats.floats(rows), NVFP4.group_size)
        exact = largest(groups) / 6
        shared = exact.amax(1, True) / 448
        scales = (exact / shared).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        codes = nearest_e2m1(groups / (scales.float() * shared)).flatten(1)[:, : floats.shape[1]]
        return Encoded(join_nibbles(codes), scales[..., 0], super_scales=shared[..., 0])

    return Source(floats.shape, NVFP4, read)
