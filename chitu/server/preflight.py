"""Checks of keys and certificates, made before anything loads."""

from pathlib import Path

from chitu.config.schema import ServeConfig
from chitu.errors import ChituError


def check_keys(config: ServeConfig) -> None:
    keys = [each.key for each in config.api_keys]
    if config.requires_key and not keys:
        raise ChituError(
            "serve.validate_api_key=true would turn everyone away, as there are no keys. "
            "Add serve.api_keys='[{key:<secret>}]'."
        )
    if any(not key or key != key.strip() for key in keys):
        raise ChituError("A key in serve.api_keys is empty, or begins or ends with white space.")
    if len(set(keys)) < len(keys):
        raise ChituError("A key is in serve.api_keys twice.")


def tls_files(config: ServeConfig) -> tuple[Path | None, Path | None]:
    """The certificate and its key."""
    certificate, key = (
        Path(name).expanduser() if name else None
        for name in (config.ssl_certfile, config.ssl_keyfile)
    )
    return certificate, key


def check_tls(config: ServeConfig) -> None:
    certificate, key = tls_files(config)
    if certificate is None:
        if key:
            raise ChituError("serve.ssl_keyfile needs serve.ssl_certfile.")
        return
    import ssl  # slow, and the engine has not been started yet

    try:
        # With no password, OpenSSL would wait for one on the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ChituError(
            f"Can't load the certificate {certificate} with the key in {key or 'the same file'}: "
            f"{error.strerror}. serve.ssl_certfile and serve.ssl_keyfile take a matching pair "
            "of PEM files, with no passphrase."
        ) from None
