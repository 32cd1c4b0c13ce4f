"""The `chitu` command."""

import argparse
import sys

from chitu.chat import chat
from chitu.command import run_command
from chitu.plan import plan
from chitu.serve import serve


def main() -> None:
    commands = {"serve": serve, "chat": chat, "plan": plan}
    parser = argparse.ArgumentParser(
        prog="chitu",
        description="Serve a model over HTTP, chat with one in the terminal, or plan its memory.",
        epilog="`chitu COMMAND --help` tells more.",
    )
    parser.add_argument("command", choices=commands)
    run_command(commands[parser.parse_args(sys.argv[1:2]).command], sys.argv[2:])


if __name__ == "__main__":
    main()
