"""Every kernel compiles for real GPUs at real shapes, fits them, and uses their matrix units."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import chitu
from support.tools import EVERYTHING

# Bytes for a program. sm_86 takes sm_80's tiles, and has less than it: so that figure is sm_86's.
SHARED_MEMORY = {"sm_80": 99 << 10, "sm_89": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}


@pytest.fixture(scope="module")
def compilers(on_gpu):
    if on_gpu:
        pytest.skip("it needs no GPU, and a GPU's time is short")
    quicker = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    environment = os.environ | {"TRITON_INTERPRET": "0"} | quicker
    command = [sys.executable, Path(__file__).with_name("compile_for.py")]
    running = {
        arch: subprocess.Popen([*command, arch], env=environment, stdout=subprocess.PIPE, text=True)
        for arch in SHARED_MEMORY
    }
    yield running
    for process in running.values():
        process.kill()
        process.wait()


def launched_kernels():
    sources = (Path(chitu.__file__).parent / "ops/triton").glob("*.py")
    return {name for path in sources for name in re.findall(r"launch\(\s*(_\w+)", path.read_text())}


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_the_kernels_of_qwen3_and_deepseek(compilers, arch):
    output, _ = compilers[arch].communicate()
    assert compilers[arch].returncode == 0
    kernels = [json.loads(line) for line in output.splitlines()]
    has_fp8 = arch in ("sm_89", "sm_90")
    unused = set() if has_fp8 else {"_quantize_fp8"}
    names = {kernel["name"] for kernel in kernels}
    assert {"_gemm", "_attend"} <= names and ("_quantize_fp8" in names) == has_fp8
    if arch == "sm_90" or (EVERYTHING and arch != "sm_89"):
        assert names == launched_kernels() - unused

    for kernel in kernels:
        constants, instructions = kernel["constants"], " ".join(kernel["instructions"])
        assert kernel["shared"] <= SHARED_MEMORY[arch], kernel
        assert kernel["awaits_inputs"] == (arch == "sm_90"), kernel  # or it would race the last one
        if kernel["name"] in ("_gemm", "_attend", "_indexer_scores"):
            fp8 = has_fp8 and constants.get("CODE") == "float8_e4m3fn"
            assert ("e4m3" if fp8 else "bf16") in instructions, kernel
            assert (
                arch != "sm_90" or int(constants.get("ROWS", 0)) < 64 or "wgmma" in instructions
            ), kernel


def test_what_r1_asks_of_an_h100(on_gpu):
    if on_gpu:
        pytest.skip("it needs no GPU, and a GPU's time is short")
    command = [sys.executable, Path(__file__).parents[3] / "benchmarks/benchmark_gpu_kernels.py"]
    output = subprocess.check_output(
        [*command, "--json"], env=os.environ | {"TRITON_INTERPRET": "0"}
    )
    qwen, r1 = json.loads(output).values()
    assert qwen["attention"] == 32 * 2 * 128 * 8192 * 8193
    assert r1["attention"] < 0.35 * r1["absorbed_attention"]
    assert r1["weight_bytes"] < 635 << 30
    assert qwen["launches"]["1 user"] <= 10 and r1["launches"]["1 user"] <= 31
    for kernel in qwen["kernels"] + r1["kernels"]:
        assert not kernel["spilled"], kernel
        if int(kernel["constants"].get("ROWS", 0)) > 16:
            assert "wgmma" in " ".join(kernel["instructions"]), kernel
