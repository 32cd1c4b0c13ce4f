"""The `chitu` command and its subcommands.

A subcommand imports what is slow only after it has parsed its arguments. That keeps `--help` quick,
and lets the engine load while the server's libraries are still being imported.
"""

import argparse
import sys
from importlib import import_module

from chitu.utils.processes import run_command

# Each command is the function of that name, with _ for -, in its module.
_COMMANDS = {
    "serve": "chitu.cli.serve",
    "chat": "chitu.cli.chat",
    "run-batch": "chitu.cli.run_batch",
    "plan": "chitu.cli.plan",
    "cluster": "chitu.cli.cluster",
    "recipe": "chitu.cli.cluster",
    "worker": "chitu.cli.serve",
}
_SERVERS = ("serve", "cluster", "recipe", "worker")


def main() -> None:
    words = sys.argv[1:2]
    run(words[0] if words and words[0] in _COMMANDS else _parse_command(words), sys.argv[2:])


def _parse_command(words: list[str]) -> str:
    """Prints the help, the version or an error. `serve` starts its engine without this import."""
    from chitu.compat.command_line import add_version

    parser = argparse.ArgumentParser(
        prog="chitu",
        description="Serve a model over HTTP, chat with one in the terminal, run a file of "
        "requests, or plan a model's memory; or serve from a cluster, a recipe file or "
        "environment variables.",
        epilog="`chitu COMMAND --help` tells more.",
    )
    parser.add_argument("command", choices=_COMMANDS)
    add_version(parser)
    return str(parser.parse_args(words).command)


def run(name: str, argv: list[str]) -> None:
    command = getattr(import_module(_COMMANDS[name]), name.replace("-", "_"))
    run_command(command, argv, serves=name in _SERVERS)
