"""Typed messages on an event loop. Ranks start without this module, as asyncio imports slowly."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import msgspec
import zmq

from chitu.utils.sockets import readable, send

log = logging.getLogger(__name__)


class AsyncSocket:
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
        """Stops reading. It does not close the socket."""
        if self._open:
            self._loop.remove_reader(self.socket.fileno())
        self._open = False

    def _drain(self) -> None:
        """ZeroMQ's descriptor is edge-triggered, and any use of the socket may consume an edge."""
        while self._open and readable(self.socket):
            try:
                message = self._decode(self.socket.recv())
            except msgspec.DecodeError as error:
                log.warning("dropped a message from another version of chitu: %s", error)
            else:
                self._on_message(message)
