"""bfloat16 in 12 bits gives the very bits of bfloat16 in 16."""

import pytest
import torch

from support.matrices import compressed, packed


def weights_like(kind, outputs, inputs):
    torch.manual_seed(0)
    weights = torch.randn(outputs, inputs)
    if kind == "outliers":  # a third of the groups are irregular
        weights *= torch.where(torch.rand_like(weights) < 0.003, 1e-20, 1)
    elif kind == "scattered":  # all are
        weights *= 2.0 ** torch.randint(-40, 40, weights.shape)
    elif kind == "pruned":
        weights *= torch.rand_like(weights) < 0.5
    return weights.bfloat16()


def test_every_bfloat16_comes_back(native):
    torch.manual_seed(0)
    every = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    for table in (every, every[torch.randperm(1 << 16)]):  # 4 high bytes in a panel, or all
        table = table.view(-1, 32)
        rows = native.embed(torch.arange(len(table)).int(), packed(native, compressed(table)))
        torch.testing.assert_close(rows, table.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["normal", "outliers", "scattered", "pruned"])
@pytest.mark.parametrize("coarsest", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (70, 2100), (1000, 77)])
def test_products_are_those_of_plain_weights(native, kind, coarsest, outputs, inputs):
    weights, x = weights_like(kind, outputs, inputs), torch.randn(150, inputs)
    plain, small = (packed(native, w, None, coarsest) for w in (weights, compressed(weights)))
    expected = native.linear(x, [plain])
    for rows in [*range(1, 18), 25, 100, 144, 150]:
        assert native.linear(x[:rows], [small]).equal(expected[:rows])
    assert native.embed(torch.arange(outputs).int(), small).equal(weights.float())


@pytest.mark.parametrize("activation", [None, "silu"])
def test_one_product_takes_plain_and_compressed_weights(native, activation):
    weights, x = weights_like("outliers", 64, 4200), torch.randn(40, 4200)
    plain, small = (packed(native, w, None, torch.bfloat16) for w in (weights, compressed(weights)))
    expected = native.linear(x, [plain, plain], activation=activation)
    for matrices in ([plain, small], [small, plain]):
        assert native.linear(x, matrices, activation=activation).equal(expected)
