"""How far a product may round its inputs."""

from types import SimpleNamespace

import pytest
import torch

from chitu.weights.precision import Precision
from support.matrices import weights_in


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format_", ["Q4_K", "table", "scattered", "fp8"])
def test_a_format_without_an_integer_tile_keeps_the_models_dtype(format_, dtype):
    matrix = SimpleNamespace(role="projection", shape=(32, 256))
    coarsest = Precision(dtype).coarsest(matrix, weights_in(format_, 32, 256).encoding)
    assert coarsest == (torch.int8 if format_ == "Q4_K" else dtype)
