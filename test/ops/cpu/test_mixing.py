import pytest
from torch.testing import assert_close

from chitu.ops.reference import Ops
from support.mixing import CASES, results


@pytest.mark.parametrize("case", CASES)
def test_it_matches_the_reference_on_any_threads(native, one_thread, case):
    ours = results(case, native)
    assert_close(ours, results(case, Ops()), atol=1e-5, rtol=0)
    assert_close(ours, results(case, one_thread), atol=0, rtol=0)
