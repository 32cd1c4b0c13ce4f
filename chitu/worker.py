"""`python -m chitu.worker` is `chitu worker`."""

import sys

from chitu.cli import run

if __name__ == "__main__":
    run("worker", sys.argv[1:])
