"""Picks the ops that an engine runs on a GPU."""

import logging
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from chitu.config.schema import Config, InferConfig
from chitu.errors import ChituError
from chitu.ops.gpu.compiled import CompiledOps
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.flash_attn import FLASH_ATTN
from chitu.ops.gpu.flash_infer import FLASH_INFER, keep_by_flashinfer
from chitu.ops.gpu.flash_mla import FLASH_MLA
from chitu.ops.gpu.kernels import Attention, GpuOps
from chitu.ops.gpu.library import Job, Library
from chitu.ops.gpu.lookup import AttentionArgs
from chitu.ops.gpu.sampling import Filter, keep_by_sorting
from chitu.ops.interface import Batch, Heads
from chitu.ops.reference import ReferenceOps
from chitu.ops.triton.attention import attend

log = logging.getLogger(__name__)

LIBRARIES = {
    "flash_mla": FLASH_MLA,
    "flash_infer": FLASH_INFER,
    "flash_attn": FLASH_ATTN,
}  # best first


def select_gpu_ops(
    card: Gpu, config: Config, heads: Heads | None, drafts_on_device: bool, snapshots: bool = False
) -> GpuOps:
    """`heads` are those of any plain attention, which is all that a library can do."""
    infer, dtype = config.infer, getattr(torch, config.precision)
    cache_dtype = dtype if infer.kv_cache_dtype == "auto" else torch.float8_e4m3fn
    if heads:
        job = Job(card, heads, dtype, cache_dtype, infer.page_tokens(snapshots), drafts_on_device)
        attention = choose_attention(infer.attn_type, job, flashinfer=infer.flashinfer_attention)
    elif infer.attn_type in ("auto", "triton"):
        attention = _our_own(card)
    else:
        raise ChituError(
            f"infer.attn_type={infer.attn_type} can't do this model's kind of attention: use auto"
        )
    fp8_products = card.has_fp8 and infer.raise_lower_bit_float_to == "float8_e4m3fn"
    how = "multiplied as they are" if fp8_products else "widened"
    log.info(
        "%s kernels, with %s attention; any FP8 weights are %s", card.arch, attention.name, how
    )
    kind = CompiledOps if infer.torch_compile else GpuOps
    return kind(card, dtype, attention, _choose_filter(infer, attention), fp8_products=fp8_products)


def choose_attention(wanted: str, job: Job, *, flashinfer: bool = True) -> Attention:
    if wanted == "ref":
        log.warning("infer.attn_type=ref: attending with the reference op, which is slow")
        return Attention("ref", _by_reference, _by_reference, can_record=False)
    ours = _our_own(job.card)
    for name, library in LIBRARIES.items():
        if wanted not in ("auto", name):
            continue
        try:
            if library is FLASH_INFER and not flashinfer:
                raise ChituError("needs infer.flashinfer_attention=true")
            if unmet := [need for need, met in library.needs(job).items() if not met]:
                raise ChituError(f"needs {'; and '.join(unmet)}")
            own = library.kernels(_load(library), job)
        except ChituError as error:
            if wanted == name:
                raise ChituError(f"infer.attn_type={name} {error}") from None
            log.info("passed over %s, which %s", name, error)
            continue
        for part, kernel in zip(("decodes and checks drafts", "reads prompts"), own, strict=True):
            if not kernel:
                log.info("beside %s, Triton %s", name, part)
        return Attention(name, own[0] or ours.decoding, own[1] or ours.reading)
    return ours


def _our_own(card: Gpu) -> Attention:
    return Attention("triton", partial(attend, card, "decoding"), partial(attend, card, "reading"))


def _choose_filter(infer: InferConfig, attention: Attention) -> Filter:
    wanted = infer.flashinfer_sampling
    if not (attention.name == "flash_infer" if wanted == "auto" else wanted):
        return keep_by_sorting
    try:
        return partial(keep_by_flashinfer, _load(FLASH_INFER))
    except ChituError as error:
        raise ChituError(f"infer.flashinfer_sampling=true {error}") from None


def _load(library: Library) -> ModuleType:
    try:
        return import_module(library.module)
    except Exception as error:  # one that was built for another torch can fail in any way
        absent = isinstance(error, ModuleNotFoundError) and error.name == library.module
        state = "installed" if absent else f"installed anew, as it fails to load ({error})"
        raise ChituError(f"needs {library.module} {state}: {library.install}") from None


def _by_reference(lookup: AttentionArgs) -> Tensor:
    batch = Batch(lookup.slots, lookup.positions, lookup.slots, {})
    how = (lookup.cache, lookup.values, lookup.scale, lookup.window)
    return ReferenceOps().attend(lookup.q.float(), batch, *how).to(lookup.q.dtype)
