"""The files that tell a Prometheus server how to scrape this one."""

import hashlib
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml


def scrape_config(url: str, interval: float, key_file: Path | None) -> str:
    parts = urlsplit(url)
    job: dict[str, Any] = {
        "job_name": "chitu",
        "scrape_interval": f"{max(1, round(interval * 1000))}ms",
        "scheme": parts.scheme,
        "static_configs": [{"targets": [parts.netloc]}],
    }
    if parts.scheme == "https":
        # The target is this very machine, by an address that a certificate seldom names.
        job["tls_config"] = {"insecure_skip_verify": True}
    if key_file:
        job["authorization"] = {"credentials_file": str(key_file)}
    return yaml.safe_dump({"scrape_configs": [job]}, sort_keys=False)


def write_unless_users(path: Path, text: str) -> bool:
    """False if the user wrote or edited the file. A checksum in its first line tells."""
    if path.exists():
        heading, _, body = path.read_bytes().partition(b"\n")
        if heading != _heading(body):
            return False
    body = text.encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_heading(body) + b"\n" + body)
    return True


def write_secret(path: Path, secret: str) -> None:
    """The file is made anew, so that it is private from its first moment."""
    path.unlink(missing_ok=True)
    path.touch(0o600, exist_ok=False)
    path.write_text(secret, "utf-8")


def _heading(body: bytes) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:12]
    return f"# chitu rewrites this file at each start, until you edit it. ({checksum})".encode()
