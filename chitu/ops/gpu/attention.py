"""Attention back ends on a GPU: their one signature, and adapters from it to the libraries.

The libraries are FlashInfer and FlashMLA. Neither is imported until it is chosen.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chitu.ops.batch import AttentionPart, Span
from chitu.ops.gpu.device import Gpu
from chitu.ops.types import AttentionSpec, PagedCache

FLASHINFER_WORKSPACE = 384 << 20  # bytes, for the partial results of split contexts

Phase = Literal["decode", "prefill"]


@dataclass(frozen=True)
class AttentionArgs:
    """One layer's attention in one phase of a step. The tensors have only that phase's rows."""

    q: Tensor
    slots: Tensor
    positions: Tensor
    part: AttentionPart
    cache: PagedCache
    values: range
    scale: float
    window: int | None
    soft_cap: float
    causal: bool
    chosen: Tensor | None = None  # each row's entries, if sparse. No library is given any
    bias: Tensor | None = None  # by relative position. Nor is one given this

    @property
    def heads(self) -> AttentionSpec:
        _, queries, key = self.q.shape
        return AttentionSpec(
            queries, self.cache.data.shape[1], key, self.values, self.soft_cap, self.causal
        )

    @property
    def keys_and_values(self) -> tuple[Tensor, Tensor]:
        """Views of the cache: [pages, heads, page_size, width]."""
        data = self.cache.data
        return data[..., : self.q.shape[2]], data[..., self.values.start : self.values.stop]


AttentionKernel = Callable[[AttentionArgs, Tensor], None]  # it writes the result to the tensor


@dataclass(frozen=True)
class AttentionBackend:
    name: str
    decode: AttentionKernel  # it also verifies drafts
    prefill: AttentionKernel
    can_record: bool = True


@dataclass(frozen=True)
class AttentionProblem:
    """The attention that a rank needs."""

    gpu: Gpu
    heads: AttentionSpec
    dtype: torch.dtype
    cache_dtype: torch.dtype
    page_size: int
    drafts_on_device: bool  # so the host does not know a decoding request's length
    windows: frozenset[int | None] = frozenset([None])  # of its layers

    @property
    def is_mla(self) -> bool:
        return self.heads.values.start == 0

    @property
    def value_like_key(self) -> bool:
        return self.heads.values == range(self.heads.key, 2 * self.heads.key)


@dataclass(frozen=True)
class AttentionLibrary:
    """What it takes to use a library, or to say why it can't be used."""

    module: str
    install: str  # the command
    needs: Callable[[AttentionProblem], dict[str, bool]]  # each condition, and if it is met
    # For decode and for prefill. Triton's kernel takes the place of a None.
    kernels: Callable[
        [ModuleType, AttentionProblem], tuple[AttentionKernel | None, AttentionKernel | None]
    ]


def _flashinfer_needs(problem: AttentionProblem) -> dict[str, bool]:
    heads, cache = problem.heads, problem.cache_dtype
    common = {
        "an NVIDIA GPU": problem.gpu.capability > 0,
        "a 16-bit dtype": problem.dtype.itemsize == 2,
        "causal attention": heads.causal,
    }
    if problem.is_mla:
        return common | {
            "a 16-bit cache for MLA": cache == problem.dtype,
            "no soft cap with MLA": not heads.soft_cap,
            "latents of 512 + 64 channels": (len(heads.values), heads.key) == (512, 576),
        }
    return common | {
        "keys and values of one width, so not infer.mla_absorb=none": problem.value_like_key,
        "heads of 64, 128 or 256 channels": heads.key in (64, 128, 256),
    }


def _flashinfer_kernels(
    library: ModuleType, problem: AttentionProblem
) -> tuple[AttentionKernel | None, AttentionKernel]:
    workspace = problem.gpu.zeros((FLASHINFER_WORKSPACE,), torch.uint8)

    def attend(kind: type[_Wrapper], by_row: bool, args: AttentionArgs, y: Tensor) -> None:
        make = partial(kind, library, problem, workspace, args, by_row)
        key = ("flashinfer", args.window, args.scale, args.soft_cap)
        args.part.plan(key, make).run(args, y)

    decode = partial(attend, _MLAWrapper if problem.is_mla else _DecodeWrapper, True)
    prefill = partial(attend, _MLAWrapper if problem.is_mla else _PrefillWrapper, False)
    return None if problem.drafts_on_device else decode, prefill


