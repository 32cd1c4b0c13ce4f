"""The `chitu` command."""

import argparse
import sys
from importlib import import_module

from chitu.command import run_command

# Each is a function of that name, in this module.
COMMANDS = {
    "serve": "chitu.serve",
    "chat": "chitu.chat",
    "plan": "chitu.plan",
    "cluster": "chitu.cluster.__main__",
    "recipe": "chitu.recipe",
    "worker": "chitu.worker",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="chitu",
        description="Serve a model over HTTP, chat with one in the terminal, or plan its memory; "
        "or serve from a cluster, a recipe file or environment variables.",
        epilog="`chitu COMMAND --help` tells more.",
    )
    parser.add_argument("command", choices=COMMANDS)
    name = parser.parse_args(sys.argv[1:2]).command
    command = getattr(import_module(COMMANDS[name]), name)
    run_command(command, sys.argv[2:], serves=name not in ("chat", "plan"))


if __name__ == "__main__":
    main()
