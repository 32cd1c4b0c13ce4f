"""The `chitu` command."""

import argparse
import sys
from importlib import import_module

from chitu.config.command_line import add_version
from chitu.utils.processes import run_command

# Each is a function of that name, with _ for -, in this module.
COMMANDS = {
    "serve": "chitu.serve",
    "chat": "chitu.chat",
    "run-batch": "chitu.run_batch",
    "plan": "chitu.plan",
    "cluster": "chitu.cluster.__main__",
    "recipe": "chitu.recipe",
    "worker": "chitu.worker",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="chitu",
        description="Serve a model over HTTP, chat with one in the terminal, run a file of "
        "requests, or plan a model's memory; or serve from a cluster, a recipe file or "
        "environment variables.",
        epilog="`chitu COMMAND --help` tells more.",
    )
    parser.add_argument("command", choices=COMMANDS)
    add_version(parser)
    name = parser.parse_args(sys.argv[1:2]).command
    command = getattr(import_module(COMMANDS[name]), name.replace("-", "_"))
    run_command(command, sys.argv[2:], serves=name not in ("chat", "run-batch", "plan"))


if __name__ == "__main__":
    main()
