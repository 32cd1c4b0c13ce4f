"""FlashInfer: paged prefill, decode and MLA, and the filters of sampling.

Its wrappers plan on the host, from lists of pages, before each step. Layers with the same window
share their pages, and so a wrapper.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chitu.ops.batch import Part, Run
from chitu.ops.gpu.library import Job, Library
from chitu.ops.gpu.lookup import Attend, AttentionArgs

WORKSPACE = 384 << 20  # bytes, for the partial results of split contexts


def _needs(job: Job) -> dict[str, bool]:
    heads, cache = job.heads, job.cache_dtype
    common = {"an NVIDIA GPU": job.card.capability > 0, "a 16-bit dtype": job.dtype.itemsize == 2}
    if job.on_latents:
        return common | {
            "a 16-bit cache for MLA": cache == job.dtype,
            "latents of 512 + 64 channels": (len(heads.values), heads.key) == (512, 576),
        }
    return common | {
        "keys and values of one width, so not infer.mla_absorb=none": job.value_like_key,
        "heads of 64, 128 or 256 channels": heads.key in (64, 128, 256),
    }


def _kernels(library: ModuleType, job: Job) -> tuple[Attend | None, Attend]:
    workspace = job.card.zeros((WORKSPACE,), torch.uint8)

    def attend(kind: type[Wrapper], by_row: bool, lookup: AttentionArgs) -> Tensor:
        make = partial(kind, library, job, workspace, lookup, by_row)
        return lookup.part.plan(("flashinfer", lookup.window, lookup.scale), make).run(lookup)

    decode = partial(attend, Latents if job.on_latents else Decode, True)
    read = partial(attend, Latents if job.on_latents else Prefill, False)
    return None if job.drafts_on_device else decode, read


class Pages(NamedTuple):
    """Of some sequences, in int32 on the host. An `ends` has a 0 and then where each one's end."""

    query_ends: Tensor
    page_ends: Tensor
    pages: Tensor
    lengths: Tensor  # the keys in its listed pages
    last_lengths: Tensor  # in the last of them: from 1 to the page size


