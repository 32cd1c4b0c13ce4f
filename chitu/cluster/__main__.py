"""`python -m chitu.cluster` is `chitu cluster`."""

import sys

from chitu.cli.cluster import cluster
from chitu.utils.processes import run_command

if __name__ == "__main__":
    run_command(cluster, sys.argv[1:], serves=True)
