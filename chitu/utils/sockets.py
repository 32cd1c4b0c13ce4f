"""ZeroMQ sockets that may leave the machine: encrypted, and only for those who have the key."""

import asyncio
import hashlib
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import msgspec
import zmq
from zmq.utils import z85

from chitu.errors import ChituError

# MERGED chitu.utils.sockets
# ZeroMQ sockets that may leave the machine: encrypted, and only for those who have the key.

KEY_VARIABLE = "CHITU_CLUSTER_KEY"
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # and what each means as a destination
_READABLE = int(zmq.POLLIN)  # arithmetic on the enum itself runs in Python


def readable(end: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, end.get(zmq.EVENTS)) & _READABLE)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_towards(host: str, port: int) -> str:
    """This machine's, on the interface that leads there. Nothing is sent."""
    family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


class Sockets:
    """CURVE, with the listener's key pair derived from the cluster's key. A caller can't finish
    the handshake without the public half, and that is never sent."""

    def __init__(self, key_file: str) -> None:
        self.context = zmq.Context()
        self._secret = _derive(os.environ.get(KEY_VARIABLE) or _read_key(Path(key_file)))

    def listen(self, kind: int, host: str, port: int, setting: str) -> zmq.Socket[bytes]:
        """`setting` is what chose the address. Port 0 is any."""
        end = self._open(kind, host)
        end.curve_server, end.curve_secretkey = True, self._secret
        try:
            numeric = str(
                socket.getaddrinfo(host, port, socket.AF_INET6 if ":" in host else socket.AF_INET)[
                    0
                ][4][0]
            )
            end.bind(f"tcp://{address(numeric, port)}")
        except (zmq.ZMQError, OSError) as error:
            end.close()
            cause = str(error.strerror).partition(" (")[0]
            raise ChituError(
                f"can't listen on {address(host, port)} ({cause}): see {setting}"
            ) from None
        return end

    def call(self, kind: int, host: str, port: int) -> zmq.Socket[bytes]:
        """Messages wait until somebody listens there."""
        end = self._open(kind, host)
        end.curve_publickey, end.curve_secretkey = zmq.curve_keypair()
        end.curve_serverkey = zmq.curve_public(self._secret)
        end.connect(f"tcp://{address(WILDCARDS.get(host, host), port)}")
        return end

    def _open(self, kind: int, host: str) -> zmq.Socket[bytes]:
        end = self.context.socket(kind)
        end.sndhwm = end.rcvhwm = end.linger = 0  # deadlines deal with a peer that has gone quiet
        end.ipv6 = ":" in host
        return end


def port_of(end: zmq.Socket[bytes]) -> int:
    return int(end.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def new_key() -> str:
    return secrets.token_hex(32)


@cache
def _derive(key: str) -> bytes:
    encoded: bytes = z85.encode(
        hashlib.scrypt(key.encode(), salt=b"chitu", n=1 << 14, r=8, p=1, dklen=32)
    )
    return encoded


def _read_key(path: Path) -> str:
    """The first to need it makes it, whole and for its user alone."""
    path = path.expanduser()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with (
                tempfile.NamedTemporaryFile("w", dir=path.parent) as draft,
                suppress(FileExistsError),
            ):
                print(new_key(), file=draft, flush=True)
                os.link(draft.name, path)
        key = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ChituError(
            f"can't use dp_config.key_file ({error}): name another, or set {KEY_VARIABLE}"
        ) from None
    if not key:
        raise ChituError(f"dp_config.key_file, {path}, is empty: remove it to get a new one")
    return key


# MERGED chitu.frontend.link
# Typed messages over a ZeroMQ socket, on the running event loop.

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
