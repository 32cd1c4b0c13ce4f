"""The config of a cluster's prefill or decode side, from a command line that is for both."""

import logging
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from chitu.config.cli import compose_arguments, masked
from chitu.config.schema import Config
from chitu.errors import ChituError

log = logging.getLogger(__name__)

SIDES = ("prefill", "decode")
ROUTER = "dp_config.router"
# What the router alone reads, and the exceptions to that.
ROUTERS_OWN = ("serve.", "metrics.prometheus_", f"{ROUTER}.")
WORKERS_TOO = ("serve.log_level", "serve.drain_timeout", f"{ROUTER}.pd_disaggregation.mooncake_")
# What launching replaces, and what chooses it instead.
REPLACED = {
    f"{ROUTER}.host": "the router listens on serve.host",
    f"{ROUTER}.port": "the router listens on serve.port",
    "dp_config.dp_size": "the command counts the workers",
} | dict.fromkeys(
    (
        *(f"{ROUTER}.{key}" for key in ("dp_addresses", "prefill_schedulers", "decode_schedulers")),
        *("dp_config.scheduler_base_host", "dp_config.dp_id"),
    ),
    "the command places the workers; `chitu serve` starts one where you say",
)


def check_overrides(overrides: Sequence[str]) -> None:
    """Speaks up for those that a launch would pass over."""
    for each in overrides:
        key = typed = each.partition("=")[0]
        if sided := typed.partition(".")[0] in SIDES:
            key = typed.partition(".")[2]
        if instead := REPLACED.get(key := key.lstrip("+")):
            log.warning("%s has no effect here: %s", typed, instead)
        elif sided and key.startswith(ROUTERS_OWN) and not key.startswith(WORKERS_TOO):
            raise ChituError(f"{typed} is for the whole cluster, not for one side: set {key}")


def compose_side(
    given: Namespace, side: str | None, first: Mapping[str, Any] | None = None
) -> Config:
    """The command line wins over `first`, and a side's own overrides over those for both."""
    both = [each for each in given.overrides if not side or each.partition(".")[0] not in SIDES]
    own = [each.removeprefix(f"{side}.") for each in given.overrides if each.startswith(f"{side}.")]
    quiet = Namespace(**vars(given) | {"cfg": None}) if side else given  # see print_sides
    # `enabled` says that dp_config is in use. Launching gives each process its own role.
    return compose_arguments(quiet, [*both, *own, "dp_config.enabled=true"], first)


def print_sides(prefill: Config, decode: Config) -> None:
    """What `--cfg job` prints for a split."""
    sides = {"prefill": masked(prefill), "decode": masked(decode)}
    print(msgspec.yaml.encode(sides).decode(), end="")