class Wrapper(ABC):
    def __init__(
        self, library: ModuleType, job: Job, workspace: Tensor, lookup: AttentionArgs, by_row: bool
    ) -> None:
        """`by_row` makes each row a sequence, so that their number is fixed in a graph."""
        self._library, self._job, self._by_row = library, job, by_row
        self._table, self._window, self._scale = (
            lookup.cache.host_table,
            lookup.window,
            lookup.scale,
        )
        self._planned = job.card.mark()
        buffers = None
        if lookup.part.recorded:
            rows = len(lookup.part.rows)
            sizes = (rows + 1, rows + 1, rows * self._table.shape[1], rows, rows)
            buffers = Pages._make(job.card.zeros((size,), torch.int32) for size in sizes)
        self._wrapper = self._open(workspace, buffers)

    def refill(self, part: Part) -> None:
        runs = part.runs
        if self._by_row:
            runs = [Run(run.slot, run.start + i, 1) for run in runs for i in range(run.rows)]
            runs += [Run(0, 0, 1)] * (len(part.rows) - len(runs))
        self._planned.synchronize()  # a wrapper has but one staging buffer; this is a step ago
        self._plan(self._list_pages(runs))
        self._planned = self._job.card.mark()

    def _list_pages(self, runs: Sequence[Run]) -> Pages:
        size = self._job.page_size
        slots, starts, rows, _ = np.array(runs).T
        # Pages that a window has left behind may be another request's by now.
        firsts = (starts + 1 - self._window).clip(min=0) // size if self._window else 0 * starts
        lengths = starts + rows - firsts * size
        counts = -(-lengths // size)
        lists = [self._table[s, f : f + n] for s, f, n in zip(slots, firsts, counts, strict=True)]
        ends = (np.r_[0, each.cumsum()] for each in (rows, counts))
        arrays = (*ends, np.concatenate(lists), lengths, (lengths - 1) % size + 1)
        return Pages._make(self._job.card.stage(array.astype(np.int32)) for array in arrays)

    def _options(self) -> dict[str, Any]:
        job = self._job
        return {"sm_scale": self._scale, "q_data_type": job.dtype, "kv_data_type": job.cache_dtype}

    def _paged(self, pages: Pages) -> tuple[Any, ...]:
        heads = self._job.heads
        sizes = (heads.queries, heads.cached, heads.key, self._job.page_size)
        return pages.page_ends, pages.pages, pages.last_lengths, *sizes

    @property
    def _window_left(self) -> int:
        return self._window - 1 if self._window else -1

    @abstractmethod
    def _open(self, workspace: Tensor, buffers: Pages | None) -> Any: ...

    @abstractmethod
    def _plan(self, pages: Pages) -> None: ...

    def run(self, lookup: AttentionArgs) -> Tensor:
        y: Tensor = self._wrapper.run(lookup.q.contiguous(), lookup.keys_and_values)
        return y


class Prefill(Wrapper):
    def _open(self, workspace: Tensor, buffers: Pages | None) -> Any:
        return self._library.BatchPrefillWithPagedKVCacheWrapper(workspace, kv_layout="HND")

    def _plan(self, pages: Pages) -> None:
        how = {"causal": True, "window_left": self._window_left, **self._options()}
        self._wrapper.plan(pages.query_ends, *self._paged(pages), **how)


class Decode(Wrapper):
    def _open(self, workspace: Tensor, buffers: Pages | None) -> Any:
        return self._library.BatchDecodeWithPagedKVCacheWrapper(
            workspace,
            kv_layout="HND",
            use_cuda_graph=bool(buffers),
            use_tensor_cores=True,  # which take any number of queries for a cached head
            paged_kv_indptr_buffer=buffers and buffers.page_ends,
            paged_kv_indices_buffer=buffers and buffers.pages,
            paged_kv_last_page_len_buffer=buffers and buffers.last_lengths,
            backend="fa2",  # the others fix more than the batch size in a graph
        )

    def _plan(self, pages: Pages) -> None:
        # Given this list on the host, a graph's wrapper waits for the device as it copies it.
        pages = pages._replace(pages=pages.pages.to(self._job.card.place, non_blocking=True))
        self._wrapper.plan(*self._paged(pages), window_left=self._window_left, **self._options())


class Latents(Wrapper):
    def _open(self, workspace: Tensor, buffers: Pages | None) -> Any:
        return self._library.mla.BatchMLAPagedAttentionWrapper(
            workspace,
            use_cuda_graph=bool(buffers),
            qo_indptr=buffers and buffers.query_ends,
            kv_indptr=buffers and buffers.page_ends,
            kv_indices=buffers and buffers.pages,
            kv_len_arr=buffers and buffers.lengths,
            backend="fa3" if self._job.card.capability == 90 else "fa2",  # these plan from the host
        )

    def _plan(self, pages: Pages) -> None:
        heads = self._job.heads
        self._wrapper.plan(
            metadata=self._library.mla.MLAPlanMetadata.csr(*pages[:4]),
            num_heads=heads.queries,
            head_dim_ckv=len(heads.values),
            head_dim_kpe=heads.key - len(heads.values),
            page_size=self._job.page_size,
            causal=True,
            **self._options(),
        )

    def run(self, lookup: AttentionArgs) -> Tensor:
        y: Tensor = self._wrapper.run(query=lookup.q.contiguous(), kv_cache=lookup.cache.data[:, 0])
        return y


def keep_by_flashinfer(
    library: ModuleType, logits: Tensor, weights: Tensor, top_k: Tensor, top_p: Tensor
) -> Tensor:
    """It sorts nothing. The draw stays ours, so a seed gives the same tokens either way."""
    after_k = library.top_k_renorm_probs(weights, top_k, is_deterministic=True)
    after_p = library.top_p_renorm_probs(after_k, top_p, is_deterministic=True)
    return torch.where(top_p[:, None] < 1, after_p, after_k) > 0  # it defines no top-p of 1


FLASH_INFER = Library("flashinfer", 'pip install -e ".[flashinfer]" in the clone', _needs, _kernels)
