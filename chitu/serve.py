"""`python -m chitu.serve` is `chitu serve`, except that it has a default model."""

import sys
from functools import partial

from chitu.cli.serve import serve
from chitu.utils.processes import run_command

if __name__ == "__main__":
    run_command(partial(serve, needs_model=False), sys.argv[1:], serves=True)
