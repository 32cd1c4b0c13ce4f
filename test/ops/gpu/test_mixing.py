import pytest
import torch
from torch.testing import assert_close

from chitu.ops.reference import Ops
from support.mixing import CASES, results


@pytest.mark.parametrize("case", CASES)
def test_it_matches_the_reference(gpu_ops, case):
    ours = results(case, gpu_ops(torch.float32))
    assert_close(ours, results(case, Ops()), atol=1e-5, rtol=0)
