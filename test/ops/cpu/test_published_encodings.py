"""compressed-tensors' and ModelOpt's encodings on the integer tile."""

import pytest
import torch
from torch.testing import assert_close

from chitu.ops.cpu.matrix import has_integer_tile
from support.matrices import PUBLISHED, packed, random_blocks


@pytest.mark.parametrize("name", PUBLISHED)
def test_only_the_inputs_are_rounded_and_a_row_keeps_its_bits(native, one_thread, name):
    torch.manual_seed(0)
    source, x = random_blocks(PUBLISHED[name], 70, 301), torch.randn(45, 301)
    x[0], x[1] = 1, -1  # the largest sums
    chunks = torch.nn.functional.pad(x, (0, 19)).view(45, -1, 32)
    largest = chunks.abs().amax(2, True)
    levels = (chunks * (torch.tensor(127.0) / largest)).round()
    rounded = (levels * largest / 127).flatten(1)[:, :301]
    assert has_integer_tile(source.encoding, 301)
    matrices = [packed(native, source, coarsest=torch.int8)]
    every = native.linear(x, matrices)
    assert_close(every, rounded @ source.floats(slice(0, 70)).T, atol=2e-5, rtol=2e-5)
    assert all(one_thread.linear(x[:rows], matrices).equal(every[:rows]) for rows in range(1, 20))
