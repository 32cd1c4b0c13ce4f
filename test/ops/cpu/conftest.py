import ctypes
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest

from chitu.ops.cpu.builds import load_build, supported_builds
from chitu.ops.cpu.kernels import CpuOps
from support import arm
from support.tools import EVERYTHING, REPEAT, slow

BEST, *OTHERS = supported_builds()

# Emulation is about a thousand times slower, so it leaves these cases to TEST_EVERYTHING=1.
LARGE = re.compile(
    r"test_linear\[.*(2081|401|silu)|test_block_formats.*1280|test_integer_products.*1280-(?!Q[46]_K)"
    r"|among_any_rows|wide_matrix|any_number_of_rounds|routing_and_experts.*-150-"
    r"|attention_matches.*(shape[23]|shape1-45|-(1|200)-)|chunks_|shared_pages|soft_cap_and(?!.*0.7-True-45)"
    r"|a_few_rows.*heads[0134]|transposed_keys.*96|plain_weights|plain_and_compressed|distribution|sample_matches.*1003|ceilings"
)


def pytest_collection_modifyitems(items):
    for item in items if not EVERYTHING else []:
        build = hasattr(item, "callspec") and item.callspec.params.get("build")
        if "emulate" in item.fixturenames and build in arm.CHECKED and LARGE.search(item.name):
            item.add_marker(pytest.mark.skip(REPEAT))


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


@pytest.fixture(scope="session")
def emulate():
    """Starts an Arm build on an emulated core, and lets `load_build` find it as BUILD@CORE."""
    with ExitStack() as stack:

        @cache
        def start(name):
            if reason := arm.missing():
                pytest.skip(reason)
            module = stack.enter_context(arm.emulated(*name.split("@")))
            module.__spec__ = ModuleSpec(name, None)
            sys.modules[f"chitu.ops.cpu._native_{name}"] = module
            return module

        yield start


@pytest.fixture(scope="module", params=[BEST, *slow(*OTHERS, *arm.CHECKED)])
def build(request, emulate):
    if request.param in arm.CHECKED:
        emulate(request.param)
    return request.param


@pytest.fixture(scope="module")
def native(build):
    return CpuOps(build, [[]] * 3)


@pytest.fixture(scope="module")
def one_thread(build):
    return CpuOps(build, [[]])
