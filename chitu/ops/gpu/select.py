"""Picks the ops that an engine runs on a GPU."""

import logging
import os
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from chitu.config.schema import Config, InferConfig
from chitu.errors import ChituError
from chitu.ops.gpu.attention import (
    LIBRARIES,
    AttentionArgs,
    AttentionBackend,
    AttentionKernel,
    AttentionLibrary,
    AttentionProblem,
)
from chitu.ops.gpu.checks import check_attention, check_block_scaled_mm, check_expert_library
from chitu.ops.gpu.device import CudaGpu, Gpu
from chitu.ops.gpu.experts import CutlassFusedMoe, ExpertLibrary, GroupedMm
from chitu.ops.gpu.kernels import CompiledOps, GpuOps
from chitu.ops.reference import Ops
from chitu.ops.triton.attention import attend
from chitu.ops.triton.sampling import TopKTopP, top_k_top_p_by_flashinfer
from chitu.ops.types import AttentionSpec, Batch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelTraits:
    """What decides which libraries can serve a model."""

    heads: AttentionSpec | None  # of any plain attention, which is all that a library can do
    windows: frozenset[int | None] = frozenset([None])  # of that attention
    drafts_on_device: bool = False
    snapshots: bool = False
    has_experts: bool = False


def select_gpu_ops(gpu: Gpu, config: Config, model: ModelTraits) -> GpuOps:
    infer, dtype = config.infer, getattr(torch, config.precision)
    gpu.batch_invariant = infer.batch_invariant
    attention = _attention_for(gpu, infer, dtype, model)
    fp8_products = gpu.has_fp8 and infer.raise_lower_bit_float_to == "float8_e4m3fn"
    how = "multiplied as they are" if fp8_products else "widened"
    log.info("%s kernels, with %s attention; any FP8 weights are %s", gpu.arch, attention.name, how)

    trial = partial(GpuOps, gpu, dtype, attention, fp8_products=fp8_products)
    # These are built for Hopper. The interpreter only pretends to be one.
    hopper = gpu.capability == 90 and dtype == torch.bfloat16 and not infer.batch_invariant
    in_torch = hopper and isinstance(gpu, CudaGpu)
    block_scaled_mm = (
        in_torch
        and fp8_products
        and _passes("cuBLAS for FP8", partial(check_block_scaled_mm, trial(block_scaled_mm=True)))
    )
    libraries: list[ExpertLibrary] = []
    if in_torch and model.has_experts:
        check = partial(check_expert_library, trial(expert_libraries=[GroupedMm(gpu)]), fp8=False)
        libraries += [GroupedMm(gpu)] * _passes("torch's grouped_mm", check)
    if infer.flashinfer_experts:
        with _named("infer.flashinfer_experts=true"):
            if not (hopper and fp8_products and model.has_experts):
                raise ChituError("needs an sm_90 GPU, bfloat16, and experts multiplied in FP8")
            libraries.append(CutlassFusedMoe(_load(LIBRARIES["flash_infer"])))
            check_expert_library(trial(expert_libraries=libraries[-1:]), fp8=True)
    return (CompiledOps if infer.torch_compile else GpuOps)(
        gpu,
        dtype,
        attention,
        _choose_filter(infer),
        fp8_products=fp8_products,
        block_scaled_mm=block_scaled_mm,
        expert_libraries=libraries,
    )


def _attention_for(
    gpu: Gpu, infer: InferConfig, dtype: torch.dtype, model: ModelTraits
) -> AttentionBackend:
    if model.heads and not infer.batch_invariant:
        cache_dtype = dtype if infer.kv_cache_dtype == "auto" else torch.float8_e4m3fn
        rest = (infer.page_tokens(model.snapshots), model.drafts_on_device, model.windows)
        problem = AttentionProblem(gpu, model.heads, dtype, cache_dtype, *rest)
        return choose_attention(infer.attn_type, problem, flashinfer=infer.flashinfer_attention)
    if infer.attn_type in ("auto", "triton"):
        return triton_attention(gpu)
    raise ChituError(
        f"infer.attn_type={infer.attn_type} can't do this model's kind of attention: use auto"
    )


