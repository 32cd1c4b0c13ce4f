"""Each native kernel against its reference op, on shapes that fit no vector, in every build."""

import pytest
import torch
from torch.testing import assert_close

from chitu.errors import ChituError
from chitu.ops.cpu.builds import choose_build, supported_builds
from chitu.ops.reference import ReferenceOps

REFERENCE = ReferenceOps()
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
TIGHT = {"atol": 2e-5, "rtol": 2e-5}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def activations(rows, width):
    """A view into a wider tensor, of values that rounding to bfloat16 leaves alone."""
    wider = torch.full((rows, width + 5), torch.nan)
    wider[:, 2:-3] = torch.randn(rows, width).bfloat16()
    return wider[:, 2:-3]


def packed(ops, weights, gated=False):
    matrix = ops.matrix(len(weights) // (1 + gated), weights.shape[1], weights.dtype, gated)
    for first in range(0, len(weights), 7):
        matrix.write_rows(first, weights[first : first + 7])
    return matrix


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 1), (2, 33, 31), (5, 17, 65), (13, 95, 127), (29, 64, 2081), (401, 47, 50)],
)
def test_linear(native, dtype, gated, rows, outputs, inputs):
    weights = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(dtype)
    x = activations(rows, inputs)
    for bias in (None, torch.randn(len(weights))):
        expected = REFERENCE.linear(x, packed(REFERENCE, weights, gated), bias)
        assert_close(native.linear(x, packed(native, weights, gated), bias), expected, **TIGHT)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_among_any_rows_on_any_threads(native, one_thread, dtype):
    matrix = packed(native, torch.randn(2 * 37, 1111).to(dtype), gated=True)
    x = torch.randn(400, 1111)
    alone = torch.cat([one_thread.linear(row[None], matrix) for row in x])
    for rows in [*range(1, 31), 113, 400]:
        assert native.linear(x[:rows], matrix).equal(alone[:rows])


def test_the_gate_saturates(native):
    weights = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4], *[[1.0]] * 5])
    y = native.linear(torch.ones(1, 1), packed(native, weights, gated=True))
    assert_close(y, torch.tensor([[0.0, 0.0, 0.0, 90.0, 1e4]]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed(native, dtype):
    table = (torch.randn(77, 43) * torch.logspace(-7, 3, 43)).to(dtype)  # subnormal halves too
    tokens = torch.randint(77, (300,), dtype=torch.int32)
    assert native.embed(tokens, packed(native, table)).equal(table[tokens].float())


@pytest.mark.parametrize(("rows", "heads", "width"), [(1, 1, 1), (3, 5, 19), (70, 1, 333)])
def test_norms(native, rows, heads, width):
    x, weight = activations(rows, heads * width), torch.randn(width)
    assert_close(native.norm(x, weight, 1e-2), REFERENCE.norm(x, weight, 1e-2), **TIGHT)

    weight, residual = torch.randn(heads * width), activations(rows, heads * width)
    summed = residual.clone()
    expected = REFERENCE.add_norm(x, summed, weight, 1e-2)
    assert_close(native.add_norm(x, residual, weight, 1e-2), expected, **TIGHT)
    assert residual.equal(summed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "heads", "width"), [(1, 1, 2), (3, 5, 22), (99, 3, 70)])
def test_rotate(native, dtype, rows, heads, width):
    table = torch.randn(50, width).to(dtype)
    positions = torch.randint(50, (rows,), dtype=torch.int32)
    x = activations(rows, heads * width)
    expected = x.clone()
    REFERENCE.rotate(expected, positions, table)
    native.rotate(x, positions, table)
    assert_close(x, expected, **TIGHT)


def test_a_replay_computes_on_the_rows_and_values_of_the_moment(native):
    x, weight = torch.zeros(40, 33), torch.randn(33)
    matrix = packed(native, torch.randn(66, 33))

    def forward(x):
        for _ in range(5):
            kept = native.linear(x, matrix)[:, 33:]  # only a view keeps this buffer in use
            x = native.add_norm(kept, native.linear(x, matrix)[:, :33], weight, 1e-5)
        return x

    replay = native.record(lambda: forward(x))
    for rows in (40, 1, 17):
        x.normal_()
        assert replay(rows).equal(forward(x[:rows]))


def test_a_recording_rejects_a_torch_op(native):
    x, weight = torch.ones(2, 4), torch.ones(4)
    with pytest.raises(RuntimeError, match=r"aten\.mul.* can't be replayed"):
        native.record(lambda: native.norm(x, weight, 0.0) * 2)
    assert native.norm(x, weight, 0.0).equal(x)


def test_choosing_a_build():
    assert choose_build(None) == supported_builds()[0]
    assert choose_build("generic") == "generic"
    with pytest.raises(ChituError, match=r"CHITU_CPU_ISA=mmx: .* generic"):
        choose_build("mmx")
