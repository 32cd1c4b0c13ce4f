"""The engine's end of the connection to its front."""

from collections.abc import Iterator

import msgspec
import zmq

from chitu.protocol.messages import Command, Notice
from chitu.sockets import readable


class Link:
    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0  # never block, never drop
        self._socket.connect(address)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)

    def send(self, notice: Notice) -> None:
        self._socket.send(self._encoder.encode(notice))

    def receive(self) -> Command:
        return self._decoder.decode(self._socket.recv())

    def commands(self, *, wait: float | None) -> Iterator[Command]:
        """All that have arrived. It waits that many seconds for a first one; None is for ever."""
        if wait != 0:
            self._socket.poll(None if wait is None else round(wait * 1000))
        while readable(self._socket):
            yield self.receive()
