"""FlashAttention 2, on the paged cache."""

from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from chitu.ops.batch import Part
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.library import Job, Library
from chitu.ops.gpu.lookup import Attend, AttentionArgs


def _needs(job: Job) -> dict[str, bool]:
    return {
        "an NVIDIA GPU": job.card.capability > 0,
        "a 16-bit dtype and cache": job.cache_dtype.itemsize == 2,
        "keys and values of one width, which MLA lacks": job.value_like_key,
        "heads of up to 256 channels, in eights": job.heads.key <= 256 and job.heads.key % 8 == 0,
        "a multiple of 256 as infer.page_size": job.page_size % 256 == 0,
    }


def _kernels(library: ModuleType, job: Job) -> tuple[Attend, Attend]:
    return partial(_decode, library), partial(_read, library, job.card)


def _decode(library: ModuleType, lookup: AttentionArgs) -> Tensor:
    """Each row is a sequence of its own, so it needs nothing from the host."""
    y: Tensor = library.flash_attn_with_kvcache(
        lookup.q[:, None],
        *_by_token(lookup),
        cache_seqlens=lookup.positions + 1,
        block_table=lookup.cache.table[lookup.slots],
        softmax_scale=lookup.scale,
        window_size=_window(lookup),
    )
    return y[:, 0]


class Bounds:
    """Where each prompt's queries and keys begin, were they laid end to end."""

    def __init__(self, card: Gpu) -> None:
        self._card = card

    def refill(self, part: Part) -> None:
        counts = np.array([(0, 0), *((run.rows, run.start + run.rows) for run in part.runs)])
        self.queries, self.keys = map(self._card.upload, counts.cumsum(0, np.int32).T.copy())
        self.most_queries, self.most_keys = counts.max(0).tolist()
        self.slots = self._card.upload(np.array([run.slot for run in part.runs]))


def _read(library: ModuleType, card: Gpu, lookup: AttentionArgs) -> Tensor:
    bounds = lookup.part.plan("bounds", lambda: Bounds(card))
    y: Tensor = library.flash_attn_varlen_func(
        lookup.q,
        *_by_token(lookup),
        cu_seqlens_q=bounds.queries,
        cu_seqlens_k=bounds.keys,
        max_seqlen_q=bounds.most_queries,
        max_seqlen_k=bounds.most_keys,
        softmax_scale=lookup.scale,
        causal=True,
        window_size=_window(lookup),
        block_table=lookup.cache.table[bounds.slots],
    )
    return y


def _by_token(lookup: AttentionArgs) -> list[Tensor]:
    """Keys and values as [pages, page_size, heads, width]."""
    return [torch.transpose(each, 1, 2) for each in lookup.keys_and_values]


def _window(lookup: AttentionArgs) -> tuple[int, int]:
    return (lookup.window - 1, 0) if lookup.window else (-1, -1)


FLASH_ATTN = Library(
    "flash_attn", 'pip install --no-build-isolation "flash-attn>=2.8.3,<3"', _needs, _kernels
)
