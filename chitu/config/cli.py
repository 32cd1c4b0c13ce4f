"""The command line that every entry point shares."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from chitu.config.presets import preset_names
from chitu.config.schema import MASKED_KEY, Config
from chitu.config.words import key_of, take_flags, take_model
from chitu.errors import ChituError
from chitu.version import add_version

EPILOG = """\
examples:
  %(prog)s SmolLM2-360M-Instruct infer.max_reqs=64
  %(prog)s HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 4096

vLLM's and SGLang's flags work too, and docs/formats.md has them all. Among them:
  --model, --served-model-name, --host, --port, --api-key, --max-model-len, --max-num-seqs,
  --gpu-memory-utilization, --dtype, --quantization, --tensor-parallel-size, --seed

presets:
  {presets}

Every setting is explained in {reference}"""

NO_MODEL = """\
name a model: a preset, a folder or a Hub id. For example:
  {prog} SmolLM2-360M-Instruct
  {prog} Qwen/Qwen3-0.6B --port 8000
  {prog} ./my-checkpoint
`{prog} --help` lists the presets, and `chitu plan MODEL` says whether a model fits."""


def parse_command_line(argv: Sequence[str] | None, prog: str, description: str) -> Config:
    """Exits after `--help` or `--cfg job`. None reads the process's own arguments."""
    arguments = parse_arguments(argv, prog, description)
    return compose_arguments(arguments, arguments.overrides)


def parse_arguments(
    argv: Sequence[str] | None, prog: str, description: str, *own: argparse.ArgumentParser
) -> argparse.Namespace:
    """`own` has a command's further options. In the result, `overrides` has the key=value words,
    and `translation` the flags and the model.
    """
    parser, words = _parser(prog, description, own), sys.argv[1:] if argv is None else argv
    if asked := [word for word in words if word in ("-h", "--help", "--version")]:
        parser.parse_args(asked)  # whatever is wrong with the rest
    # argparse has no public way to list a parser's options.
    options = {name: action.nargs != 0 for name, action in parser._option_string_actions.items()}
    translation, rest = take_flags(words, options)
    arguments = parser.parse_intermixed_args(rest)
    arguments.overrides = take_model(arguments.overrides, translation)
    arguments.translation = translation
    return arguments


def compose_arguments(
    arguments: argparse.Namespace, overrides: Sequence[str], first: Mapping[str, Any] | None = None
) -> Config:
    """The command line wins over `first`."""
    from chitu.config.compose import compose_config  # after --help, which need not wait for Hydra

    def build(flags: Mapping[str, Any]) -> Config:
        values = {**(first or {}), **flags}
        return compose_config(overrides, arguments.config_dir, arguments.config_name, values)

    config: Config = arguments.translation.compose(build)
    arguments.translation.log_notes()
    print_if_asked(arguments, config)
    return config


def print_if_asked(arguments: argparse.Namespace, config: Config) -> None:
    if arguments.cfg:
        print(msgspec.yaml.encode(masked(config)).decode(), end="")
        raise SystemExit(0)


def require_model(arguments: argparse.Namespace, prog: str) -> None:
    """For a command that should not download the default model unasked. Call it after composing,
    which has checked the config file.
    """
    from chitu.config.compose import file_names_model

    keys = {*arguments.translation.values, *map(key_of, arguments.overrides)}
    named = keys & {"models", "models.ckpt_dir", "models.source"}
    if not named and not file_names_model(arguments.config_dir, arguments.config_name):
        raise ChituError(NO_MODEL.format(prog=prog))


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
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "overrides",
        nargs="*",
        metavar="MODEL KEY=VALUE",
        help="a preset, a folder or a Hub id; and settings to change",
    )
    add("--cfg", "-c", choices=["job"], help="print every setting as YAML, and exit")
    add("--config-dir", "-cd", metavar="DIR", help="a folder with your own config file or presets")
    add("--config-name", "-cn", metavar="NAME", default=reference.stem, help="the file to load")
    add_version(parser)
    return parser
