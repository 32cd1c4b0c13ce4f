"""Serving from a router and its workers: `chitu cluster`, and `chitu recipe`."""

import argparse
import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from chitu.cluster.launch import run_locally
from chitu.cluster.recipes import (
    INPUTS,
    MINIATURE_INPUTS,
    ROLES,
    ROUTER,
    RecipeInputs,
    find_entry,
    plan_node,
    translate,
)
from chitu.compat.command_line import compose_arguments, masked, parse_arguments
from chitu.config.compose import compose_config
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.utils.processes import setup_logging

log = logging.getLogger(__name__)

_CLUSTER_HELP = """\
A router and its workers on this machine. Give --replicas N, or --prefill X --decode Y.

Settings are for all of them. One that starts with `prefill.` or `decode.` is for that role alone.
"""
_RECIPE_HELP = """\
Runs an entry of a models.yaml as a prefill/decode cluster: chitu recipe FILE MODEL [KEY=VALUE].

Its inputs come from the environment, or from the options below. Settings win over the recipe, and
one that starts with `prefill.` or `decode.` is for that role alone.
"""

# Prefixes of the settings that only the router reads, and the exceptions that workers read too.
_ROUTER_KEYS = ("serve.", "metrics.prometheus_", f"{ROUTER}.")
_SHARED_KEYS = ("serve.log_level", "serve.drain_timeout", f"{ROUTER}.pd_disaggregation.mooncake_")
# Settings that these commands overwrite, and what decides each instead.
_REPLACED_KEYS = {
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


def cluster(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--replicas", type=int, metavar="N", help="workers that do everything")
    parser.add_argument("--prefill", type=int, metavar="X", help="workers that prefill")
    parser.add_argument("--decode", type=int, metavar="Y", help="workers that decode")
    args = parse_arguments(argv, "chitu cluster", _CLUSTER_HELP, parser)
    counts = [args.replicas, args.prefill, args.decode]
    named = [count is not None for count in counts]
    if named not in ([True, False, False], [False, True, True]):
        raise ChituError("give either --replicas N, or both --prefill X and --decode Y")
    if any(count < 1 for count in counts if count is not None):
        raise ChituError("--replicas, --prefill and --decode take 1 or more")
    _check_overrides(args.overrides)
    if balance := args.translation.take("@balance", str):
        args.translation.values["dp_config.router.load_balancer_algorithm"] = balance
    if args.replicas:
        config = _compose_role(args, None)
        run_locally(config, [config] * args.replicas)
        return
    prefill, decode = (_compose_role(args, role) for role in ROLES)
    if args.cfg:
        _print_roles(prefill, decode)
    else:
        run_locally(decode, [decode] * args.decode, [prefill] * args.prefill)


def recipe(argv: list[str]) -> None:
    args = _parse_recipe(argv)
    stated = dict(os.environ) | {n: v for n in INPUTS if (v := getattr(args, n)) is not None}
    if entry_name := args.translation.take("models", str):
        stated["MODEL_NAME"] = entry_name
    if not (model := stated.get("MODEL_NAME", "").strip()):
        raise ChituError("name the entry: chitu recipe FILE MODEL, or set MODEL_NAME")
    _check_overrides(args.overrides)

    debug = [each for each in args.overrides if each.lstrip("+").startswith("debug.miniature=")]
    miniature = compose_config(debug).debug.miniature
    defaults = dict(MINIATURE_INPUTS) if miniature else {}
    if model.startswith("DeepSeek-V4-Pro"):
        defaults["MORI_MAX_DISPATCH_TOKENS_DECODE"] = 64
    inputs = RecipeInputs(stated, defaults)
    entry = find_entry(args.file, model, agentic=bool(inputs.number("IS_AGENTIC")))
    settings = translate(entry, model, inputs, fake_routing=args.fake_routing, miniature=miniature)
    configs = {
        role: each.compose(partial(_compose_role, args, role)) for role, each in settings.items()
    }
    notes = list(settings["prefill"].notes | settings["decode"].notes)
    run_node = plan_node(configs["prefill"], configs["decode"], inputs)
    if args.cfg:
        _print_roles(**configs)
        return
    if args.dry_run:
        shown = {role: masked(config) for role, config in configs.items()} | {"translated": notes}
        print(msgspec.json.format(msgspec.json.encode(shown)).decode())
        return
    setup_logging(
        "node" if inputs.number("NODE_RANK") else "router", configs["decode"].serve.log_level
    )
    for note in notes:
        log.warning(note)  # recipes turn the log down to warnings, and this should be seen
    run_node()


def _parse_recipe(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="the recipes, of which MODEL is one"
    )
    parser.add_argument("--dry-run", action="store_true", help="print both roles' settings as JSON")
    parser.add_argument("--fake-routing", action="store_true", help="let it overrule the routers")
    for name, (_, meaning) in INPUTS.items():
        spellings = {f"--{name}": None, f"--{name.lower().replace('_', '-')}": None}
        parser.add_argument(*reversed(spellings), dest=name, metavar="X", help=meaning)
    return parse_arguments(argv, "chitu recipe", _RECIPE_HELP, parser)


def _check_overrides(overrides: Sequence[str]) -> None:
    """Warns of or refuses those that would have no effect."""
    for each in overrides:
        key = typed = each.partition("=")[0]
        if for_one_role := typed.partition(".")[0] in ROLES:
            key = typed.partition(".")[2]
        if instead := _REPLACED_KEYS.get(key := key.lstrip("+")):
            log.warning("%s has no effect here: %s", typed, instead)
        elif for_one_role and key.startswith(_ROUTER_KEYS) and not key.startswith(_SHARED_KEYS):
            raise ChituError(f"{typed} is for the whole cluster, not for one role: set {key}")


def _compose_role(
    args: argparse.Namespace, role: str | None, base: Mapping[str, Any] | None = None
) -> Config:
    """The command line wins over `base`, and a role's own overrides over those for both."""
    both = [each for each in args.overrides if not role or each.partition(".")[0] not in ROLES]
    own = [each.removeprefix(f"{role}.") for each in args.overrides if each.startswith(f"{role}.")]
    quiet = argparse.Namespace(**vars(args) | {"cfg": None}) if role else args  # see _print_roles
    # `enabled` says that dp_config is in use. Launching gives each process its own role.
    return compose_arguments(quiet, [*both, *own, "dp_config.enabled=true"], base)


def _print_roles(prefill: Config, decode: Config) -> None:
    """What `--cfg job` prints for a prefill/decode cluster."""
    roles = {"prefill": masked(prefill), "decode": masked(decode)}
    print(msgspec.yaml.encode(roles).decode(), end="")
