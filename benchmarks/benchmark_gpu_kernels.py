"""What a layer asks of an H100, counted and compiled with no GPU: Qwen3-8B, and R1 at TP 8.

python benchmarks/benchmark_gpu_kernels.py
"""

import json
import re
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from chitu.checkpoint import architecture_at_hand
from chitu.compat.translation import config_for
from chitu.config.layout import Layout
from chitu.config.schema import Config
from chitu.distributed.group import Ranks
from chitu.engine.memory import imagine_stages
from chitu.engine.model import imagine_model
from chitu.layers.blocks import Residual
from chitu.models.builder import BuildContext
from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.gpu.checks import batch_of
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.gpu.select import triton_attention
from chitu.ops.reference import Ops
from chitu.protocol.cache import CacheLayout, PageGroup
from chitu.runner.kv_cache import KVCache
from chitu.utils.processes import run_command

MODELS, PROMPT = {"Qwen3-8B": 1, "DeepSeek-R1": 8}, 8192
STEPS = {
    "1 user": [Span(0, 1000, 1)],
    "32 users": [Span(slot, 1000, 1) for slot in range(32)],
    "256 users": [Span(slot, 1000, 1) for slot in range(256)],
    "a short prompt": [Span(0, 4000, 100)],
    "a prompt": [Span(0, 0, PROMPT)],
}
MATRIX_INSTRUCTIONS = r"wgmma\.mma_async\S+|mma\.sync\S+|v_mfma\S+"
aten = torch.ops.aten


class Driver:
    """As much of one as compiling needs."""

    def __init__(self, arch: str) -> None:
        self._arch = arch

    def get_current_target(self) -> GPUTarget:
        if self._arch.startswith("gfx"):
            return GPUTarget("hip", self._arch, 64)
        return GPUTarget("cuda", int(self._arch[3:]), 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _: int) -> int:
        return 0


def facts_of(compiled: Any, constants: dict[str, Any]) -> dict[str, Any]:
    """A kernel's stack holds nothing but the registers that it spills."""
    code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
    facts = {
        "name": compiled.name,
        "constants": {key: str(value) for key, value in constants.items()},
        "shared": compiled.metadata.shared,
        "instructions": sorted(set(re.findall(MATRIX_INSTRUCTIONS, code))),
        "awaits_inputs": "griddepcontrol.wait" in code,
    }
    if cubin := compiled.metadata_group.get(f"{compiled.name}.cubin"):
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        [usage] = re.findall(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
        facts["registers"], facts["spilled"] = map(int, usage)
    return facts


class Counting(Gpu, TorchDispatchMode):
    """An H100 whose tensors have no data. It compiles and counts what it is asked to launch."""

    arch, processors, torch_device = "sm_90", 132, torch.device("meta")

    def __init__(self) -> None:
        super().__init__()
        self.kernels: dict[str, dict[str, Any]] = {}
        self.launches = self.operations = 0

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.empty(shape, dtype)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self.empty(array.shape, getattr(torch, array.dtype.name))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if not all(grid):
            return
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **self.options)
        if compiled.hash not in self.kernels:
            self.kernels[compiled.hash] = facts_of(compiled, constants)
        self.launches, given = (
            self.launches + 1,
            dict(zip(kernel.arg_names, arguments, strict=False)),
        )
        if compiled.name == "_gemm":
            self.operations += 2 * prod(given["y"].shape[:2]) * given["outputs"] * given["inputs"]
        elif compiled.name == "_attend":  # of a whole prompt
            rows, widths = len(given["q"]), constants["KEY"] + constants["VALUE"]
            self.operations += rows * (rows + 1) * given["queries"] * widths

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **kwargs or {}), func.overloadpacket
        self.launches += not (func.is_view or op in (aten.empty, aten.new_empty, aten._unsafe_view))
        if op in (aten.mm, aten.bmm, aten._scaled_mm_v2):
            self.operations += 2 * result.numel() * args[0].shape[-1]
        return result


class CountingOps(GpuOps):
    device: Counting
    attention_operations = 0
    absorbs = False  # MLA's prompts are not expanded

    def attend(self, *args: Any, **options: Any) -> Tensor:
        return self._as_attention(lambda: GpuOps.attend(self, *args, **options))

    def attend_to_latents(self, *args: Any) -> Tensor:
        kind = Ops if self.absorbs else GpuOps
        return self._as_attention(lambda: kind.attend_to_latents(self, *args))

    def on_host(self, work: Callable[..., None], *tensors: Tensor) -> None:
        self.device.launches += 1  # a collective

    def _as_attention(self, work: Callable[[], Tensor]) -> Tensor:
        before, y = self.device.operations, work()
        self.attention_operations = self.device.operations - before
        return y


