"""FlashMLA, which decodes on latents."""

from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from chitu.ops.gpu.library import Job, Library
from chitu.ops.gpu.lookup import Attend, AttentionArgs


def _needs(job: Job) -> dict[str, bool]:
    return {
        "an sm_90 GPU": job.card.capability == 90,
        "bfloat16 as dtype and cache": job.cache_dtype == torch.bfloat16,
        "a cache of latents, so an MLA model and not infer.mla_absorb=none": job.on_latents,
        "latents of 512 + 64 channels": (len(job.heads.values), job.heads.key) == (512, 576),
        "infer.page_size=64": job.page_size == 64,
    }


def _kernels(library: ModuleType, job: Job) -> tuple[Attend, None]:
    return partial(_decode, library), None


def _decode(library: ModuleType, lookup: AttentionArgs) -> Tensor:
    """Each row is a sequence of its own. The schedule is made on the device, inside any graph."""
    lengths = lookup.positions + 1
    schedule, splits = library.get_mla_metadata(lengths, lookup.heads.queries, 1)
    y: Tensor = library.flash_mla_with_kvcache(
        lookup.q[:, None].contiguous(),
        lookup.cache.data[:, 0, :, None],  # [pages, page_size, one head, width]
        lookup.cache.table[lookup.slots],
        lengths,
        len(lookup.values),
        schedule,
        splits,
        softmax_scale=lookup.scale,
    )[0]
    return y[:, 0]


FLASH_MLA = Library(
    "flash_mla",
    "pip install --no-build-isolation git+https://github.com/deepseek-ai/FlashMLA",
    _needs,
    _kernels,
)
