"""A router and its workers on this machine. Give --replicas N, or --prefill X --decode Y.

Settings are for all of them. One that starts with `prefill.` or `decode.` is for that side alone.
"""

import argparse
import sys

from chitu.cluster.launch import run_locally
from chitu.cluster.recipes import SIDES, check_overrides, compose_side, print_sides
from chitu.config.command_line import parse_arguments
from chitu.errors import ChituError
from chitu.utils.processes import run_command


def cluster(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--replicas", type=int, metavar="N", help="workers that do everything")
    parser.add_argument("--prefill", type=int, metavar="X", help="workers that read prompts")
    parser.add_argument("--decode", type=int, metavar="Y", help="workers that generate")
    given = parse_arguments(argv, "chitu cluster", __doc__, parser)
    counts = [given.replicas, given.prefill, given.decode]
    named = [count is not None for count in counts]
    if named not in ([True, False, False], [False, True, True]):
        raise ChituError("give either --replicas N, or both --prefill X and --decode Y")
    if any(count < 1 for count in counts if count is not None):
        raise ChituError("--replicas, --prefill and --decode take 1 or more")
    check_overrides(given.overrides)
    if balance := given.translation.take("@balance", str):
        given.translation.values["dp_config.router.load_balancer_algorithm"] = balance
    if given.replicas:
        config = compose_side(given, None)
        run_locally(config, [config] * given.replicas)
        return
    prefill, decode = (compose_side(given, side) for side in SIDES)
    if given.cfg:
        print_sides(prefill, decode)
    else:
        run_locally(decode, [decode] * given.decode, [prefill] * given.prefill)


if __name__ == "__main__":
    run_command(cluster, sys.argv[1:], serves=True)