def one_layer(config: Config, ops: CountingOps) -> Callable[[list[Span]], None]:
    """Runs a step through a layer of rank 0, which has experts if the model has any."""
    architecture = architecture_at_hand(config) | {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
    }
    unloaded = imagine_model(
        architecture, BuildContext(ops, config, Ranks(Layout.of(config.infer)))
    )
    gpu, model, pages = ops.device, unloaded.model, PROMPT // 16
    for vector, value in unloaded.weights.vectors.items():
        vector.value = value.to(gpu.torch_device)
    for matrix, source in unloaded.weights.matrices.items():
        coarsest = unloaded.precision.coarsest(matrix, source.encoding)
        matrix.value = ops.matrix(matrix.shape, source.encoding, coarsest, None)
    for rotary in model.rotaries:
        rotary.tabulate(PROMPT, ops.dtype)
    layout = CacheLayout(16, (PageGroup(None, pages, pages),), PROMPT)
    caches = KVCache(ops, model.states, layout, 256, ops.dtype).caches

    def run(spans: list[Span]) -> None:
        batch = batch_of(gpu, spans, AttentionMetadata(recorded=spans[0].rows == 1), caches)
        for _ in range(2):  # the first also stacks the weights, and plans
            h = Residual(ops, ops.empty((len(batch.slots), model.hidden_size)))
            h.add(ops.empty((len(batch.slots), model.hidden_size)))
            gpu.launches = gpu.operations = 0
            with gpu:
                model.stack.layers[0](h, batch)

    return run


def count(name: str, ranks: int) -> dict[str, Any]:
    config, gpu = config_for(name, device="cuda", tp_size=ranks), Counting()
    ops = CountingOps(
        gpu, torch.bfloat16, triton_attention(gpu), fp8_products=True, block_scaled_mm=True
    )
    run, launches = one_layer(config, ops), {}
    for step, spans in STEPS.items():
        run(spans)
        launches[step] = gpu.launches
    result = {
        "launches": launches,
        "operations": gpu.operations,
        "attention": ops.attention_operations,
    }
    result["kernels"], ops.absorbs = list(gpu.kernels.values()), True
    run(STEPS["a prompt"])
    [stage] = imagine_stages(config, architecture_at_hand(config))
    sources = stage.weights.matrices.values()
    repeated = sum(replace(s.encoding, block_rows=1).size(*s.shape) - s.size for s in sources)
    return result | {
        "absorbed_attention": ops.attention_operations,
        "weight_bytes": ranks * stage.weights.size,
        "bytes_saved_by_block_scales": ranks * repeated,
    }


def show(name: str, result: dict[str, Any]) -> None:
    attention, saved = result["attention"], result["bytes_saved_by_block_scales"]
    print(f"\n{name} at TP {MODELS[name]}")
    print(
        "launches for a layer:",
        ", ".join(f"{n} for {step}" for step, n in result["launches"].items()),
    )
    print(f"a prompt of {PROMPT:,}: {result['operations'] / 1e9:,.0f} GFLOP for a layer of a rank")
    print(f"of that, attention: {attention / 1e9:,.0f} GFLOP")
    if (absorbed := result["absorbed_attention"]) != attention:
        print(f"which is {attention / absorbed:.1%} of the absorbed form's {absorbed / 1e9:,.0f}")
    print(f"weights of all ranks: {result['weight_bytes'] / 2**30:.1f} GiB")
    if saved:
        print(f"a scale for each row, and not each block, would add {saved / 2**30:.1f} GiB")
    print(f"{'kernel':44}{'registers':>10}{'spilled':>9}{'shared KiB':>12}  matrix instructions")
    for kernel in result["kernels"]:
        keys = ("CODE", "ROWS", "COLUMNS", "KEYS", "KEY", "ACTIVATION")
        sizes = (kernel["constants"].get(key, "None") for key in keys if kernel["instructions"])
        title = " ".join([kernel["name"], *(size for size in sizes if size != "None")])
        kinds = {each.partition(".")[0] for each in kernel["instructions"]}
        figures = f"{kernel['registers']:10}{kernel['spilled']:9}{kernel['shared'] >> 10:12}"
        print(f"{title:44}{figures}  {' '.join(sorted(kinds))}".rstrip())


def main(argv: list[str]) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    as_json = parser.parse_args(argv).json
    triton.runtime.driver.set_active(Driver("sm_90"))
    results = {name: count(name, ranks) for name, ranks in MODELS.items()}
    if as_json:
        print(json.dumps(results))
        return
    for name, result in results.items():
        show(name, result)


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
