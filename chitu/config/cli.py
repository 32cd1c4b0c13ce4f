"""The command line that every entry point shares."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from chitu.config.presets import preset_names
from chitu.config.schema import MASKED_KEY, Config

EPILOG = """\
examples:
  %(prog)s models=SmolLM2-360M-Instruct infer.max_reqs=64
  %(prog)s models=auto models.ckpt_dir=<folder or Hub id>

presets:
  {presets}

Every setting is explained in {reference}"""


def parse_command_line(argv: Sequence[str] | None, prog: str, description: str) -> Config:
    """Exits after `--help` or `--cfg job`. None reads the process's own arguments."""
    arguments = parse_arguments(argv, prog, description)
    return compose_arguments(arguments, arguments.overrides)


def parse_arguments(
    argv: Sequence[str] | None, prog: str, description: str, *own: argparse.ArgumentParser
) -> argparse.Namespace:
    """`own` has a command's further options."""
    return _parser(prog, description, own).parse_intermixed_args(argv)


def compose_arguments(
    arguments: argparse.Namespace, overrides: Sequence[str], first: Mapping[str, Any] | None = None
) -> Config:
    from chitu.config.compose import compose_config  # after --help, which need not wait for Hydra

    config = compose_config(overrides, arguments.config_dir, arguments.config_name, first)
    if arguments.cfg:
        print(msgspec.yaml.encode(masked(config)).decode(), end="")
        raise SystemExit(0)
    return config


def masked(config: Config) -> Config:
    """For showing it."""
    keys = tuple(replace(each, key=MASKED_KEY) for each in config.serve.api_keys)
    return replace(config, serve=replace(config.serve, api_keys=keys))


def _parser(
    prog: str, description: str, own: Sequence[argparse.ArgumentParser]
) -> argparse.ArgumentParser:
    reference = Path(__file__).with_name("serve_config.yaml")
    parser = argparse.ArgumentParser(
        prog=prog,
        parents=own,
        description=description,
        epilog=EPILOG.format(
            presets="\n  ".join(preset_names()), reference=str(reference).replace("%", "%%")
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="settings to change")
    add("--cfg", "-c", choices=["job"], help="print every setting as YAML, and exit")
    add("--config-dir", "-cd", metavar="DIR", help="a folder with your own config file or presets")
    add("--config-name", "-cn", metavar="NAME", default=reference.stem, help="the file to load")
    return parser
