"""The engine's end of the connection to its front."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, cast

import msgspec
import zmq

from chitu.protocol.messages import Command, Notice

READABLE = int(zmq.POLLIN)


class Link:
    def __init__(self, address: str) -> None:
        self._address = address
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = 0  # never block, never drop
        self._socket.connect(address)
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
        threading.Thread(target=self._follow_front, daemon=True).start()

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

    def close(self) -> None:
        """Waits a moment for the last notice to leave."""
        self._socket.close(linger=2000)
        self._socket.context.term()

    def _follow_front(self) -> NoReturn:
        """Ends the process when the front's pipe closes, whatever the engine is doing."""
        while os.read(sys.stdin.fileno(), 1024):
            pass
        with suppress(OSError):  # a front that was killed could not remove its socket
            socket = Path(self._address.removeprefix("ipc://"))
            socket.unlink()
            socket.parent.rmdir()
        os._exit(0)
