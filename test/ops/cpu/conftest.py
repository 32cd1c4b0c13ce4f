import pytest

from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.cpu.native import supported_builds
from support.tools import slow

BEST, *OTHERS = supported_builds()


@pytest.fixture(scope="module", params=[BEST, *slow(*OTHERS)])
def build(request):
    return request.param


@pytest.fixture(scope="module")
def native(build):
    return CpuOps(build, [[]] * 3)


@pytest.fixture(scope="module")
def one_thread(build):
    return CpuOps(build, [[]])
