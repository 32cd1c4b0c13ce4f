"""ZeroMQ sockets: encrypted ones between machines, and what all of them share."""

import hashlib
import os
import secrets
import socket
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import cast

import msgspec
import zmq
from zmq.utils import z85

from chitu.errors import ChituError
from chitu.utils.paths import expand_home

KEY_VARIABLE = "CHITU_CLUSTER_KEY"
WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # and what each means as a destination
_READABLE = int(zmq.POLLIN)  # arithmetic on the enum itself runs in Python


def readable(sock: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, sock.get(zmq.EVENTS)) & _READABLE)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_towards(host: str, port: int) -> str:
    """This machine's address on the interface that leads there. Nothing is sent."""
    family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


class Sockets:
    """Opens sockets that only holders of the cluster's key can connect to.

    They use CURVE, with the listener's key pair derived from that key. A peer can't finish the
    handshake without the public half, which is never sent.
    """

    def __init__(self, key_file: str) -> None:
        self.context = zmq.Context()
        self._secret = _derive(os.environ.get(KEY_VARIABLE) or _read_key(Path(key_file)))

    def listen(self, kind: int, host: str, port: int, setting: str) -> zmq.Socket[bytes]:
        """An error names `setting` as the source of the address. Port 0 picks a free one."""
        sock = self._open(kind, host)
        sock.curve_server, sock.curve_secretkey = True, self._secret
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            numeric = str(socket.getaddrinfo(host, port, family)[0][4][0])
            sock.bind(f"tcp://{address(numeric, port)}")
        except (zmq.ZMQError, OSError) as error:
            sock.close()
            cause = str(error.strerror).partition(" (")[0]
            raise ChituError(
                f"can't listen on {address(host, port)} ({cause}): see {setting}"
            ) from None
        return sock

    def call(self, kind: int, host: str, port: int) -> zmq.Socket[bytes]:
        """Messages wait until somebody listens there."""
        sock = self._open(kind, host)
        sock.curve_publickey, sock.curve_secretkey = zmq.curve_keypair()
        sock.curve_serverkey = zmq.curve_public(self._secret)
        sock.connect(f"tcp://{address(WILDCARDS.get(host, host), port)}")
        return sock

    def _open(self, kind: int, host: str) -> zmq.Socket[bytes]:
        sock = open_socket(self.context, kind)
        sock.sndhwm = sock.rcvhwm = 0  # deadlines deal with a peer that has gone quiet
        sock.ipv6 = ":" in host
        return sock


def open_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    """One that can be left to the garbage collector.

    A context that is collected waits for ever for a socket that is collected with it, and for
    unsent messages. So this keeps the context for longer than the socket, and drops such messages.
    """
    sock = context.socket(kind)
    sock.linger = 0
    weakref.finalize(sock, id, context)
    return sock


def port_of(sock: zmq.Socket[bytes]) -> int:
    return int(sock.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def new_key() -> str:
    return secrets.token_hex(32)


@cache
def _derive(key: str) -> bytes:
    encoded: bytes = z85.encode(
        hashlib.scrypt(key.encode(), salt=b"chitu", n=1 << 14, r=8, p=1, dklen=32)
    )
    return encoded


def _read_key(path: Path) -> str:
    """Creates the file if need be: atomically, and readable only by its user."""
    path = expand_home(path)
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


def send(socket: zmq.Socket[bytes], message: object) -> None:
    with suppress(zmq.Again):  # the peer is gone, which a watchdog will report
        socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)
