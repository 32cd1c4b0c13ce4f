"""The check of a checkpoint's number format, by its folder."""

from pathlib import Path

from chitu.checkpoint import open_checkpoint
from chitu.weights.formats import QuantConfig, check_format

__all__ = ["QuantConfig", "check_readable"]


def check_readable(folder: Path) -> None:
    check_format(open_checkpoint(str(folder)))
