import pytest

from chitu.ops.cpu.builds import supported_builds
from chitu.ops.cpu.kernels import CpuOps

BUILDS = ["amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "generic"]


@pytest.fixture(scope="module", params=BUILDS)
def build(request):
    if request.param not in supported_builds():
        pytest.skip(f"this processor can't run {request.param}")
    return request.param


@pytest.fixture(scope="module")
def native(build):
    return CpuOps(build, [[]] * 3)


@pytest.fixture(scope="module")
def one_thread(build):
    return CpuOps(build, [[]])
