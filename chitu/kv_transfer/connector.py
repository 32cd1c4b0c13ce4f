"""Parcels of cache state between the ranks of different workers.

A parcel has a box for each of a rank's states: [heads, entries, bytes of an entry]. Whoever wants
some asks each holder what it has, takes each head from one of them, and then asks again: a parcel
that is still there was there throughout."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple, NoReturn

import msgspec
import numpy as np
import torch
import zmq
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from chitu.kv_transfer.transports import Bytes, Holder, KVTransport, TransferError, Wanted
from chitu.models.base import Decoder
from chitu.ops.device import DeviceEvent
from chitu.protocol.cache import PagedState
from chitu.protocol.messages import WIRE_VERSION, KVHandle
from chitu.protocol.step import Fetch, Outcome, Step, StepResult
from chitu.runner.kv_cache import KVCache
from chitu.runner.profiler import Run, Trace
from chitu.utils.sockets import Sockets, address, port_of

# MERGED chitu.distributed.courier
# Parcels of cache state between the ranks of different workers.
#
# A parcel has a box for each of a rank's states: [heads, entries, bytes of an entry]. Whoever wants
# some asks each holder what it has, takes each head from one of them, and then asks again: a parcel
# that is still there was there throughout.


class KVSlice(Struct, frozen=True, array_like=True):
    state: str
    first_head: int
    heads: int
    start: int  # the number of its first entry
    count: int  # of each head's entries
    entry: int  # bytes
    offset: int  # in the parcel


class Label(Struct, frozen=True):
    wire_version: int
    facts: dict[str, str]
    boxes: list[KVSlice]
    handle: tuple[int, int]


class Question(Struct, frozen=True):
    ticket: int
    spans: list[tuple[int, int]] | None = None  # offsets and lengths; None asks for the label


class Need(NamedTuple):
    """A head's entries, from `start` to the parcel's end."""

    state: str
    head: int
    start: int
    into: Bytes


class KVConnector:
    def __init__(
        self,
        sockets: Sockets,
        host: str,
        carrier: KVTransport,
        facts: dict[str, str],
        seconds: float,
    ) -> None:
        """A holder that is silent for `seconds` is given up."""
        self._sockets, self._carrier, self._facts, self._seconds = sockets, carrier, facts, seconds
        self._parcels: dict[int, tuple[Bytes, bytes]] = {}  # with their labels
        counter = sockets.listen(zmq.ROUTER, host, 0, "dp_config.scheduler_base_host")
        self.address = (host, port_of(counter))
        threading.Thread(target=self._answer, args=(counter,), daemon=True).start()

    def keep(self, ticket: int, kv_handle: Bytes, boxes: list[KVSlice]) -> None:
        self.discard(ticket)  # if it was preempted, and packed again
        label = Label(WIRE_VERSION, self._facts, boxes, self._carrier.offer(kv_handle))
        self._parcels[ticket] = kv_handle, msgspec.msgpack.encode(label)

    def discard(self, ticket: int) -> None:
        if kept := self._parcels.pop(ticket, None):
            self._carrier.withdraw(kept[0])

    def fetch(
        self, kv_handle: KVHandle, needs: Sequence[Need], turn: int, unwanted: threading.Event
    ) -> None:
        """Any thread may call it. Where several hold a head, ranks take them by `turn`."""
        with ExitStack() as stack:
            holders, offers = [], defaultdict(list)
            for number, (host, port) in enumerate(kv_handle.holders):
                try:
                    link = stack.enter_context(self._sockets.call(zmq.DEALER, host, port))
                except zmq.ZMQError as error:
                    raise TransferError(f"{address(host, port)} can't be called: {error}") from None
                ask = partial(self._ask, link, address(host, port), kv_handle.ticket, unwanted)
                label = self._read_label(ask(None))
                holders.append(Holder(host, label.handle, ask))
                for box in label.boxes:
                    for head in range(box.first_head, box.first_head + box.heads):
                        offers[box.state, head].append((number, box))
            wanted = defaultdict(list)
            for need in needs:
                if not (choices := offers[need.state, need.head]):
                    raise TransferError(f"the parcel lacks {need.state}")
                number, box = choices[turn % len(choices)]
                row = (need.head - box.first_head) * box.count
                offset = box.offset + (row + need.start - box.start) * box.entry
                wanted[number].append(Wanted(offset, need.into))
            for number, parts in wanted.items():
                self._carrier.read(holders[number], parts)
                holders[number].ask([])  # it fails unless the parcel is still there

    def _read_label(self, answer: bytes) -> Label:
        try:
            label = msgspec.msgpack.decode(answer, type=Label)
        except msgspec.DecodeError:
            raise TransferError("the two workers run different versions of chitu") from None
        if label.wire_version != WIRE_VERSION or label.facts != self._facts:
            raise TransferError("the two workers differ in model, format or wire version")
        return label

    def _ask(
        self,
        link: zmq.Socket[bytes],
        holder: str,
        ticket: int,
        unwanted: threading.Event,
        spans: list[tuple[int, int]] | None,
    ) -> bytes:
        link.send(msgspec.msgpack.encode(Question(ticket, spans)))
        deadline = time.monotonic() + self._seconds
        while not link.poll(50):
            if unwanted.is_set() or time.monotonic() > deadline:
                raise TransferError(f"{holder} did not answer within dp_config.timeout")
        found, data = link.recv_multipart()
        if not found:
            raise TransferError(f"{holder} has let the parcel go")
        return data

    def _answer(self, counter: zmq.Socket[bytes]) -> NoReturn:
        while True:
            caller, *message = counter.recv_multipart()
            try:
                question = msgspec.msgpack.decode(b"".join(message), type=Question)
            except msgspec.DecodeError:  # it is from some other program
                continue
            reply = [b"", b""]
            if kept := self._parcels.get(question.ticket):
                (kv_handle, label), spans = kept, question.spans
                parts = (kv_handle[at : at + size].data for at, size in spans or ())
                reply = [b"found", label if spans is None else b"".join(parts)]
            counter.send_multipart([caller, *reply], copy=False)


# MERGED chitu.runner.transfers
# Carries out a step's transfers around the step itself: between pages and parcels.

log = logging.getLogger(__name__)

FETCHERS = 8  # threads


@dataclass(frozen=True)
class _Incoming:
    fetch: Fetch
    unwanted: threading.Event
    arrival: Future[tuple[int, list[Bytes]]]  # its size, and [heads, entries, bytes] by state


class Transferring:
    def __init__(self, run: Run, model: Decoder, storage: KVCache, courier: KVConnector) -> None:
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

    def _report(
        self, own: StepResult, packed: dict[int, tuple[Tensor, list[KVSlice]]]
    ) -> StepResult:
        for ticket in self._packing & packed.keys():
            kv_handle, boxes = packed[ticket]
            try:
                self._courier.keep(ticket, kv_handle.numpy(), boxes)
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

    def _pages(self, state: PagedState, slot: int, span: range) -> Tensor:
        return self._caches[state.name].table[slot, span.start : span.stop]

    def _pack(self, slot: int, end: int) -> tuple[Tensor, list[KVSlice]]:
        parts, boxes, offset = [], [], 0
        for state in self._states:
            span = self._span(state, 0, end)
            numbers, pages = self._numbers(state, span, end), self._pages(state, slot, span)
            entries = self._bytes(state)[pages].transpose(0, 1).flatten(1, 2)[:, : len(numbers)]
            heads, count, size = entries.shape
            boxes.append(
                KVSlice(state.name, state.first_head, heads, numbers.start, count, size, offset)
            )
            parts.append(entries.flatten())
            offset += prod(entries.shape)
        return self._device.download(torch.cat(parts)), boxes

    def _fetch(self, fetch: Fetch, unwanted: threading.Event) -> tuple[int, list[Bytes]]:
        end, landings, needs = fetch.kv_handle.positions, [], []
        for state in self._states:
            _, heads, each, size = self._bytes(state).shape
            span = self._span(state, fetch.start, end)
            numbers = self._numbers(state, span, end)
            landings.append(np.zeros((heads, len(span) * each, size), np.uint8))
            for head, entries in enumerate(landings[-1] if numbers else (), state.first_head):
                into = entries[: len(numbers)].reshape(-1)
                needs.append(Need(state.name, head, numbers.start, into))
        if needs:
            self._courier.fetch(fetch.kv_handle, needs, self._turn, unwanted)
        return sum(len(need.into) for need in needs), landings

    def _unpack(self, incoming: _Incoming) -> None:
        fetch = incoming.fetch
        for state, landing in zip(self._states, incoming.arrival.result()[1], strict=True):
            span = self._span(state, fetch.start, fetch.kv_handle.positions)
            entries = self._device.upload(landing).unflatten(
                1, (len(span), state.entries(self._page_size))
            )
            self._bytes(state)[self._pages(state, fetch.slot, span)] = entries.transpose(0, 1)


@dataclass(frozen=True)
class _Finishing:
    step: Outcome
    packing: DeviceEvent
    report: Callable[[StepResult], StepResult]

    def done(self) -> bool:
        return self.step.done() and self.packing.query()

    def result(self) -> StepResult:
        own = self.step.result()
        self.packing.synchronize()
        return self.report(own)
