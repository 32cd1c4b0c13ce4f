"""The runner's half of prefill/decode disaggregation: it copies KV between pages and exports."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from chitu.kv_transfer.transports import Bytes, HeadRead, KVExchange, KVSlice, TransferError
from chitu.models.base import Decoder
from chitu.ops.device import DeviceEvent
from chitu.protocol.cache import PagedState
from chitu.protocol.step import KVFetch, KVTransfers, StepFuture, StepResult
from chitu.runner.kv_cache import KVCache
from chitu.runner.profiler import Profiler

log = logging.getLogger(__name__)

_FETCH_THREADS = 8


@dataclass(frozen=True)
class _Incoming:
    fetch: KVFetch
    cancelled: threading.Event
    future: Future[tuple[int, list[Bytes]]]  # its size, and [heads, entries, bytes] by state


class PDConnector:
    """A KVConnector. Fetches run on threads, into host buffers, and a step unpacks them."""

    def __init__(
        self, model: Decoder, kv_cache: KVCache, exchange: KVExchange, profiler: Profiler
    ) -> None:
        self._caches, self._exchange, self._profiler = kv_cache.caches, exchange, profiler
        self._device, self._states, self._rank = model.ops.device, model.states, model.ranks.rank
        self._page_size = self._caches[self._states[0].name].page_tokens
        self._incoming: dict[int, _Incoming] = {}
        self._packing: set[int] = set()  # and not released since
        self._fetchers = ThreadPoolExecutor(_FETCH_THREADS, "fetcher")

    def before_step(self, transfers: KVTransfers) -> None:
        for request_id in transfers.release:
            self._packing.discard(request_id)
            self._exchange.discard(request_id)
            if incoming := self._incoming.pop(request_id, None):
                incoming.cancelled.set()
                incoming.future.cancel()
        for fetch in transfers.fetch:
            cancelled = threading.Event()
            future = self._fetchers.submit(self._fetch, fetch, cancelled)
            self._incoming[fetch.request_id] = _Incoming(fetch, cancelled, future)
        for request_id in transfers.unpack:
            with self._profiler.span("unpacking"):
                self._unpack(self._incoming.pop(request_id))

    def after_step(self, transfers: KVTransfers, future: StepFuture) -> StepFuture:
        packed = {}
        for request_id, slot, positions in transfers.pack:
            with self._profiler.span("packing"):
                packed[request_id] = self._pack(slot, positions)
        self._packing |= packed.keys()
        return _TransferFuture(
            future, self._device.record_event(), lambda own: self._report(own, packed)
        )

    def _report(
        self, own: StepResult, packed: dict[int, tuple[Tensor, list[KVSlice]]]
    ) -> StepResult:
        """Exports what the step packed, and adds the state of every fetch to its result."""
        for request_id in self._packing & packed.keys():
            buffer, slices = packed[request_id]
            try:
                self._exchange.export(request_id, buffer.numpy(), slices)
            except TransferError as error:  # the decode worker's fetch will fail and report it
                log.error("a prompt's cache can't be exported: %s", error)
        result = replace(own, fetched={}, fetch_errors={}, kv_addresses=[self._exchange.address])
        for request_id, incoming in self._incoming.items():
            try:
                if incoming.future.done():
                    result.fetched[request_id] = incoming.future.result()[0]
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

    def _pages(self, state: PagedState, slot: int, page_range: range) -> Tensor:
        return self._caches[state.name].table[slot, page_range.start : page_range.stop]

    def _pack(self, slot: int, end: int) -> tuple[Tensor, list[KVSlice]]:
        """Queues the copy of a slot's first `end` positions to one host buffer."""
        parts, slices, offset = [], [], 0
        for state in self._states:
            page_range = self._page_range(state, 0, end)
            written = self._entry_range(state, page_range, end)
            pages = self._pages(state, slot, page_range)
            entries = self._bytes(state)[pages].transpose(0, 1).flatten(1, 2)[:, : len(written)]
            heads, count, size = entries.shape
            slices.append(
                KVSlice(state.name, state.first_head, heads, written.start, count, size, offset)
            )
            parts.append(entries.flatten())
            offset += prod(entries.shape)
        return self._device.download(torch.cat(parts)), slices

    def _fetch(self, fetch: KVFetch, cancelled: threading.Event) -> tuple[int, list[Bytes]]:
        end, buffers, reads = fetch.kv_handle.positions, [], []
        for state in self._states:
            _, heads, each, size = self._bytes(state).shape
            page_range = self._page_range(state, fetch.start, end)
            written = self._entry_range(state, page_range, end)
            buffers.append(np.zeros((heads, len(page_range) * each, size), np.uint8))
            for head, entries in enumerate(buffers[-1] if written else (), state.first_head):
                into = entries[: len(written)].reshape(-1)
                reads.append(HeadRead(state.name, head, written.start, into))
        if reads:
            self._exchange.fetch(fetch.kv_handle, reads, self._rank, cancelled)
        return sum(len(read.into) for read in reads), buffers

    def _unpack(self, incoming: _Incoming) -> None:
        fetch = incoming.fetch
        for state, buffer in zip(self._states, incoming.future.result()[1], strict=True):
            page_range = self._page_range(state, fetch.start, fetch.kv_handle.positions)
            shape = (len(page_range), state.entries(self._page_size))
            entries = self._device.upload(buffer).unflatten(1, shape)
            self._bytes(state)[self._pages(state, fetch.slot, page_range)] = entries.transpose(0, 1)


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
