import os
import warnings
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

pytest.importorskip("triton")

from chitu.engine import self_check, startup
from chitu.engine.self_check import check_gpu
from chitu.ops.gpu.device import CudaGpu, Interpreter
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.gpu.select import triton_attention
from chitu.ops.triton import gemm
from chitu.ops.triton.common import Tile
from support.engine import LocalEngine
from support.gpus import Taping, engines_on
from support.interpreter import without_chores


@pytest.fixture(scope="session")
def on_gpu():
    return bool(os.environ.get("TEST_ON_GPU"))


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter(on_gpu):
    with nullcontext() if on_gpu else without_chores():
        yield


@pytest.fixture(scope="session")
def gpu(on_gpu):
    return CudaGpu(0) if on_gpu else Interpreter()


@pytest.fixture(scope="session")
def gpu_ops(gpu):
    def make(dtype, *, fp8_products=False, kind=GpuOps, **options):
        return kind(gpu, dtype, triton_attention(gpu), fp8_products=fp8_products, **options)

    return make


@pytest.fixture
def graphs(on_gpu, monkeypatch):
    """Engines run on the GPU, or else on a stand-in that replays as strictly."""
    if not on_gpu:  # the interpreter's time goes by the number of tiles
        monkeypatch.setattr(gemm, "FLOAT32_TILE", Tile(16, 256, 256, 4, 1))
    with nullcontext() if on_gpu else engines_on(Taping, "cpu"):
        yield


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """An engine's own check would repeat these tests for each engine. It has tests of its own."""
    monkeypatch.setattr(self_check, "check_gpu", lambda _: None)


@pytest.fixture(autouse=True)
def seeded_and_quiet():
    torch.manual_seed(0)
    warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, of the interpreter's spare lanes


@pytest.fixture
def run_check(graphs, on_gpu, monkeypatch):
    """Starts an engine, with its check, as far as the point where it would download."""

    class Passed(Exception):
        pass

    def start(model, **settings):
        with pytest.raises(Passed):
            LocalEngine(model, attn_type="triton", **settings)

    monkeypatch.setattr(self_check, "check_gpu", check_gpu)
    monkeypatch.setattr(startup, "open_model", Mock(side_effect=Passed))
    if not on_gpu:
        monkeypatch.setattr(self_check, "_ROW_COUNTS", (1, 17))
    return start
