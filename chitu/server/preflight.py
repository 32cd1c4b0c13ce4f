"""Checks the API keys and the certificate, and binds the port, before the model loads.

The engine is started after these, so this module imports as little as it can.
"""

import errno
import os
import socket
from typing import TYPE_CHECKING

from chitu.config.schema import MASKED_KEY, ServeConfig
from chitu.errors import ChituError
from chitu.utils.paths import expand_home

if TYPE_CHECKING:
    import ssl

_BACKLOG = 2048


def check_keys(config: ServeConfig) -> None:
    keys = [each.key for each in config.api_keys]
    if config.requires_key and not keys:
        raise ChituError(
            "serve.validate_api_key=true would turn everyone away, as there are no keys. "
            "Add serve.api_keys='[{key:<secret>}]'."
        )
    if any(not key or key != key.strip() for key in keys):
        raise ChituError("A key in serve.api_keys is empty, or begins or ends with white space.")
    if MASKED_KEY in keys:
        raise ChituError(f"A key in serve.api_keys is {MASKED_KEY}, as --cfg job prints them all.")
    if len(set(keys)) < len(keys):
        raise ChituError("A key is in serve.api_keys twice.")


def tls_context(config: ServeConfig) -> "ssl.SSLContext | None":
    certificate, key = (
        expand_home(name) if name else None for name in (config.ssl_certfile, config.ssl_keyfile)
    )
    if certificate is None:
        if key:
            raise ChituError("serve.ssl_keyfile needs serve.ssl_certfile.")
        return None
    import ssl  # slow to import

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ChituError(
            f"Can't load the certificate {certificate} with the key in {key or 'the same file'}: "
            f"{error.strerror}. serve.ssl_certfile and serve.ssl_keyfile take a matching pair "
            "of PEM files, with no passphrase."
        ) from None
    return context


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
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
