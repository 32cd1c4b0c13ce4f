"""Saves a model cut, derived and quantised as these settings ask, for skip_preprocess=true.

The folder to make is given by --output FOLDER, or by PREPROCESS_AND_SAVE_DIR.
"""

import argparse
import os
import sys

from chitu.compat.command_line import parse_command_line
from chitu.errors import ChituError
from chitu.utils.paths import expand_home
from chitu.utils.processes import run_command, setup_logging


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--output", default=os.environ.get("PREPROCESS_AND_SAVE_DIR"))
    options, rest = parser.parse_known_args(argv)
    config = parse_command_line(rest, "preprocess_and_save.py", __doc__)
    if not options.output:
        raise ChituError("name the folder to make, with --output FOLDER")
    setup_logging("preprocess", config.serve.log_level)
    from chitu.cli.preprocess import preprocess  # slow, and --help needs none of it

    preprocess(config, expand_home(options.output).absolute())
    print(f"Saved. To serve it, add skip_preprocess=true models.ckpt_dir={options.output}")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
