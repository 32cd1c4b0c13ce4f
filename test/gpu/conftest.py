import os
import warnings
from contextlib import nullcontext

import pytest
import torch

pytest.importorskip("triton")

from chitu.ops.gpu.card import CudaCard, Interpreter
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.gpu.library import Job
from chitu.ops.gpu.select import choose_attention
from support.cards import Taping, engines_on


@pytest.fixture(scope="session")
def on_gpu():
    return bool(os.environ.get("TEST_ON_GPU"))


@pytest.fixture(scope="session")
def card(on_gpu):
    return CudaCard(0) if on_gpu else Interpreter()


@pytest.fixture(scope="session")
def gpu_ops(card):
    def make(dtype, *, fp8_products=False, kind=GpuOps):
        attention = choose_attention("triton", Job(card, None, dtype, dtype, 0, False))
        return kind(card, dtype, attention, fp8_products=fp8_products)

    return make


@pytest.fixture
def graphs(on_gpu):
    """Engines run on the GPU, or else on a stand-in that replays as strictly."""
    with nullcontext() if on_gpu else engines_on(Taping, "cpu"):
        yield


@pytest.fixture(autouse=True)
def seeded_and_quiet():
    torch.manual_seed(0)
    warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, of the interpreter's spare lanes