def choose_attention(
    wanted: str, problem: AttentionProblem, *, flashinfer: bool = True
) -> AttentionBackend:
    """A library is taken only once it has run, and matched the reference."""
    if wanted == "ref":
        log.warning("infer.attn_type=ref: attending with the reference op, which is slow")
        return AttentionBackend("ref", _reference_attention, _reference_attention, can_record=False)
    for name, library in LIBRARIES.items():
        if wanted not in ("auto", name):
            continue
        level = logging.INFO
        try:
            if name == "flash_infer" and not flashinfer:
                raise ChituError("needs infer.flashinfer_attention=true")
            if unmet := [need for need, met in library.needs(problem).items() if not met]:
                raise ChituError(f"needs {'; and '.join(unmet)}")
            backend = _library_attention(name, library, problem)
            log.info("trying %s, which may compile for some minutes the first time", name)
            level = logging.WARNING
            check_attention(backend, problem)
        except ChituError as error:
            if wanted == name:
                raise ChituError(f"infer.attn_type={name} {error}") from None
            log.log(level, "skipping %s, which %s", name, error)
        else:
            return backend
    own = triton_attention(problem.gpu)
    if isinstance(problem.gpu, CudaGpu):  # the interpreter has no graphs, and the rest comes later
        with _named("the GPU"):
            check_attention(own, problem)
    return own


def _library_attention(
    name: str, library: AttentionLibrary, problem: AttentionProblem
) -> AttentionBackend:
    kernels, own = library.kernels(_load(library), problem), triton_attention(problem.gpu)

    def choose(
        phase: str, kernel: AttentionKernel | None, ours: AttentionKernel
    ) -> AttentionKernel:
        if not kernel:
            log.info("%s is used with Triton's %s attention", name, phase)
        return partial(_with_library, kernel, ours, problem.heads) if kernel else ours

    decode, prefill = (
        choose("decode", kernels[0], own.decode),
        choose("prefill", kernels[1], own.prefill),
    )
    return AttentionBackend(name, decode, prefill)


def _passes(library: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except ChituError as error:
        log.warning("skipping %s, which %s", library, error)
        return False
    return True


@contextmanager
def _named(setting: str) -> Iterator[None]:
    """A library that a setting asks for by name is not passed over."""
    try:
        yield
    except ChituError as error:
        raise ChituError(f"{setting} {error}") from None


def _with_library(
    kernel: AttentionKernel,
    own: AttentionKernel,
    declared: AttentionSpec,
    args: AttentionArgs,
    y: Tensor,
) -> None:
    """A library would silently ignore an option that its fit was not checked for.

    A graph of prompts takes our own kernel, whose grid does not depend on their lengths.
    So do the tokens of an image that attend both ways.
    """
    assert args.soft_cap == declared.soft_cap
    (own if args.part.max_spans or not args.causal else kernel)(args, y)


def triton_attention(gpu: Gpu) -> AttentionBackend:
    return AttentionBackend(
        "triton", partial(attend, gpu, "decode"), partial(attend, gpu, "prefill")
    )


def _choose_filter(infer: InferConfig) -> TopKTopP | None:
    if infer.flashinfer_sampling is not True:
        return None
    with _named("infer.flashinfer_sampling=true"):
        return partial(top_k_top_p_by_flashinfer, _load(LIBRARIES["flash_infer"]))


def _load(library: AttentionLibrary) -> ModuleType:
    # FlashInfer runs ninja, which pip puts beside an interpreter that need not be on the PATH.
    if (folder := sysconfig.get_path("scripts")) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), folder])
    try:
        return import_module(library.module)
    except Exception as error:  # one that was built for another torch can fail in any way
        absent = isinstance(error, ModuleNotFoundError) and error.name == library.module
        state = "installed" if absent else f"installed anew, as it fails to load ({error})"
        raise ChituError(f"needs {library.module} {state}: {library.install}") from None


def _reference_attention(args: AttentionArgs, y: Tensor) -> None:
    batch = Batch(args.slots, args.positions, args.slots, {})
    how = (args.cache, args.values, args.scale, args.window, args.soft_cap, args.causal)
    y.copy_(Ops().attend(args.q.float(), batch, *how))
