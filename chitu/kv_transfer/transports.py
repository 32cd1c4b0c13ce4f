"""What moves a parcel's bytes from the rank that holds it: ZeroMQ, or Mooncake."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from chitu.config.schema import DisaggregationConfig
from chitu.errors import ChituError
from chitu.utils.sockets import address

Bytes = NDArray[np.uint8]
PORTION = 8 << 20  # bytes in one reply, so that a deadline can be short however large the parcel


class TransferError(ChituError):
    pass


class Wanted(NamedTuple):
    offset: int  # in the parcel
    into: Bytes


class Holder(NamedTuple):
    host: str
    handle: tuple[int, int]  # as its carrier's `offer` gave it
    ask: Callable[[list[tuple[int, int]]], bytes]  # for some offsets and lengths, joined


class KVTransport(Protocol):
    def offer(self, parcel: Bytes) -> tuple[int, int]:
        """Lets others read it, and gives what they need for that."""

    def withdraw(self, parcel: Bytes) -> None: ...

    def read(self, holder: Holder, wanted: Sequence[Wanted]) -> None:
        """Raises TransferError."""


class InBand:
    """The bytes come over the link that the ranks talk on."""

    def offer(self, parcel: Bytes) -> tuple[int, int]:
        return 0, 0

    def withdraw(self, parcel: Bytes) -> None:
        pass

    def read(self, holder: Holder, wanted: Sequence[Wanted]) -> None:
        portions: list[list[Wanted]] = [[]]
        room = PORTION
        for offset, into in wanted:
            for first in range(0, len(into), PORTION):
                part = into[first : first + PORTION]
                if len(part) > room:
                    portions.append([])
                    room = PORTION
                portions[-1].append(Wanted(offset + first, part))
                room -= len(part)
        for portion in portions:
            data = np.frombuffer(holder.ask([(at, len(into)) for at, into in portion]), np.uint8)
            for _, into in portion:
                into[:], data = data[: len(into)], data[len(into) :]


class Mooncake:
    """The Transfer Engine reads a parcel without its holder's help. It listens on every
    interface, and asks nobody for a key."""

    def __init__(self, host: str, config: DisaggregationConfig) -> None:
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise ChituError(
                f"the transport mooncake fails to load ({error}): install libibverbs, and then "
                "pip install mooncake-transfer-engine, or mooncake-transfer-engine-non-cuda"
            ) from None
        self._engine: Any = TransferEngine()
        protocol, devices = config.mooncake_protocol, config.mooncake_devices or ""
        if self._engine.initialize(host, "P2PHANDSHAKE", protocol, devices):
            raise ChituError(
                f"Mooncake can't start with {protocol}: see its log, and "
                "dp_config.router.pd_disaggregation.mooncake_protocol"
            )

    def offer(self, parcel: Bytes) -> tuple[int, int]:
        if self._engine.register_memory(parcel.ctypes.data, parcel.nbytes):
            raise TransferError(f"Mooncake can't register {parcel.nbytes} bytes")
        return self._engine.get_rpc_port(), parcel.ctypes.data

    def withdraw(self, parcel: Bytes) -> None:
        self._engine.unregister_memory(parcel.ctypes.data)

    def read(self, holder: Holder, wanted: Sequence[Wanted]) -> None:
        (port, base), sizes = holder.handle, [len(into) for _, into in wanted]
        landing = np.empty(sum(sizes), np.uint8)  # one region, as each must be registered
        ends = np.cumsum(sizes).tolist()
        _, start = self.offer(landing)
        targets = [start + end - size for end, size in zip(ends, sizes, strict=True)]
        sources = [base + offset for offset, _ in wanted]
        try:
            peer = address(holder.host, port)
            if self._engine.batch_transfer_sync_read(peer, targets, sources, sizes) < 0:
                raise TransferError(f"Mooncake could not read from {peer}")
        finally:
            self.withdraw(landing)
        for (_, into), end in zip(wanted, ends, strict=True):
            into[:] = landing[end - len(into) : end]