class _PageLists(NamedTuple):
    """A plan's inputs, in int32 on the host. An indptr is 0, and then where each sequence ends."""

    qo_indptr: Tensor
    kv_indptr: Tensor
    pages: Tensor
    lengths: Tensor  # the keys in its listed pages
    last_page_lengths: Tensor  # in the last of them: from 1 to the page size


class _Wrapper(ABC):
    """A FlashInfer wrapper, which plans on the host before each step.

    Layers with the same window share their pages, and so a wrapper.
    """

    def __init__(
        self,
        library: ModuleType,
        problem: AttentionProblem,
        workspace: Tensor,
        args: AttentionArgs,
        by_row: bool,
    ) -> None:
        """`by_row` makes each row a sequence, so that their number is fixed in a graph."""
        self._library, self._problem, self._by_row = library, problem, by_row
        self._table, self._window = args.cache.host_table, args.window
        self._scale, self._soft_cap = args.scale, args.soft_cap
        self._planned = problem.gpu.record_event()
        buffers = None
        if args.part.recorded:
            rows = len(args.part.rows)
            sizes = (rows + 1, rows + 1, rows * self._table.shape[1], rows, rows)
            buffers = _PageLists._make(problem.gpu.zeros((size,), torch.int32) for size in sizes)
        self._wrapper = self._open(workspace, buffers)

    def refill(self, part: AttentionPart) -> None:
        spans = part.spans
        if self._by_row:
            spans = [Span(span.slot, span.start + i, 1) for span in spans for i in range(span.rows)]
            spans += [Span(0, 0, 1)] * (len(part.rows) - len(spans))
        self._planned.synchronize()  # the last step's plan must have left the staging buffer
        self._plan(self._list_pages(spans))
        self._planned = self._problem.gpu.record_event()

    def _list_pages(self, spans: Sequence[Span]) -> _PageLists:
        size = self._problem.page_size
        slots, starts, rows, _ = np.array(spans).T
        # Pages that a window has left behind may be another request's by now.
        firsts = (starts + 1 - self._window).clip(min=0) // size if self._window else 0 * starts
        lengths = starts + rows - firsts * size
        counts = -(-lengths // size)
        lists = [self._table[s, f : f + n] for s, f, n in zip(slots, firsts, counts, strict=True)]
        ends = (np.r_[0, each.cumsum()] for each in (rows, counts))
        arrays = (*ends, np.concatenate(lists), lengths, (lengths - 1) % size + 1)
        return _PageLists._make(self._problem.gpu.stage(array.astype(np.int32)) for array in arrays)

    def _options(self) -> dict[str, Any]:
        problem = self._problem
        return {
            "sm_scale": self._scale,
            "q_data_type": problem.dtype,
            "kv_data_type": problem.cache_dtype,
        }

    def _paged(self, pages: _PageLists) -> tuple[Any, ...]:
        heads = self._problem.heads
        sizes = (heads.queries, heads.cached, heads.key, self._problem.page_size)
        return pages.kv_indptr, pages.pages, pages.last_page_lengths, *sizes

    def _paged_options(self) -> dict[str, Any]:
        left = self._window - 1 if self._window else -1
        return self._options() | {"window_left": left, "logits_soft_cap": self._soft_cap}

    @abstractmethod
    def _open(self, workspace: Tensor, buffers: _PageLists | None) -> Any: ...

    @abstractmethod
    def _plan(self, pages: _PageLists) -> None: ...

    def run(self, args: AttentionArgs, y: Tensor) -> None:
        self._wrapper.run(args.q.contiguous(), args.keys_and_values, out=y)


class _PrefillWrapper(_Wrapper):
    def _open(self, workspace: Tensor, buffers: _PageLists | None) -> Any:
        # Left to itself it chooses by each step's lengths, and may compile in the middle of one.
        hopper = self._problem.gpu.capability == 90 and self._problem.cache_dtype.itemsize == 2
        return self._library.BatchPrefillWithPagedKVCacheWrapper(
            workspace, kv_layout="HND", backend="fa3" if hopper else "fa2"
        )

    def _plan(self, pages: _PageLists) -> None:
        self._wrapper.plan(
            pages.qo_indptr, *self._paged(pages), causal=True, **self._paged_options()
        )


class _DecodeWrapper(_Wrapper):
    def _open(self, workspace: Tensor, buffers: _PageLists | None) -> Any:
        return self._library.BatchDecodeWithPagedKVCacheWrapper(
            workspace,
            kv_layout="HND",
            use_cuda_graph=bool(buffers),
            use_tensor_cores=True,  # which take any number of queries for a cached head
            paged_kv_indptr_buffer=buffers and buffers.kv_indptr,
            paged_kv_indices_buffer=buffers and buffers.pages,
            paged_kv_last_page_len_buffer=buffers and buffers.last_page_lengths,
            backend="fa2",  # the others fix more than the batch size in a graph
        )

    def _plan(self, pages: _PageLists) -> None:
        # Given this list on the host, a graph's wrapper waits for the device as it copies it.
        pages = pages._replace(
            pages=pages.pages.to(self._problem.gpu.torch_device, non_blocking=True)
        )
        self._wrapper.plan(*self._paged(pages), **self._paged_options())


class _MLAWrapper(_Wrapper):
    def _open(self, workspace: Tensor, buffers: _PageLists | None) -> Any:
        return self._library.mla.BatchMLAPagedAttentionWrapper(
            workspace,
            use_cuda_graph=bool(buffers),
            qo_indptr=buffers and buffers.qo_indptr,
            kv_indptr=buffers and buffers.kv_indptr,
            kv_indices=buffers and buffers.pages,
            kv_len_arr=buffers and buffers.lengths,
            # These two plan from the host.
            backend="fa3" if self._problem.gpu.capability == 90 else "fa2",
        )

    def _plan(self, pages: _PageLists) -> None:
        heads = self._problem.heads
        self._wrapper.plan(
            metadata=self._library.mla.MLAPlanMetadata.csr(*pages[:4]),
            num_heads=heads.queries,
            head_dim_ckv=len(heads.values),
            head_dim_kpe=heads.key - len(heads.values),
            page_size=self._problem.page_size,
            causal=True,
            **self._options(),
        )

    def run(self, args: AttentionArgs, y: Tensor) -> None:
        self._wrapper.run(query=args.q.contiguous(), kv_cache=args.cache.data[:, 0], out=y)


def _flash_mla_needs(problem: AttentionProblem) -> dict[str, bool]:
    return {
        "an sm_90 GPU": problem.gpu.capability == 90,
        "bfloat16 as dtype and cache": problem.cache_dtype == torch.bfloat16,
        "a cache of latents, so an MLA model and not infer.mla_absorb=none": problem.is_mla,
        "latents of 512 + 64 channels": (len(problem.heads.values), problem.heads.key)
        == (512, 576),
        "causal attention": problem.heads.causal,
        "no soft cap": not problem.heads.soft_cap,
        "infer.page_size=64": problem.page_size == 64,
    }


def _flash_mla_kernels(
    library: ModuleType, problem: AttentionProblem
) -> tuple[AttentionKernel, None]:
    return partial(_flash_mla_decode, library), None


def _flash_mla_decode(library: ModuleType, args: AttentionArgs, y: Tensor) -> None:
    """Each row is a sequence of its own. The schedule is made on the device, inside any graph."""
    lengths = args.positions + 1
    schedule, splits = library.get_mla_metadata(lengths, args.heads.queries, 1)
    result, _ = library.flash_mla_with_kvcache(
        args.q[:, None].contiguous(),
        args.cache.data[:, 0, :, None],  # [pages, page_size, one head, width]
        args.cache.table[args.slots],
        lengths,
        len(args.values),
        schedule,
        splits,
        softmax_scale=args.scale,
    )
    y.copy_(result[:, 0])


# By their names in infer.attn_type, with the best first.
LIBRARIES = {
    "flash_mla": AttentionLibrary(
        "flash_mla",
        "pip install --no-build-isolation git+https://github.com/deepseek-ai/FlashMLA",
        _flash_mla_needs,
        _flash_mla_kernels,
    ),
    "flash_infer": AttentionLibrary(
        "flashinfer",
        'pip install -e ".[flashinfer]" in the clone',
        _flashinfer_needs,
        _flashinfer_kernels,
    ),
}
