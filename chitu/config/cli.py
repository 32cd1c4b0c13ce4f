"""The command line that every entry point shares."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import msgspec

from chitu.config.presets import preset_names
from chitu.config.schema import Config

EPILOG = """\
examples:
  %(prog)s models=SmolLM2-360M-Instruct infer.max_reqs=64
  %(prog)s models=auto models.ckpt_dir=<folder or Hub id>

presets:
  {presets}

Every setting is explained in {reference}"""


def parse_command_line(argv: Sequence[str] | None, prog: str, description: str) -> Config:
    """Exits after `--help` or `--cfg job`. None reads the process's own arguments."""
    arguments = _parser(prog, description).parse_intermixed_args(argv)

    from chitu.config.compose import compose_config  # after --help, which need not wait for Hydra

    config = compose_config(arguments.overrides, arguments.config_dir, arguments.config_name)
    if arguments.cfg:
        print(msgspec.yaml.encode(config).decode(), end="")
        raise SystemExit(0)
    return config


def _parser(prog: str, description: str) -> argparse.ArgumentParser:
    reference = Path(__file__).with_name("serve_config.yaml")
    parser = argparse.ArgumentParser(
        prog=prog,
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
