"""Reads the arguments of the LLM class."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chitu.compat.flags import BY_NAME
from chitu.config.keys import keys_ending_in
from chitu.config.plain import plain
from chitu.config.translation import Translation
from chitu.errors import ChituError


def read_keywords(keywords: Mapping[str, Any]) -> tuple[Translation, list[tuple[str, Any]]]:
    """Those that are other engines' arguments, and the settings among them by their full keys."""
    translation, settings = Translation(), []
    for name, value in plain(keywords).items():
        if name == "dtype" and value is not None:
            value = str(value).removeprefix("torch.")
        if not _is_flag(name, value):
            settings.append((_full_key(name), value))
        elif value is not None:  # None is vLLM's way to leave an argument out
            translation.apply(name, *map(_word, value if isinstance(value, list) else [value]))
    return translation, settings


def _is_flag(name: str, value: Any) -> bool:
    """A name that is also a setting's is a flag only for the values that the table spells out."""
    if not (flag := BY_NAME.get(name)):
        return False
    if not keys_ending_in(name):
        return True
    if isinstance(value, list):
        return flag.takes == "values"
    return isinstance(value, str) and value.lower() in flag.choices


def _word(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # pandas writes 1 as 1.0
        return str(int(value))
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def _full_key(name: str) -> str:
    keys = keys_ending_in(name)
    keys = [key for key in keys if not key.startswith("dp_config.")] or keys  # it repeats names
    if len(keys) > 1 and name not in keys:
        raise ChituError(f"{name} is ambiguous; write {' or '.join(keys)}")
    return keys[0] if len(keys) == 1 else name
