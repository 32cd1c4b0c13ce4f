"""Compiles, with no GPU, the kernels that real models call: python compile_for.py sm_90

Each kernel's name, shared memory and matrix instructions are printed as a line of JSON.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import triton

sys.path.extend(str(Path(__file__).parents[3] / folder) for folder in ("test", "benchmarks"))

from benchmark_gpu_kernels import Driver, facts_of
from chitu.config.sources import presets
from chitu.ops.encoding import FLOATS
from chitu.ops.gpu.attention import AttentionBackend, AttentionProblem
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.gpu.select import choose_attention
from chitu.weights.source import INT4, INT8, MXFP4
from support.engine import LocalEngine, request
from support.gpus import Dataless, engines_on
from support.matrices import ENCODINGS
from support.sequences import Sequences

NF4 = replace(MXFP4, group_size=64, scale_dtype=torch.float32, levels=(0.5,) * 16)
MINOR = ("PAIRS", "EVEN", "LIMIT", "BLOCK_ROWS", "PAGE", "GROUP", "TILE_HEADS", "STRIDE")


class Compiling(Dataless):
    """Triton specialises each kernel to its arguments just as it would at a launch."""

    def __init__(self, arch):
        super().__init__(arch)
        self.compiled = set()

    def launch(self, kernel, grid, *arguments, **constants):
        """Compiling is slow, so calls that differ only in what can't matter count as one."""
        ignored = (
            MINOR if "num_stages" in constants else [k for k, v in constants.items() if is_size(v)]
        )
        kind = (kernel, *(item for item in constants.items() if item[0] not in ignored))
        kind += tuple(getattr(each, "dtype", each is None) for each in arguments)
        if kind not in self.compiled:
            self.compiled.add(kind)
            compiled = kernel.warmup(*arguments, grid=grid, **constants, **self.options)
            print(json.dumps(facts_of(compiled, constants)), flush=True)


def is_size(value):
    return type(value) is int and value > 1


def run_model(gpu, name, layers=None, **settings):
    """Prompts and decoding. One layer has all the shapes, with an MTP layer for the experts'."""
    architecture = presets()[name].architecture | {"num_hidden_layers": 1}
    architecture |= {"first_k_dense_replace": 1} | (layers or {})
    small = {"max_reqs": 1, "max_total_tokens": 4096, "attn_type": "triton"}
    small |= {"full_warmup": False, "cuda_graph_tokens": []}
    with (
        TemporaryDirectory() as folder,
        engines_on(lambda: gpu, "cuda"),
        patch("chitu.engine.self_check.check_gpu"),
        patch("chitu.weights.source.Source.pieces", lambda *_: []),
    ):
        Path(folder, "config.json").write_text(json.dumps(architecture))
        engine = LocalEngine(folder, skip_model_load=True, **small | settings)
        engine.run(request(range(100), 3))


def run_formats(gpu, *encodings):
    """Qwen3-8B's widest product, in each format and for each size of tile."""
    for encoding in encodings:
        ops = GpuOps(gpu, torch.bfloat16, AttentionBackend("", None, None), fp8_products=False)
        matrix = ops.matrix((4096, 12288), encoding, torch.bfloat16, None)
        for rows in (1, 64, 1024):
            ops.linear(ops.empty((rows, 12288)), [matrix])


def run_options(gpu):
    """GELUs, and soft-capped and bidirectional attention on heads of 256 in a window."""
    backend = choose_attention("triton", AttentionProblem(gpu, None, None, None, 0, False))
    ops = GpuOps(gpu, torch.bfloat16, backend, fp8_products=False)
    matrix = ops.matrix((3072, 768), FLOATS[torch.bfloat16], torch.bfloat16, None)
    for activation in ("gelu", "gelu_tanh"):
        ops.linear(ops.empty((1, 768)), [matrix], activation)
    for causal in (True, False):
        sequences = Sequences([1, 100], 8, 4, 256, range(256, 512), 16, torch.bfloat16, 64)
        sequences.how += (50.0, causal)
        with patch.object(torch.Tensor, "cpu"):  # the result has no data to fetch
            sequences.whole(ops)


def run_other_families(gpu, everything):
    """Only their kinds of layer."""
    run_model(gpu, "Ministral-3-3B-Instruct-2512")
    run_model(gpu, "NVIDIA-Nemotron-3-Nano-30B-A3B", {"hybrid_override_pattern": "M"})
    if everything:
        kinds = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        run_model(gpu, "gemma-4-26B-A4B-it", kinds)
        run_model(gpu, "gpt-oss-20b", kinds)
        run_model(gpu, "NVIDIA-Nemotron-3-Nano-30B-A3B", {"hybrid_override_pattern": "*E"})


def run_all(gpu, everything):
    """`everything` takes several minutes. Without it, only sm_90 gets every kernel."""
    everything &= gpu.arch != "sm_89"  # it differs from sm_80 only in its FP8 products
    if everything or gpu.has_fp8:
        run_model(gpu, "DeepSeek-R1", mtp_size=2)
    if gpu.arch != "sm_89":
        run_model(gpu, "Qwen3-8B")
        run_formats(gpu, INT4)
    if everything or gpu.arch == "sm_90":
        run_model(gpu, "GLM-5-FP8")
        run_model(gpu, "Qwen3.5-397B-A17B-FP8", {"layer_types": ["linear_attention"]}, mtp_size=2)
        run_model(gpu, "DeepSeek-V4-Pro", {"num_hidden_layers": 2, "compress_ratios": [128, 4]})
        run_other_families(gpu, everything)
    if everything:
        run_model(gpu, "Qwen3-8B", kv_cache_dtype="fp8_e4m3")
        run_model(gpu, "DeepSeek-R1", kv_cache_dtype="fp8_e4m3")
        run_model(gpu, "DeepSeek-R1", mla_absorb="none")
        run_model(gpu, "Qwen3-30B-A3B")
        run_formats(gpu, INT8, MXFP4, NF4, *map(ENCODINGS.get, ("Q4_K", "Q6_K", "NVFP4")))
        run_options(gpu)


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver(sys.argv[1]))
    run_all(Compiling(sys.argv[1]), bool(os.environ.get("TEST_EVERYTHING")))
