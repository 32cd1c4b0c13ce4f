"""The runner's half of prefill/decode disaggregation: it copies KV between pages and exports."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from chitu.kv_transfer.staging import StagingBuffer
from chitu.kv_transfer.transports import (
    AbandonedReadError,
    Buffer,
    DeviceBytes,
    HeadRead,
    KVExchange,
    KVSlice,
    TransferError,
)
from chitu.models.base import Decoder
from chitu.ops.device import DeviceEvent
from chitu.ops.transposed_keys import from_transposed, to_transposed
from chitu.protocol.cache import PagedState
from chitu.protocol.messages import KVHandle
from chitu.protocol.step import KVFetch, KVTransfers, StepFuture, StepResult
from chitu.runner.kv_cache import KVCache
from chitu.runner.profiler import Profiler

log = logging.getLogger(__name__)

_FETCH_THREADS = 8

_Packed = tuple[Tensor | DeviceBytes, list[KVSlice]]  # a tensor is on the host


class _Part(NamedTuple):
    """One paged state in a fetch's buffer."""

    state: PagedState
    page_range: range
    written: range  # the entries that are fetched
    offset: int
    shape: tuple[int, int, int]  # heads, entries of whole pages, bytes of an entry


@dataclass(frozen=True)
class _Incoming:
    slot: int
    parts: list[_Part]
    buffer: Buffer
    cancelled: threading.Event
    future: Future[int]  # the bytes that were fetched

    def is_idle(self) -> bool:
        """Whether no more bytes can arrive. After an abandoned read, that is never certain."""
        if self.future.cancelled():
            return True
        return self.future.done() and not isinstance(self.future.exception(), AbandonedReadError)


