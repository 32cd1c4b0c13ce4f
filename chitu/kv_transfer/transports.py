"""Moves KV bytes between the ranks of different workers.

A rank exports a request's KV as one buffer, with a slice for each paged state. A rank that wants
it asks each source for its manifest, and reads each head from one source that has it. It then asks
again: an export that is still there was there throughout, so the bytes are valid.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import msgspec
import numpy as np
import zmq
from msgspec import Struct
from numpy.typing import NDArray

from chitu.config.schema import DisaggregationConfig
from chitu.errors import ChituError
from chitu.protocol.messages import WIRE_VERSION, KVHandle
from chitu.utils.sockets import Sockets, address, port_of

Bytes = NDArray[np.uint8]
MAX_REPLY_BYTES = 8 << 20  # so that one short timeout suits KV of any size


class TransferError(ChituError):
    pass


class AbandonedReadError(TransferError):
    """Mooncake does not cancel a read that it gives up on, so bytes may still arrive."""


@dataclass(frozen=True)
class DeviceBytes:
    """Registered GPU memory. It is not a tensor, so the fetch threads make no call to CUDA."""

    address: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> "DeviceBytes":
        offsets = range(self.size)[part]
        return DeviceBytes(self.address + offsets.start, len(offsets))


Buffer = Bytes | DeviceBytes  # only Mooncake takes the second


class ByteRange(NamedTuple):
    offset: int  # in the buffer
    into: Buffer


class KVSource(NamedTuple):
    host: str
    handle: tuple[int, int]  # from its transport's `register`
    ask: Callable[[list[tuple[int, int]]], bytes]  # returns the bytes at these offsets and lengths


class KVTransport(Protocol):
    def register(self, buffer: Buffer) -> tuple[int, int]:
        """Makes a buffer readable by other ranks, and returns the handle that they need."""

    def unregister(self, buffer: Buffer) -> None: ...

    def read(self, source: KVSource, ranges: Sequence[ByteRange]) -> None:
        """Fills each range from the source's buffer, or raises TransferError."""


class KVSlice(Struct, frozen=True, array_like=True):
    """One paged state in an export: [heads, count, bytes of an entry]."""

    state: str
    first_head: int
    heads: int
    start: int  # the number of its first entry
    count: int  # of each head's entries
    entry_bytes: int
    offset: int  # in the buffer


class _Manifest(Struct, frozen=True):
    wire_version: int
    facts: dict[str, str]
    slices: list[KVSlice]
    handle: tuple[int, int]


class _Query(Struct, frozen=True):
    request_id: int
    extents: list[tuple[int, int]] | None = None  # offsets and lengths; None asks for the manifest


class HeadRead(NamedTuple):
    """One head's entries, from entry `start` to the end of the export."""

    state: str
    head: int
    start: int
    into: Buffer


