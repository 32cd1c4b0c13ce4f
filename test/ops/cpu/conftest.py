import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.cpu.native import load_build, supported_builds
from support.tools import slow

BEST, *OTHERS = supported_builds()


@pytest.fixture(scope="session")
def amx_emulator(tmp_path_factory):
    """None where the processor has AMX itself."""
    if BEST == "amx":
        return None
    if not (BEST == "avx512_bf16" and (compiler := shutil.which("c++"))):
        pytest.skip("emulating AMX needs AVX-512 BF16 and a compiler")
    try:
        load_build("amx")
    except ImportError:
        pytest.skip("the compiler was too old to build for AMX")
    source, built = (
        Path(__file__).with_name("amx_emulator.cpp"),
        tmp_path_factory.mktemp("amx") / "lib",
    )
    subprocess.run(
        [compiler, "-O3", "-mavx2", "-mfma", "-fPIC", "-shared", source, "-o", built], check=True
    )
    (library := ctypes.CDLL(built)).install()
    return library


@pytest.fixture(scope="module", params=[BEST, *slow(*OTHERS)])
def build(request):
    return request.param


@pytest.fixture(scope="module")
def native(build):
    return CpuOps(build, [[]] * 3)


@pytest.fixture(scope="module")
def one_thread(build):
    return CpuOps(build, [[]])
