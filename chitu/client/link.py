"""Typed messages over a ZeroMQ socket, on the running event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import msgspec
import zmq

from chitu.protocol.messages import Command, Notice

_READABLE = int(zmq.POLLIN)  # arithmetic on the enum itself runs in Python


class Link:
    """Calls `on_notice` from the loop, without the future that zmq.asyncio makes per message."""

    def __init__(self, socket: zmq.Socket[bytes], on_notice: Callable[[Notice], None]) -> None:
        self._socket = socket
        self._on_notice = on_notice
        self._decoder = msgspec.msgpack.Decoder(Notice)
        self._open = True
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._drain)
        self._loop.call_soon(self._drain)

    def send(self, command: Command) -> None:
        with suppress(zmq.Again):  # the peer is gone, which whoever watches it will report
            self._socket.send(msgspec.msgpack.encode(command), zmq.NOBLOCK)
        self._loop.call_soon(self._drain)

    def close(self) -> None:
        self._open = False
        self._loop.remove_reader(self._socket.fileno())

    def _drain(self) -> None:
        """The descriptor signals edges, and any use of the socket may swallow one."""
        while self._open and cast(int, self._socket.get(zmq.EVENTS)) & _READABLE:
            self._on_notice(self._decoder.decode(self._socket.recv()))