class KVExchange:
    """Serves this rank's exports on a socket, and fetches those of other ranks."""

    def __init__(
        self,
        sockets: Sockets,
        host: str,
        transport: KVTransport,
        facts: dict[str, str],
        seconds: float,
    ) -> None:
        """A fetch fails if a source is silent for `seconds`. Both must have the same `facts`."""
        self._sockets, self._transport = sockets, transport
        self._facts, self._seconds = facts, seconds
        self._exports: dict[int, tuple[Buffer, bytes]] = {}  # with their manifests
        listener = sockets.listen(zmq.ROUTER, host, 0, "dp_config.scheduler_base_host")
        self.address = (host, port_of(listener))
        threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def export(self, request_id: int, buffer: Buffer, slices: list[KVSlice]) -> None:
        self.discard(request_id)  # if it was preempted, and packed again
        manifest = _Manifest(WIRE_VERSION, self._facts, slices, self._transport.register(buffer))
        self._exports[request_id] = buffer, msgspec.msgpack.encode(manifest)

    def discard(self, request_id: int) -> None:
        if kept := self._exports.pop(request_id, None):
            self._transport.unregister(kept[0])

    def fetch(
        self, kv_handle: KVHandle, reads: Sequence[HeadRead], rank: int, cancelled: threading.Event
    ) -> None:
        """Blocks, and is thread-safe. If several sources have a head, `rank` spreads the load."""
        with ExitStack() as stack:
            sources, offers = [], defaultdict(list)
            for number, (host, port) in enumerate(kv_handle.addresses):
                try:
                    socket = stack.enter_context(self._sockets.call(zmq.DEALER, host, port))
                except zmq.ZMQError as error:
                    raise TransferError(f"{address(host, port)} can't be called: {error}") from None
                ask = partial(
                    self._ask, socket, address(host, port), kv_handle.request_id, cancelled
                )
                manifest = self._read_manifest(ask(None))
                sources.append(KVSource(host, manifest.handle, ask))
                for kv_slice in manifest.slices:
                    for head in range(kv_slice.first_head, kv_slice.first_head + kv_slice.heads):
                        offers[kv_slice.state, head].append((number, kv_slice))
            ranges = defaultdict(list)
            for read in reads:
                if not (choices := offers[read.state, read.head]):
                    raise TransferError(f"the exported KV lacks {read.state}")
                number, kv_slice = choices[rank % len(choices)]
                row = (read.head - kv_slice.first_head) * kv_slice.count
                entry = row + read.start - kv_slice.start
                offset = kv_slice.offset + entry * kv_slice.entry_bytes
                ranges[number].append(ByteRange(offset, read.into))
            for number, parts in ranges.items():
                self._transport.read(sources[number], parts)
                sources[number].ask([])  # it fails unless the export is still there

    def _read_manifest(self, answer: bytes) -> _Manifest:
        try:
            manifest = msgspec.msgpack.decode(answer, type=_Manifest)
        except msgspec.DecodeError:
            raise TransferError("the two workers run different versions of chitu") from None
        if manifest.wire_version != WIRE_VERSION or manifest.facts != self._facts:
            raise TransferError("the two workers differ in model, format or wire version")
        return manifest

    def _ask(
        self,
        socket: zmq.Socket[bytes],
        source: str,
        request_id: int,
        cancelled: threading.Event,
        extents: list[tuple[int, int]] | None,
    ) -> bytes:
        socket.send(msgspec.msgpack.encode(_Query(request_id, extents)))
        deadline = time.monotonic() + self._seconds
        while not socket.poll(50):
            if cancelled.is_set() or time.monotonic() > deadline:
                raise TransferError(f"{source} did not answer within dp_config.timeout")
        found, data = socket.recv_multipart()
        if not found:
            raise TransferError(f"{source} no longer has this KV")
        return data

    def _serve(self, listener: zmq.Socket[bytes]) -> NoReturn:
        while True:
            caller, *message = listener.recv_multipart()
            try:
                query = msgspec.msgpack.decode(b"".join(message), type=_Query)
            except msgspec.DecodeError:  # it is from some other program
                continue
            reply = [b"", b""]
            if kept := self._exports.get(query.request_id):
                (buffer, manifest), extents = kept, query.extents
                if not extents:
                    reply = [b"found", manifest if extents is None else b""]
                elif not isinstance(buffer, DeviceBytes):
                    reply = [b"found", b"".join(buffer[at : at + n].data for at, n in extents)]
            listener.send_multipart([caller, *reply], copy=False)


class ZmqTransport:
    """Sends the bytes over the same socket as the queries."""

    def register(self, buffer: Buffer) -> tuple[int, int]:
        return 0, 0

    def unregister(self, buffer: Buffer) -> None:
        pass

    def read(self, source: KVSource, ranges: Sequence[ByteRange]) -> None:
        replies: list[list[tuple[int, Bytes]]] = [[]]
        room = MAX_REPLY_BYTES
        for offset, into in ranges:
            assert not isinstance(into, DeviceBytes)
            for first in range(0, len(into), MAX_REPLY_BYTES):
                part = into[first : first + MAX_REPLY_BYTES]
                if len(part) > room:
                    replies.append([])
                    room = MAX_REPLY_BYTES
                replies[-1].append((offset + first, part))
                room -= len(part)
        for reply in replies:
            data = np.frombuffer(source.ask([(at, len(into)) for at, into in reply]), np.uint8)
            for _, into in reply:
                into[:], data = data[: len(into)], data[len(into) :]


