"""`python -m chitu.recipe` is `chitu recipe`."""

import sys

from chitu.cli import run

if __name__ == "__main__":
    run("recipe", sys.argv[1:])
