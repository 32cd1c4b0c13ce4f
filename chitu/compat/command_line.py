"""The command line that every entry point shares."""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import msgspec

from chitu.compat.flags import find, settings_of
from chitu.compat.translation import Translation, is_flag, pop_flag, unknown_flag
from chitu.config.rules import check_together
from chitu.config.schema import MASKED_KEY, Config, ListedModel
from chitu.config.sources import BUILT_IN, is_gguf, is_hub_id, is_there, preset_names
from chitu.errors import ChituError

# A cluster's settings may start with a role.
_SECTIONS = (*(field.name for field in fields(Config)), "prefill", "decode")

_EPILOG = """\
examples:
  %(prog)s SmolLM2-360M-Instruct infer.max_reqs=64
  %(prog)s HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 4096

vLLM's and SGLang's flags work too, and docs/formats.md has them all. Among them:
  --model, --served-model-name, --host, --port, --api-key, --max-model-len, --max-num-seqs,
  --gpu-memory-utilization, --dtype, --quantization, --tensor-parallel-size, --seed

presets:
  {presets}

Every setting is explained in {reference}"""

_NO_MODEL = """\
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
    argv: Sequence[str] | None,
    prog: str,
    description: str,
    *own: argparse.ArgumentParser,
    several: bool = False,
) -> argparse.Namespace:
    """`own` has a command's further options. In the result, `overrides` has the key=value words,
    and `translation` the flags and the model. Where `several` are named, `models` has them.
    """
    parser, words = _parser(prog, description, own), sys.argv[1:] if argv is None else argv
    if asked := [word for word in words if word in ("-h", "--help", "--version")]:
        parser.parse_args(asked)  # whatever is wrong with the rest
    # argparse has no public way to list a parser's options.
    options = {name: action.nargs != 0 for name, action in parser._option_string_actions.items()}
    translation, rest = _take_flags(words, options)
    arguments = parser.parse_intermixed_args(rest)
    arguments.overrides, arguments.models = _take_models(arguments.overrides, translation)
    if arguments.models and not several:
        raise ChituError(
            f"this runs one model at a time, and it is given {' and '.join(arguments.models)}. "
            "Only `chitu serve` and `chitu run-batch` take several. Write a setting as key=value"
        )
    arguments.translation = translation
    return arguments


def compose_arguments(
    arguments: argparse.Namespace, overrides: Sequence[str], first: Mapping[str, Any] | None = None
) -> Config:
    """The command line wins over `first`."""
    config = _compose(arguments, arguments.translation, overrides, first)
    if config.serve.models:
        raise ChituError("only `chitu serve` and `chitu run-batch` take serve.models")
    arguments.translation.log_notes()
    print_if_asked(arguments, config)
    return config


def compose_models(arguments: argparse.Namespace) -> list[Config]:
    """A config for each model that the command line or serve.models names."""
    translation, configs = arguments.translation, []
    listed = [ListedModel(model=model) for model in arguments.models]
    if listed:  # the flags wait for a model, as some are checked against its checkpoint
        common = _compose(arguments, Translation(), arguments.overrides)
    else:
        common = _compose(arguments, translation, arguments.overrides)
    is_named = (
        listed or "models" in translation.values or "models" in map(_key_of, arguments.overrides)
    )
    if (common.serve.models and is_named) or (
        (listed or common.serve.models) and common.models.ckpt_dir
    ):
        raise ChituError("name the models in one way: on the command line, or in serve.models")
    has_tokenizer = common.models.tokenizer_path or "models.tokenizer_path" in translation.values
    if has_tokenizer and len(listed or common.serve.models) > 1:
        raise ChituError("a tokenizer belongs to one model: set it in its entry of serve.models")
    for index, each in enumerate(listed or common.serve.models):
        own = [f"models={each.model}", "serve.models=[]"]
        own += [f"serve.served_model_name={each.name}"] if each.name else []
        if index:  # adapters that are named for all are the first model's
            translation.values.pop("@lora", None)
            own += ["serve.lora_modules=null", "serve.lora_dir=null", "infer.max_loras=auto"]
        configs.append(
            _compose(arguments, translation, [*arguments.overrides, *own, *each.settings])
        )
    if len(configs) > 1:
        check_together(configs)
    arguments.models = listed or common.serve.models
    translation.log_notes()
    print_if_asked(arguments, *configs or [common])
    return configs or [common]


def _compose(
    arguments: argparse.Namespace,
    translation: Translation,
    overrides: Sequence[str],
    first: Mapping[str, Any] | None = None,
) -> Config:
    from chitu.config.compose import compose_config  # after --help, which need not wait for Hydra

    def build(flags: Mapping[str, Any]) -> Config:
        values = {**(first or {}), **flags}
        return compose_config(overrides, arguments.config_dir, arguments.config_name, values)

    return translation.compose(build)


def print_if_asked(arguments: argparse.Namespace, *configs: Config) -> None:
    if arguments.cfg:
        print("---\n".join(msgspec.yaml.encode(masked(each)).decode() for each in configs), end="")
        raise SystemExit(0)


def require_model(arguments: argparse.Namespace, prog: str) -> None:
    """For a command that should not download the default model unasked. Call it after composing,
    which has checked the config file.
    """
    from chitu.config.compose import file_names_model

    keys = {*arguments.translation.values, *map(_key_of, arguments.overrides)}
    named = arguments.models or keys & {"models", "models.ckpt_dir", "models.source"}
    if not named and not file_names_model(arguments.config_dir, arguments.config_name):
        raise ChituError(_NO_MODEL.format(prog=prog))


def masked(config: Config) -> Config:
    """With its API keys hidden, so that it can be shown."""
    keys = tuple(replace(each, key=MASKED_KEY) for each in config.serve.api_keys)
    return replace(config, serve=replace(config.serve, api_keys=keys))


def _parser(
    prog: str, description: str, own: Sequence[argparse.ArgumentParser]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        parents=own,
        description=description,
        epilog=_EPILOG.format(
            presets="\n  ".join(preset_names()), reference=str(BUILT_IN).replace("%", "%%")
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "overrides",
        nargs="*",
        metavar="MODEL KEY=VALUE",
        help="a preset, a folder, a Hub id or a GGUF model; and settings to change",
    )
    add("--cfg", "-c", choices=["job"], help="print every setting as YAML, and exit")
    add("--config-dir", "-cd", metavar="DIR", help="a folder with your own config file or presets")
    add("--config-name", "-cn", metavar="NAME", default=BUILT_IN.stem, help="the file to load")
    add_version(parser)
    return parser


def add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, help="print chitu's version, and exit"
    )


def version() -> str:
    from importlib import metadata  # slow, and few starts need it

    try:
        return metadata.version("chitu")
    except metadata.PackageNotFoundError:  # a clone that was never installed
        return "unknown"


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"chitu {version()}")
        parser.exit()


def _take_flags(argv: Sequence[str], own: Mapping[str, bool]) -> tuple[Translation, list[str]]:
    """The table's flags, and the other words. `own` has the options that win over the table, and
    whether each takes a value.
    """
    translation, words = Translation(), list(argv)
    rest: list[str] = []
    doubtful = None
    while words:
        spelling, equals, _ = words[0].partition("=")
        if words[0] == "--":
            rest += words
            break
        if spelling in own:
            count = 2 if own[spelling] and not equals else 1
            rest, words = rest + words[:count], words[count:]
        elif not is_flag(spelling):
            rest.append(words.pop(0))
        elif find(spelling)[0]:
            _, *values = pop_flag(words, _has_a_settings_name)
            replaced = settings_of(translation.apply(spelling, *values))  # the later one wins
            rest = [word for word in rest if "=" not in word or _key_of(word) not in replaced]
            if len(values) > 1 and _may_be_model(values[-1]):
                doubtful = spelling
        elif spelling[:2] in own and spelling[:3] != "-cc":  # as in -cjob
            rest.append(words.pop(0))
        else:
            raise unknown_flag(spelling, own)
    if doubtful and "models" not in translation.values and all(map(_names_no_model, rest)):
        raise ChituError(f"{doubtful} takes all the words after it, so put the model before it")
    return translation, rest


def _take_models(words: Sequence[str], translation: Translation) -> tuple[list[str], list[str]]:
    """The settings among the words, and the models if there are several. One joins the flags."""
    settings = [word for word in words if _is_setting(word)]
    if not (models := [word for word in words if word not in settings]):
        return settings, []
    settings = [word for word in settings if word != "models=auto"]
    models += [word.partition("=")[2] for word in settings if _key_of(word) == "models"]
    models += filter(None, [translation.values.pop("models", None)])
    if len(models := list(dict.fromkeys(models))) > 1:
        return [word for word in settings if _key_of(word) != "models"], models
    translation.values["models"] = models[0]
    return settings, []


def _key_of(setting: str) -> str:
    return setting.partition("=")[0].lstrip("+")


def _is_setting(word: str) -> bool:
    """A folder's name may have an = in it, as in lr=0.1 or runs/lr=0.1."""
    key, equals, _ = word.partition("=")
    if not equals or "/" in key:
        return False
    return _key_of(word).partition(".")[0] in _SECTIONS or not is_there(word)


def _has_a_settings_name(word: str) -> bool:
    """An API key may have an = in it too, though only as padding at its end."""
    return re.match(r"\+*[A-Za-z_][\w.]*=[^=]", word) is not None or (
        "=" in word and _key_of(word).partition(".")[0] in _SECTIONS
    )


def _may_be_model(word: str) -> bool:
    return word in preset_names() or is_hub_id(word) or is_there(word) or is_gguf(word)


def _names_no_model(word: str) -> bool:
    if is_flag(word):
        return not word.startswith(("--config-", "-cd", "-cn"))
    return not _may_be_model(word) and not _key_of(word).startswith("models")
