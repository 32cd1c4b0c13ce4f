"""The engine's end of the connection to its front."""

from collections.abc import Iterator
from typing import cast

import msgspec
import zmq

from chitu.protocol.messages import Command, Notice

READABLE = int(zmq.POLLIN)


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

    def commands(self, *, wait: bool) -> Iterator[Command]:
        """All that have arrived; with `wait`, at least one."""
        if wait:
            yield self.receive()
        while cast(int, self._socket.get(zmq.EVENTS)) & READABLE:
            yield self.receive()
