"""Parcels of cache state between the ranks of different workers.

A parcel has a box for each of a rank's states: [heads, entries, bytes of an entry]. Whoever wants
some asks each holder what it has, takes each head from one of them, and then asks again: a parcel
that is still there was there throughout.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, NoReturn

import msgspec
import zmq
from msgspec import Struct

from chitu.distributed.carriers import Bytes, Carrier, Holder, TransferError, Wanted
from chitu.protocol.cluster import WIRE_VERSION
from chitu.protocol.messages import Parcel
from chitu.sockets import Sockets, address, port_of


class Box(Struct, frozen=True, array_like=True):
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
    boxes: list[Box]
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


class Courier:
    def __init__(
        self, sockets: Sockets, host: str, carrier: Carrier, facts: dict[str, str], seconds: float
    ) -> None:
        """A holder that is silent for `seconds` is given up."""
        self._sockets, self._carrier, self._facts, self._seconds = sockets, carrier, facts, seconds
        self._parcels: dict[int, tuple[Bytes, bytes]] = {}  # with their labels
        counter = sockets.listen(zmq.ROUTER, host, 0, "dp_config.scheduler_base_host")
        self.address = (host, port_of(counter))
        threading.Thread(target=self._answer, args=(counter,), daemon=True).start()

    def keep(self, ticket: int, parcel: Bytes, boxes: list[Box]) -> None:
        self.discard(ticket)  # if it was preempted, and packed again
        label = Label(WIRE_VERSION, self._facts, boxes, self._carrier.offer(parcel))
        self._parcels[ticket] = parcel, msgspec.msgpack.encode(label)

    def discard(self, ticket: int) -> None:
        if kept := self._parcels.pop(ticket, None):
            self._carrier.withdraw(kept[0])

    def fetch(
        self, parcel: Parcel, needs: Sequence[Need], turn: int, unwanted: threading.Event
    ) -> None:
        """Any thread may call it. Where several hold a head, ranks take them by `turn`."""
        with ExitStack() as stack:
            holders, offers = [], defaultdict(list)
            for number, (host, port) in enumerate(parcel.holders):
                try:
                    link = stack.enter_context(self._sockets.call(zmq.DEALER, host, port))
                except zmq.ZMQError as error:
                    raise TransferError(f"{address(host, port)} can't be called: {error}") from None
                ask = partial(self._ask, link, address(host, port), parcel.ticket, unwanted)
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
                (parcel, label), spans = kept, question.spans
                parts = (parcel[at : at + size].data for at, size in spans or ())
                reply = [b"found", label if spans is None else b"".join(parts)]
            counter.send_multipart([caller, *reply], copy=False)
