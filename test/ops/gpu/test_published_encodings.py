"""compressed-tensors' and ModelOpt's encodings in Triton's GEMM."""

import pytest
import torch
from torch.testing import assert_close

from chitu.ops.reference import Ops
from support.matrices import PUBLISHED, activations, packed, random_blocks


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize(("dtype", "close"), [(torch.float32, 2e-5), (torch.bfloat16, 4 * 2**-7)])
def test_they_are_multiplied_packed(gpu_ops, name, dtype, close):
    torch.manual_seed(0)
    ops, reference, x = gpu_ops(dtype), Ops(), activations(3, 301)
    source = random_blocks(PUBLISHED[name], 9, 301)
    got = ops.linear(x.to(ops.device.torch_device, dtype), [packed(ops, source, None, dtype)])
    expected = reference.linear(x, [packed(reference, source, None, dtype)])
    assert_close(got.float().cpu(), expected, atol=close, rtol=close)