class PDConnector:
    """A KVConnector. Fetches run on threads, into buffers, and a step unpacks them.

    A buffer is a block of `staging` while that has room, and otherwise host memory.
    """

    def __init__(
        self,
        model: Decoder,
        kv_cache: KVCache,
        exchange: KVExchange,
        staging: StagingBuffer | None,
        profiler: Profiler,
    ) -> None:
        self._staging = staging
        self._caches, self._exchange, self._profiler = kv_cache.caches, exchange, profiler
        self._device, self._states, self._rank = model.ops.device, model.states, model.ranks.rank
        self._page_size = kv_cache.page_size
        self._incoming: dict[int, _Incoming] = {}
        # The blocks of requests that were packed, and not released since. One may be packed twice.
        self._packing: dict[int, list[DeviceBytes]] = {}
        self._fetchers = ThreadPoolExecutor(_FETCH_THREADS, "fetcher")

    def before_step(self, transfers: KVTransfers) -> None:
        for request_id in transfers.release:
            self._exchange.discard(request_id)  # first, so that a reader of a reused block fails
            for block in self._packing.pop(request_id, ()):
                self._free(block)
            if incoming := self._incoming.pop(request_id, None):
                incoming.cancelled.set()
                incoming.future.cancel()
                self._free(incoming.buffer, incoming.is_idle)
        for fetch in transfers.fetch:
            self._incoming[fetch.request_id] = self._start_fetch(fetch)
        for request_id in transfers.unpack:
            with self._profiler.span("unpacking"):
                self._unpack(self._incoming.pop(request_id))

    def after_step(self, transfers: KVTransfers, future: StepFuture) -> StepFuture:
        packed = {}
        for request_id, slot, positions in transfers.pack:
            with self._profiler.span("packing"):
                packed[request_id] = self._pack(request_id, slot, positions)
        return _TransferFuture(
            future, self._device.record_event(), lambda own: self._report(own, packed)
        )

    def _report(self, own: StepResult, packed: dict[int, _Packed]) -> StepResult:
        """Exports what the step packed, and adds the state of every fetch to its result."""
        for request_id in self._packing.keys() & packed.keys():
            buffer, slices = packed[request_id]
            exported = buffer.numpy() if isinstance(buffer, Tensor) else buffer
            try:
                self._exchange.export(request_id, exported, slices)
            except TransferError as error:  # the decode worker's fetch will fail and report it
                log.error("a prompt's cache can't be exported: %s", error)
        result = replace(own, fetched={}, fetch_errors={}, kv_addresses=[self._exchange.address])
        for request_id, incoming in self._incoming.items():
            try:
                if incoming.future.done():
                    result.fetched[request_id] = incoming.future.result()
            except TransferError as error:
                message = f"The prompt's cache could not be fetched: {error}."
                result.fetch_errors[request_id] = message
        return result

    def _page_range(self, state: PagedState, start: int, end: int) -> range:
        """The pages from position `start` on that the token at `end` will attend to."""
        seen = max(end + 1 - state.window, 0) if state.window else 0
        return range(max(start, seen) // self._page_size, -(-end // self._page_size))

    def _entry_range(self, state: PagedState, page_range: range, end: int) -> range:
        """The entries of those pages that have been written."""
        each = state.entries(self._page_size)
        stop = page_range.stop * each if state.kept else end // state.stride
        return range(page_range.start * each, stop)

    def _bytes(self, state: PagedState) -> Tensor:
        """[pages, heads, entries, bytes of an entry]"""
        return self._caches[state.name].data.view(torch.uint8)

    def _read(self, state: PagedState, table: Tensor) -> Tensor:
        """Entries travel whole and in order, however each side's kernels keep them."""
        pages = self._bytes(state)[table]
        return from_transposed(pages) if self._caches[state.name].transposed else pages

    def _write(self, state: PagedState, table: Tensor, pages: Tensor) -> None:
        transposed = self._caches[state.name].transposed
        self._bytes(state)[table] = to_transposed(pages) if transposed else pages

    def _pages(self, state: PagedState, slot: int, page_range: range) -> Tensor:
        return self._caches[state.name].table[slot, page_range.start : page_range.stop]

    def _allocate(self, size: int) -> DeviceBytes | None:
        return self._staging.allocate(size) if self._staging and size else None

    def _on_device(self, buffer: Buffer) -> Tensor:
        if not isinstance(buffer, DeviceBytes):
            return self._device.upload(buffer)
        assert self._staging
        return self._staging.tensor(buffer)

    def _free(self, buffer: Buffer, is_idle: Callable[[], bool] = lambda: True) -> None:
        if self._staging and isinstance(buffer, DeviceBytes):
            self._staging.free(buffer, is_idle)

    def _pack(self, request_id: int, slot: int, end: int) -> _Packed:
        """Queues the copy of a slot's first `end` positions to one buffer."""
        slices, offset = [], 0
        for state in self._states:
            written = self._entry_range(state, self._page_range(state, 0, end), end)
            _, heads, _, size = self._bytes(state).shape
            count = len(written)
            slices.append(
                KVSlice(state.name, state.first_head, heads, written.start, count, size, offset)
            )
            offset += heads * count * size

        def entries(state: PagedState, count: int) -> Tensor:
            pages = self._read(state, self._pages(state, slot, self._page_range(state, 0, end)))
            return pages.transpose(0, 1).flatten(1, 2)[:, :count]

        blocks = self._packing.setdefault(request_id, [])
        parts = (entries(state, s.count) for state, s in zip(self._states, slices, strict=True))
        if not (block := self._allocate(offset)):
            flat = [part.flatten() for part in parts] or [self._device.zeros((0,), torch.uint8)]
            return self._device.download(torch.cat(flat)), slices
        blocks.append(block)
        for kv_slice, part in zip(slices, parts, strict=True):
            self._on_device(block[kv_slice.offset :][: part.numel()]).view(part.shape).copy_(part)
        return block, slices

    def _start_fetch(self, fetch: KVFetch) -> _Incoming:
        parts, end, offset = [], fetch.kv_handle.positions, 0
        for state in self._states:
            _, heads, each, size = self._bytes(state).shape
            page_range = self._page_range(state, fetch.start, end)
            shape = (heads, len(page_range) * each, size)
            written = self._entry_range(state, page_range, end)
            parts.append(_Part(state, page_range, written, offset, shape))
            offset += prod(shape)
        buffer = self._allocate(offset) or np.empty(offset, np.uint8)
        cancelled = threading.Event()
        future = self._fetchers.submit(self._fetch, fetch.kv_handle, parts, buffer, cancelled)
        return _Incoming(fetch.slot, parts, buffer, cancelled, future)

    def _fetch(
        self, kv_handle: KVHandle, parts: list[_Part], buffer: Buffer, cancelled: threading.Event
    ) -> int:
        reads = []
        for state, _, written, offset, (heads, entries, size) in parts:
            for head in range(heads if written else 0):
                into = buffer[offset + head * entries * size :][: len(written) * size]
                reads.append(HeadRead(state.name, state.first_head + head, written.start, into))
        if reads:
            self._exchange.fetch(kv_handle, reads, self._rank, cancelled)
        return sum(len(read.into) for read in reads)

    def _unpack(self, incoming: _Incoming) -> None:
        incoming.future.result()
        for state, page_range, written, offset, shape in incoming.parts:
            if not page_range:
                continue
            entries = self._on_device(incoming.buffer[offset : offset + prod(shape)]).view(shape)
            entries[:, len(written) :].zero_()  # the rest of the last page has stale bytes
            pages = entries.unflatten(1, (len(page_range), state.entries(self._page_size)))
            self._write(state, self._pages(state, incoming.slot, page_range), pages.transpose(0, 1))
        self._free(incoming.buffer)


@dataclass(frozen=True)
class _TransferFuture:
    step: StepFuture
    packing: DeviceEvent
    report: Callable[[StepResult], StepResult]

    def done(self) -> bool:
        return self.step.done() and self.packing.query()

    def result(self) -> StepResult:
        own = self.step.result()
        self.packing.synchronize()
        return self.report(own)
