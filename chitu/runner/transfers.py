"""Carries out a step's transfers around the step itself: between pages and parcels."""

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

from chitu.distributed.carriers import Bytes, TransferError
from chitu.distributed.courier import Box, Courier, Need
from chitu.models.decoder import Decoder
from chitu.ops.device import Mark
from chitu.protocol.state import PagedState
from chitu.protocol.step import Fetch, Outcome, Step, StepResult
from chitu.runner.storage import Storage
from chitu.runner.trace import Run, Trace

log = logging.getLogger(__name__)

FETCHERS = 8  # threads


@dataclass(frozen=True)
class _Incoming:
    fetch: Fetch
    unwanted: threading.Event
    arrival: Future[tuple[int, list[Bytes]]]  # its size, and [heads, entries, bytes] by state


class Transferring:
    def __init__(self, run: Run, model: Decoder, storage: Storage, courier: Courier) -> None:
        self._run, self._caches, self._courier = run, storage.caches, courier
        self._device, self._states, self._turn = model.ops.device, model.states, model.ranks.rank
        self._page_size = self._caches[self._states[0].name].page_tokens
        self._incoming: dict[int, _Incoming] = {}
        self._packing: set[int] = set()  # and not forgotten since
        self._fetchers = ThreadPoolExecutor(FETCHERS, "fetcher")

    def __call__(self, step: Step) -> Outcome:
        if not (transfers := step.transfers):
            return self._run(step)
        for request_id in transfers.forget:
            self._packing.discard(request_id)
            self._courier.discard(request_id)
            if incoming := self._incoming.pop(request_id, None):
                incoming.unwanted.set()
                incoming.arrival.cancel()
        for fetch in transfers.fetch:
            unwanted = threading.Event()
            arrival = self._fetchers.submit(self._fetch, fetch, unwanted)
            self._incoming[fetch.id] = _Incoming(fetch, unwanted, arrival)
        for request_id in transfers.unpack:
            self._unpack(self._incoming.pop(request_id))
        outcome = self._run(step)
        packed = {ticket: self._pack(*where) for ticket, *where in transfers.pack}
        self._packing |= packed.keys()
        return _Finishing(outcome, self._device.mark(), lambda own: self._report(own, packed))

    def traced(self, trace: Trace) -> Run:
        trace.probe(self, "_unpack", "unpacking")
        trace.probe(self, "_pack", "packing")
        self._run = trace.of(self._run)
        return self

    def _report(self, own: StepResult, packed: dict[int, tuple[Tensor, list[Box]]]) -> StepResult:
        for ticket in self._packing & packed.keys():
            parcel, boxes = packed[ticket]
            try:
                self._courier.keep(ticket, parcel.numpy(), boxes)
            except TransferError as error:  # whoever comes for it will fail, and say so
                log.error("a prompt's cache can't be handed over: %s", error)
        result = replace(own, fetched={}, unfetched={}, holders=[self._courier.address])
        for request_id, incoming in self._incoming.items():
            try:
                if incoming.arrival.done():
                    result.fetched[request_id] = incoming.arrival.result()[0]
            except TransferError as error:
                result.unfetched[request_id] = f"The prompt's cache could not be fetched: {error}."
        return result

    def _span(self, state: PagedState, start: int, end: int) -> range:
        """The pages from position `start` on that the token at `end` will attend to."""
        seen = max(end + 1 - state.window, 0) if state.window else 0
        return range(max(start, seen) // self._page_size, -(-end // self._page_size))

    def _numbers(self, state: PagedState, span: range, end: int) -> range:
        """The entries of those pages that have been written."""
        each = state.entries(self._page_size)
        return range(span.start * each, span.stop * each if state.kept else end // state.stride)

    def _bytes(self, state: PagedState) -> Tensor:
        """[pages, heads, entries, bytes of an entry]"""
        return self._caches[state.name].data.view(torch.uint8)

    def _pages(self, state: PagedState, seat: int, span: range) -> Tensor:
        return self._caches[state.name].table[seat, span.start : span.stop]

    def _pack(self, seat: int, end: int) -> tuple[Tensor, list[Box]]:
        parts, boxes, offset = [], [], 0
        for state in self._states:
            span = self._span(state, 0, end)
            numbers, pages = self._numbers(state, span, end), self._pages(state, seat, span)
            entries = self._bytes(state)[pages].transpose(0, 1).flatten(1, 2)[:, : len(numbers)]
            heads, count, size = entries.shape
            boxes.append(
                Box(state.name, state.first_head, heads, numbers.start, count, size, offset)
            )
            parts.append(entries.flatten())
            offset += prod(entries.shape)
        return self._device.download(torch.cat(parts)), boxes

    def _fetch(self, fetch: Fetch, unwanted: threading.Event) -> tuple[int, list[Bytes]]:
        end, landings, needs = fetch.parcel.positions, [], []
        for state in self._states:
            _, heads, each, size = self._bytes(state).shape
            span = self._span(state, fetch.start, end)
            numbers = self._numbers(state, span, end)
            landings.append(np.zeros((heads, len(span) * each, size), np.uint8))
            for head, entries in enumerate(landings[-1] if numbers else (), state.first_head):
                into = entries[: len(numbers)].reshape(-1)
                needs.append(Need(state.name, head, numbers.start, into))
        if needs:
            self._courier.fetch(fetch.parcel, needs, self._turn, unwanted)
        return sum(len(need.into) for need in needs), landings

    def _unpack(self, incoming: _Incoming) -> None:
        fetch = incoming.fetch
        for state, landing in zip(self._states, incoming.arrival.result()[1], strict=True):
            span = self._span(state, fetch.start, fetch.parcel.positions)
            entries = self._device.upload(landing).unflatten(
                1, (len(span), state.entries(self._page_size))
            )
            self._bytes(state)[self._pages(state, fetch.seat, span)] = entries.transpose(0, 1)


@dataclass(frozen=True)
class _Finishing:
    step: Outcome
    packing: Mark
    report: Callable[[StepResult], StepResult]

    def done(self) -> bool:
        return self.step.done() and self.packing.query()

    def result(self) -> StepResult:
        own = self.step.result()
        self.packing.synchronize()
        return self.report(own)
