"""GPTQ's, compressed-tensors' and ModelOpt's encodings on the integer tile."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from chitu.ops.cpu.drafting import COPY_ENCODING
from chitu.ops.cpu.matrix import has_integer_tile
from chitu.ops.reference import Ops
from chitu.ops.types import Routing
from chitu.weights.precision import Precision
from support.matrices import PUBLISHED, packed, random_blocks, scattered

TIGHT = {"atol": 2e-5, "rtol": 2e-5}
GROUPED = ["W4A16", "W3A16 asymmetric", "W8A16 asymmetric", "W4A16 in 16s, asymmetric"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scattered_blocks(name, outputs, inputs):
    return scattered(random_blocks(PUBLISHED[name], outputs, inputs))


@pytest.mark.parametrize(
    ("name", "make"),
    [(name, lambda source: source) for name in PUBLISHED] + [(n, scattered) for n in GROUPED],
)
def test_only_the_inputs_are_rounded_and_a_row_keeps_its_bits(native, one_thread, name, make):
    source, x = make(random_blocks(PUBLISHED[name], 70, 301)), torch.randn(45, 301)
    x[0], x[1] = 1, -1  # the largest sums
    order = source.encoding.group_of(301).argsort(stable=True)
    chunks = torch.nn.functional.pad(x[:, order], (0, 19)).view(45, -1, 32)
    largest = chunks.abs().amax(2, True)
    levels = (chunks * (torch.tensor(127.0) / largest)).round()
    rounded = (levels * largest / 127).flatten(1)[:, :301]
    assert has_integer_tile(source.encoding, 301)
    matrices = [packed(native, source, coarsest=torch.int8)]
    every = native.linear(x, matrices)
    assert_close(every, rounded @ source.floats(slice(0, 70))[:, order].T, **TIGHT)
    assert all(one_thread.linear(x[:rows], matrices).equal(every[:rows]) for rows in range(1, 20))


@pytest.mark.parametrize("coarsest", [torch.int8, torch.float32])
def test_each_matrix_of_a_product_has_its_own_order(native, coarsest):
    first, second = (scattered_blocks("W4A16", 64, 512) for _ in range(2))
    sources = [first, second, random_blocks(PUBLISHED["W4A16"], 64, 512), first]
    x, matrices = torch.randn(9, 512), [packed(native, s, None, coarsest) for s in sources]
    alone = [native.linear(x, [matrix]) for matrix in matrices]
    assert native.linear(x, matrices).equal(torch.cat(alone, 1))
    gated = torch.nn.functional.silu(alone[0]) * alone[1]
    assert_close(native.linear(x, matrices[:2], "silu"), gated, **TIGHT)


def test_experts_gather_both_rows_and_inputs(native):
    x = torch.randn(20, 160)
    ids, weights = native.route(torch.randn(20, 3), None, Routing(chosen=2), None)
    shapes = 3 * [(192, 160), (192, 160), (160, 192)]
    sources = [scattered_blocks("W3A16 asymmetric", *shape) for shape in shapes]
    ours, theirs = (
        ops.experts(
            x, ids, weights, [packed(ops, s, None, torch.float32) for s in sources], range(3)
        )
        for ops in (native, Ops())
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("inputs", [301, 384])
def test_a_sorted_matrix_is_read_back_in_the_models_order(native, name, inputs):
    source, tokens = scattered_blocks(name, 40, inputs), torch.arange(40).int()
    matrix = packed(native, source, coarsest=torch.int8)
    weights = native.embed(tokens, matrix)
    assert_close(weights, source.floats(slice(0, 40)), atol=1e-7, rtol=1e-6)

    def copied(original):
        copy = native.matrix(source.shape, COPY_ENCODING, torch.int8, None)
        native.requantize(original, copy, range(40))
        return native.embed(tokens, copy)[:, :256]  # the last group takes in the padding

    assert copied(matrix).equal(copied(packed(native, weights)))


def test_a_slice_of_scattered_groups_uses_floats(native):
    part = scattered_blocks("W4A16", 40, 1024).part(range(40), range(512, 1024))
    x = torch.randn(5, 512)
    assert not has_integer_tile(part.encoding, 512)
    product = native.linear(x, [packed(native, part, None, torch.float32)])
    assert_close(product, x @ part.floats(slice(0, 40)).T, **TIGHT)
    allowed, floats = (packed(native, part, None, to) for to in (torch.int8, torch.bfloat16))
    assert native.linear(x, [allowed]).equal(native.linear(x, [floats]))


@pytest.mark.parametrize(
    ("on_gpu", "on_host", "inputs", "ragged"),
    [
        (False, False, 512, False),
        (False, False, 256, True),
        (True, False, 512, True),
        (True, True, 512, False),
    ],
)
def test_scattered_groups_are_ragged_on_a_gpu_or_in_a_slice(on_gpu, on_host, inputs, ragged):
    part = scattered_blocks("W4A16", 1, 512).part(range(1), range(inputs))
    matrix = SimpleNamespace(on_host=on_host, shape=part.shape)
    assert Precision(torch.bfloat16, on_gpu=on_gpu).is_ragged(matrix, part.encoding) == ragged
