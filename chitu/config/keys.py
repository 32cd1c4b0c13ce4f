"""The settings by dotted key, and help for a name that is not one."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

from chitu.config.schema import Config
from chitu.errors import ChituError


class Setting(NamedTuple):
    type: Any
    value: Any


def settings(config: Config) -> dict[str, Setting]:
    """Every leaf of the tree. A list is one leaf."""
    return dict(_leaves(config, ""))


def _leaves(section: Any, prefix: str) -> Iterator[tuple[str, Setting]]:
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value):
            yield from _leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, Setting(field.type, value)


def keys_ending_in(name: str) -> list[str]:
    return [key for key in settings(Config()) if f".{key}".endswith(f".{name}")]


def unknown_key(key: str, siblings: Iterable[str]) -> ChituError:
    """The key may be misspelt, or be in the wrong section."""
    name = key.rpartition(".")[2]
    guesses = keys_ending_in(name) or closest(key, [*siblings, *settings(Config())])
    hint = f"did you mean {' or '.join(guesses)}?" if guesses else "`--cfg job` lists the settings"
    return ChituError(f"there is no setting {key}; {hint}")


def closest(name: str, known: Iterable[str]) -> list[str]:
    """The known name that is most like this one, if any is."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    return [by_lower[match] for match in get_close_matches(name.lower(), by_lower, n=1)]
