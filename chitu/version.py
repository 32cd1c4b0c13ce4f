"""`--version`."""

import argparse
from typing import Any


def add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=_Print, nargs=0, help="print chitu's version, and exit")


def version() -> str:
    from importlib import metadata  # slow, and few starts need it

    try:
        return metadata.version("chitu")
    except metadata.PackageNotFoundError:  # a clone that was never installed
        return "unknown"


class _Print(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"chitu {version()}")
        parser.exit()
