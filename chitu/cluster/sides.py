"""The config of a cluster's prefill or decode side, from a command line that is for both."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from chitu.config.cli import compose_arguments
from chitu.config.schema import Config

SIDES = ("prefill", "decode")


def compose_side(
    given: Namespace, side: str | None, first: Mapping[str, Any] | None = None
) -> Config:
    """The command line wins over `first`, and a side's own overrides over those for both."""
    both = [each for each in given.overrides if not side or each.partition(".")[0] not in SIDES]
    own = [each.removeprefix(f"{side}.") for each in given.overrides if each.startswith(f"{side}.")]
    # `enabled` says that dp_config is in use. Launching gives each process its own role.
    return compose_arguments(given, [*both, *own, "dp_config.enabled=true"], first)
