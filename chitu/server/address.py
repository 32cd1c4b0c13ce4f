"""The server's port. It is taken before anything loads, so that a clash is reported at once."""

import errno
import os
import socket

from chitu.errors import ChituError

BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ChituError(
                f"Port {port} on {host} is in use. Stop the program that holds it, "
                "or choose another port with serve.port=<number>."
            ) from None
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise ChituError(
            f"Can't listen on {host}, port {port}: {cause}. Check serve.host and serve.port."
        ) from None


def local_url(listener: socket.socket, *, tls: bool = False) -> str:
    """Where a client on this machine finds the server."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
