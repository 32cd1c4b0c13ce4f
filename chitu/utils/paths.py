"""Paths as users type them."""

from pathlib import Path

from chitu.errors import ChituError


def expand_home(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ChituError(
            f"{path} names a home folder that does not exist. Your own is ~/, with the slash"
        ) from None
