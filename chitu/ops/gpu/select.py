"""Picks the ops that an engine runs on a GPU."""

import logging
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
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.kernels import CompiledOps, GpuOps
from chitu.ops.reference import Ops
from chitu.ops.triton.attention import attend
from chitu.ops.triton.sampling import TopKTopP, top_k_top_p_by_flashinfer, top_k_top_p_by_sorting
from chitu.ops.types import AttentionSpec, Batch

log = logging.getLogger(__name__)


def select_gpu_ops(
    gpu: Gpu,
    config: Config,
    heads: AttentionSpec | None,
    drafts_on_device: bool,
    snapshots: bool = False,
) -> GpuOps:
    """`heads` are those of any plain attention, which is all that a library can do."""
    infer, dtype = config.infer, getattr(torch, config.precision)
    cache_dtype = dtype if infer.kv_cache_dtype == "auto" else torch.float8_e4m3fn
    if heads:
        problem = AttentionProblem(
            gpu, heads, dtype, cache_dtype, infer.page_tokens(snapshots), drafts_on_device
        )
        attention = choose_attention(
            infer.attn_type, problem, flashinfer=infer.flashinfer_attention
        )
    elif infer.attn_type in ("auto", "triton"):
        attention = _triton_attention(gpu)
    else:
        raise ChituError(
            f"infer.attn_type={infer.attn_type} can't do this model's kind of attention: use auto"
        )
    fp8_products = gpu.has_fp8 and infer.raise_lower_bit_float_to == "float8_e4m3fn"
    how = "multiplied as they are" if fp8_products else "widened"
    log.info("%s kernels, with %s attention; any FP8 weights are %s", gpu.arch, attention.name, how)
    kind = CompiledOps if infer.torch_compile else GpuOps
    return kind(gpu, dtype, attention, _choose_filter(infer, attention), fp8_products=fp8_products)


def choose_attention(
    wanted: str, problem: AttentionProblem, *, flashinfer: bool = True
) -> AttentionBackend:
    if wanted == "ref":
        log.warning("infer.attn_type=ref: attending with the reference op, which is slow")
        return AttentionBackend("ref", _reference_attention, _reference_attention, can_record=False)
    triton_backend = _triton_attention(problem.gpu)
    for name, library in LIBRARIES.items():
        if wanted not in ("auto", name):
            continue
        try:
            if name == "flash_infer" and not flashinfer:
                raise ChituError("needs infer.flashinfer_attention=true")
            if unmet := [need for need, met in library.needs(problem).items() if not met]:
                raise ChituError(f"needs {'; and '.join(unmet)}")
            kernels = library.kernels(_load(library), problem)
        except ChituError as error:
            if wanted == name:
                raise ChituError(f"infer.attn_type={name} {error}") from None
            log.info("skipping %s, which %s", name, error)
            continue
        for phase, kernel in zip(("decode", "prefill"), kernels, strict=True):
            if not kernel:
                log.info("%s is used with Triton's %s attention", name, phase)
        decode, prefill = (
            kernel and partial(_checked, kernel, problem.heads) for kernel in kernels
        )
        return AttentionBackend(
            name, decode or triton_backend.decode, prefill or triton_backend.prefill
        )
    return triton_backend


def _checked(kernel: AttentionKernel, declared: AttentionSpec, args: AttentionArgs) -> Tensor:
    """A library would silently ignore an option that its fit was not checked for."""
    assert (args.soft_cap, args.causal) == (declared.soft_cap, declared.causal)
    return kernel(args)


def _triton_attention(gpu: Gpu) -> AttentionBackend:
    return AttentionBackend(
        "triton", partial(attend, gpu, "decode"), partial(attend, gpu, "prefill")
    )


def _choose_filter(infer: InferConfig, attention: AttentionBackend) -> TopKTopP:
    wanted = infer.flashinfer_sampling
    if not (attention.name == "flash_infer" if wanted == "auto" else wanted):
        return top_k_top_p_by_sorting
    try:
        return partial(top_k_top_p_by_flashinfer, _load(LIBRARIES["flash_infer"]))
    except ChituError as error:
        raise ChituError(f"infer.flashinfer_sampling=true {error}") from None


def _load(library: AttentionLibrary) -> ModuleType:
    try:
        return import_module(library.module)
    except Exception as error:  # one that was built for another torch can fail in any way
        absent = isinstance(error, ModuleNotFoundError) and error.name == library.module
        state = "installed" if absent else f"installed anew, as it fails to load ({error})"
        raise ChituError(f"needs {library.module} {state}: {library.install}") from None


def _reference_attention(args: AttentionArgs) -> Tensor:
    batch = Batch(args.slots, args.positions, args.slots, {})
    how = (args.cache, args.values, args.scale, args.window, args.soft_cap, args.causal)
    return Ops().attend(args.q.float(), batch, *how).to(args.q.dtype)
