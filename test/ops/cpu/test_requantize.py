"""The 4-bit copy that infer.drafter=self makes of a packed matrix."""

import pytest
import torch

from chitu.ops.cpu.drafting import COPY_ENCODING
from support.matrices import packed, weights_in


@pytest.mark.parametrize("format_", ["compressed", torch.bfloat16, torch.float32, "int8", "Q6_K"])
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 768), (32, 256)])
def test_it_is_nearer_than_rounding_to_each_groups_range(native, format_, outputs, inputs):
    torch.manual_seed(0)
    source = weights_in(format_, outputs, inputs)
    original, weights = packed(native, source), source.floats(slice(0, outputs))
    copy = native.matrix(source.shape, COPY_ENCODING, torch.int8, None)
    for first in range(0, outputs, 64):
        native.requantize(original, copy, range(first, min(first + 64, outputs)))
    rounded = native.embed(torch.arange(outputs, dtype=torch.int32), copy)

    groups = weights.unflatten(1, (-1, COPY_ENCODING.group_size))
    low = groups.amin(2, True)
    step = (groups.amax(2, True) - low) / 15
    plain = (((groups - low) / step).round() * step + low).flatten(1)
    assert (rounded - weights).norm() < 0.99 * (plain - weights).norm()


def test_zeros_and_a_ragged_width(native):
    weights = torch.zeros(5, 77)
    weights[1], weights[2, 70] = 0.25, 1
    copy = native.matrix((5, 77), COPY_ENCODING, torch.int8, None)
    native.requantize(packed(native, weights), copy, range(5))
    assert (native.embed(torch.arange(5, dtype=torch.int32), copy) - weights).abs().max() < 1e-3
