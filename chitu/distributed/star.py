"""Messages between rank 0 and each of the others, over ZeroMQ."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import zmq

if TYPE_CHECKING:  # it imports torch, and a rank watches its launcher before that
    from chitu.distributed.rendezvous import Meeting

T = TypeVar("T")


class Star:
    """Rank 0 can reach a rank only once it has heard from it. Sending never waits."""

    def __init__(self, meeting: "Meeting", name: str) -> None:
        place, host = meeting.place, meeting.host
        self._centre = place.rank == 0
        self._early: defaultdict[int, deque[bytes]] = defaultdict(deque)
        self._socket = zmq.Context().socket(zmq.ROUTER if self._centre else zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0
        self._socket.ipv6 = ":" in host
        if self._centre:
            tcp = f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*"
            self._socket.bind(tcp if place.rendezvous else f"ipc://{place.folder}/{name}")
            meeting.store.set(name, self._socket.get_string(zmq.LAST_ENDPOINT))
        else:
            self._socket.routing_id = str(place.rank).encode()
            self._socket.connect(meeting.store.get(name).decode())

    def send(self, message: object, to: int = 0) -> None:
        address = [str(to).encode()] if self._centre else []
        self._socket.send_multipart([*address, msgspec.msgpack.encode(message)])

    def receive(self, kind: type[T], source: int = 0) -> T:
        while not self._early[source]:
            sender, data = self._next()
            self._early[sender].append(data)
        return msgspec.msgpack.decode(self._early[source].popleft(), type=kind)

    def has_message(self, source: int = 0) -> bool:
        return bool(self._early[source] or self._socket.poll(0))

    def arrivals(self, kind: Any) -> Iterator[tuple[int, Any]]:
        """What has come from anyone, with its sender. It does not wait."""
        while self._socket.poll(0):
            sender, data = self._next()
            yield sender, msgspec.msgpack.decode(data, type=kind)

    def close(self) -> None:
        """Waits a moment for the last messages to leave."""
        self._socket.close(linger=500)
        self._socket.context.term()

    def _next(self) -> tuple[int, bytes]:
        *sender, data = self._socket.recv_multipart()
        return int(sender[0]) if sender else 0, data
