"""Runs an entry of a models.yaml as a prefill/decode cluster: chitu recipe FILE MODEL [KEY=VALUE].

Its inputs come from the environment, or from the options below. Settings win over the recipe, and
one that starts with `prefill.` or `decode.` is for that side alone.
"""

import argparse
import logging
import os
import sys
from functools import partial
from pathlib import Path

import msgspec

from chitu.cluster.recipes import (
    INPUTS,
    TOY_RANKS,
    Inputs,
    check_overrides,
    compose_side,
    find_entry,
    plan_node,
    print_sides,
    translate,
)
from chitu.config.command_line import masked, parse_arguments
from chitu.config.compose import compose_config
from chitu.errors import ChituError
from chitu.utils.logs import setup_logging
from chitu.utils.processes import run_command

log = logging.getLogger("chitu.recipe")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="the recipes, of which MODEL is one"
    )
    parser.add_argument("--dry-run", action="store_true", help="print both sides' settings as JSON")
    parser.add_argument("--fake-routing", action="store_true", help="let it overrule the routers")
    for name, (_, meaning) in INPUTS.items():
        spellings = {f"--{name}": None, f"--{name.lower().replace('_', '-')}": None}
        parser.add_argument(*reversed(spellings), dest=name, metavar="X", help=meaning)
    return parse_arguments(argv, "chitu recipe", __doc__, parser)


def recipe(argv: list[str]) -> None:
    given = _parse(argv)
    stated = dict(os.environ) | {n: v for n in INPUTS if (v := getattr(given, n)) is not None}
    if entry_name := given.translation.take("models", str):
        stated["MODEL_NAME"] = entry_name
    if not (model := stated.get("MODEL_NAME", "").strip()):
        raise ChituError("name the entry: chitu recipe FILE MODEL, or set MODEL_NAME")
    check_overrides(given.overrides)

    debug = [each for each in given.overrides if each.lstrip("+").startswith("debug.miniature=")]
    miniature = compose_config(debug).debug.miniature
    defaults = dict(TOY_RANKS) if miniature else {}
    if model.startswith("DeepSeek-V4-Pro"):
        defaults["MORI_MAX_DISPATCH_TOKENS_DECODE"] = 64
    inputs = Inputs(stated, defaults)
    entry = find_entry(given.file, model, agentic=bool(inputs.number("IS_AGENTIC")))
    sides = translate(entry, model, inputs, fake_routing=given.fake_routing, miniature=miniature)
    configs = {
        name: side.compose(partial(compose_side, given, name)) for name, side in sides.items()
    }
    notes = list(sides["prefill"].notes | sides["decode"].notes)
    run_node = plan_node(configs["prefill"], configs["decode"], inputs)
    if given.cfg:
        print_sides(**configs)
        return
    if given.dry_run:
        shown = {side: masked(config) for side, config in configs.items()} | {"translated": notes}
        print(msgspec.json.format(msgspec.json.encode(shown)).decode())
        return
    setup_logging(
        "node" if inputs.number("NODE_RANK") else "router", configs["decode"].serve.log_level
    )
    for note in notes:
        log.warning(note)  # recipes turn the log down to warnings, and this should be seen
    run_node()


if __name__ == "__main__":
    run_command(recipe, sys.argv[1:], serves=True)
