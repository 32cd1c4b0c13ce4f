"""`python -m chitu.plan` is `chitu plan`."""

import sys

from chitu.cli import run

if __name__ == "__main__":
    run("plan", sys.argv[1:])
