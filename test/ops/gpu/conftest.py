import os
import warnings
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime import interpreter

from chitu.engine import self_check
from chitu.ops.gpu.device import CudaGpu, Interpreter
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.gpu.select import triton_attention
from support.gpus import Taping, engines_on


@pytest.fixture(scope="session")
def on_gpu():
    return bool(os.environ.get("TEST_ON_GPU"))


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Spares Triton's interpreter two chores that change no result.

    It patches the language anew at every call of a helper, though a launch has done so. And it
    works out overflow checks, which it then drops unless it is debugging.
    """
    builder, call = interpreter.interpreter_builder, interpreter.InterpretedFunction.__call__
    patched_modules = set()

    def call_patching_once(helper, *args, **kwargs):
        if helper.fn.__module__ in patched_modules:
            return helper.rewrite()(*args, **kwargs)
        patched_modules.add(helper.fn.__module__)
        return call(helper, *args, **kwargs)

    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_patching_once)
        patch.setattr(builder, "options", options)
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
def graphs(on_gpu):
    """Engines run on the GPU, or else on a stand-in that replays as strictly."""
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