class MooncakeTransport:
    """The Transfer Engine reads a buffer without its source's help. It listens on every
    interface, with no authentication."""

    def __init__(self, host: str, config: DisaggregationConfig) -> None:
        try:
            from mooncake import engine
        except ImportError as error:
            raise ChituError(
                f"the transport mooncake fails to load ({error}): install libibverbs, and then "
                "pip install mooncake-transfer-engine, or mooncake-transfer-engine-non-cuda"
            ) from None
        self._engine: Any = engine.TransferEngine()
        self._host, self._protocol = host, config.mooncake_protocol
        self._has_gpus = any(getattr(engine, f"SUPPORT_{kind}", False) for kind in ("CUDA", "HIP"))
        protocol, devices = config.mooncake_protocol, config.mooncake_devices or ""
        if self._engine.initialize(host, "P2PHANDSHAKE", protocol, devices):
            raise ChituError(
                f"Mooncake can't start with {protocol}: see its log, and "
                "dp_config.router.pd_disaggregation.mooncake_protocol"
            )

    def require_gpu_direct(self) -> None:
        """Raises TransferError unless it can be given GPU memory, and gains by that."""
        if self._protocol != "rdma":
            raise TransferError("only mooncake_protocol=rdma reaches GPU memory directly")
        if not self._has_gpus:
            raise TransferError("this build of Mooncake declares no support for CUDA or HIP")

    def register_device_memory(self, memory: DeviceBytes) -> None:
        """Every DeviceBytes that it is given later must lie within such memory."""
        if self._engine.register_memory(memory.address, memory.size):
            raise TransferError("Mooncake can't register GPU memory, which needs GPUDirect RDMA")

    def unregister_device_memory(self, memory: DeviceBytes) -> None:
        self._engine.unregister_memory(memory.address)

    def register(self, buffer: Buffer) -> tuple[int, int]:
        if isinstance(buffer, DeviceBytes):
            return self._engine.get_rpc_port(), buffer.address
        if self._engine.register_memory(buffer.ctypes.data, buffer.nbytes):
            raise TransferError(f"Mooncake can't register {buffer.nbytes} bytes")
        return self._engine.get_rpc_port(), buffer.ctypes.data

    def unregister(self, buffer: Buffer) -> None:
        if not isinstance(buffer, DeviceBytes):
            self._engine.unregister_memory(buffer.ctypes.data)

    def copy(self, source: DeviceBytes, into: DeviceBytes) -> None:
        """Reads from this rank as it would from another."""
        peer = address(self._host, self._engine.get_rpc_port())
        self._read(peer, [into.address], [source.address], [source.size])

    def read(self, source: KVSource, ranges: Sequence[ByteRange]) -> None:
        """The ranges are all on the GPU, or all on the host. The source's buffer may be either."""
        (port, base), sizes = source.handle, [len(into) for _, into in ranges]
        peer, sources = address(source.host, port), [base + offset for offset, _ in ranges]
        if targets := [into.address for _, into in ranges if isinstance(into, DeviceBytes)]:
            self._read(peer, targets, sources, sizes)
            return
        region = np.empty(sum(sizes), np.uint8)  # just one, as each must be registered
        ends = np.cumsum(sizes).tolist()
        _, start = self.register(region)
        targets = [start + end - size for end, size in zip(ends, sizes, strict=True)]
        try:
            self._read(peer, targets, sources, sizes)
        finally:
            self.unregister(region)
        for (_, into), end in zip(ranges, ends, strict=True):
            assert not isinstance(into, DeviceBytes)
            into[:] = region[end - len(into) : end]

    def _read(self, peer: str, targets: list[int], sources: list[int], sizes: list[int]) -> None:
        if self._engine.batch_transfer_sync_read(peer, targets, sources, sizes) < 0:
            raise AbandonedReadError(f"Mooncake could not read from {peer}")
