"""Typed messages over a ZeroMQ socket, on the running event loop."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from chitu.sockets import readable

log = logging.getLogger(__name__)


class Link:
    """Calls `on_message` from the loop, without the future that zmq.asyncio makes per message."""

    def __init__(
        self, socket: zmq.Socket[bytes], kind: Any, on_message: Callable[[Any], None]
    ) -> None:
        """A `kind` of None leaves messages as bytes."""
        self.socket = socket
        self._on_message = on_message
        self._decode = msgspec.msgpack.Decoder(kind).decode if kind else bytes
        self._open = True
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._drain)
        self._loop.call_soon(self._drain)

    def send(self, message: object) -> None:
        send(self.socket, message)
        self._loop.call_soon(self._drain)

    def close(self) -> None:
        """The socket stays its owner's."""
        if self._open:
            self._loop.remove_reader(self.socket.fileno())
        self._open = False

    def _drain(self) -> None:
        """The descriptor signals edges, and any use of the socket may swallow one."""
        while self._open and readable(self.socket):
            try:
                message = self._decode(self.socket.recv())
            except msgspec.DecodeError as error:
                log.warning("passed over a message from another version of chitu: %s", error)
            else:
                self._on_message(message)


def send(socket: zmq.Socket[bytes], message: object) -> None:
    with suppress(zmq.Again):  # the peer is gone, which whoever watches it will report
        socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)
