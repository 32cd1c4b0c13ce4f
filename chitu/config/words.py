"""Tells a command line's words apart: the model, flags, settings, and the command's own options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields

from chitu.compat.flags import find, settings_of
from chitu.config.checkpoint import is_hub_id, is_there
from chitu.config.presets import preset_names
from chitu.config.schema import Config
from chitu.config.translation import Translation, is_flag, pop_flag, unknown_flag
from chitu.errors import ChituError

# A cluster's settings may start with a side.
SECTIONS = (*(field.name for field in fields(Config)), "prefill", "decode")


def take_flags(argv: Sequence[str], own: Mapping[str, bool]) -> tuple[Translation, list[str]]:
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
            rest = [word for word in rest if "=" not in word or key_of(word) not in replaced]
            if len(values) > 1 and _may_be_model(values[-1]):
                doubtful = spelling
        elif spelling[:2] in own and spelling[:3] != "-cc":  # as in -cjob
            rest.append(words.pop(0))
        else:
            raise unknown_flag(spelling, own)
    if doubtful and "models" not in translation.values and all(map(_names_no_model, rest)):
        raise ChituError(f"{doubtful} takes all the words after it, so put the model before it")
    return translation, rest


def take_model(words: Sequence[str], translation: Translation) -> list[str]:
    """The settings among the words. Any other word is the model, which joins the flags."""
    settings = [word for word in words if _is_setting(word)]
    if not (models := [word for word in words if word not in settings]):
        return settings
    settings = [word for word in settings if word != "models=auto"]
    models += [word.partition("=")[2] for word in settings if key_of(word) == "models"]
    models += filter(None, [translation.values.get("models")])
    if len(set(models)) > 1:
        raise ChituError(
            f"chitu runs one model at a time, and this names {' and '.join(models)}. "
            "Start a server for each model, and write a setting as key=value"
        )
    translation.values["models"] = models[0]
    return settings


def key_of(setting: str) -> str:
    return setting.partition("=")[0].lstrip("+")


def _is_setting(word: str) -> bool:
    """A folder's name may have an = in it, as in lr=0.1 or runs/lr=0.1."""
    key, equals, _ = word.partition("=")
    if not equals or "/" in key:
        return False
    return key_of(word).partition(".")[0] in SECTIONS or not is_there(word)


def _has_a_settings_name(word: str) -> bool:
    """An API key may have an = in it too, though only as padding at its end."""
    return re.match(r"\+*[A-Za-z_][\w.]*=[^=]", word) is not None or (
        "=" in word and key_of(word).partition(".")[0] in SECTIONS
    )


def _may_be_model(word: str) -> bool:
    return word in preset_names() or is_hub_id(word) or is_there(word)


def _names_no_model(word: str) -> bool:
    if is_flag(word):
        return not word.startswith(("--config-", "-cd", "-cn"))
    return not _may_be_model(word) and not key_of(word).startswith("models")
