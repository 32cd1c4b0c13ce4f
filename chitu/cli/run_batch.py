"""Answer a file of requests in OpenAI's batch format, with no server. Run it again to resume."""

import argparse
import sys
from pathlib import Path

from chitu.compat.command_line import compose_models, parse_arguments, require_model
from chitu.utils.paths import expand_home
from chitu.utils.processes import setup_logging


def run_batch(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    add = parser.add_argument
    add("-i", "--input-file", type=Path, required=True, help="a request on each line")
    add("-o", "--output-file", type=Path, required=True, help="gets a result for each")
    args = parse_arguments(argv, "chitu run-batch", __doc__, parser, several=True)
    configs = compose_models(args)
    require_model(args, "chitu run-batch")
    setup_logging("batch", configs[0].serve.log_level)
    from chitu.server.batches.offline import run_file  # slow, and --help needs none of it

    target = expand_home(args.output_file)
    total, failed = run_file(configs, expand_home(args.input_file), target)
    print(f"{total - failed:,} answered and {failed:,} failed: see {target}", file=sys.stderr)
