"""The settings by dotted key, and help for a name that is not one."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

from chitu.compat.flags import BY_NAME, name_of, settings_of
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
    """The key may be in the wrong section, have another engine's name, or be misspelt."""
    name = key.rpartition(".")[2]
    if name_of(name) in BY_NAME and not keys_ending_in(name) and not _settings_for(name):
        dashed = name_of(name).replace("_", "-")
        return ChituError(f"there is no setting {key}; did you mean the flag --{dashed}?")
    guesses = keys_ending_in(name) or _settings_for(name) or _alike(key, siblings)
    hint = f"did you mean {' or '.join(guesses)}?" if guesses else "`--cfg job` lists the settings"
    return ChituError(f"there is no setting {key}; {hint}")


def _settings_for(name: str) -> list[str]:
    flag = BY_NAME.get(name_of(name))
    return settings_of(flag.effect, *flag.choices.values())[:1] if flag else []


def _alike(key: str, siblings: Iterable[str]) -> list[str]:
    """A misspelt flag counts too, as the setting that the flag stands for."""
    name, keys = key.rpartition(".")[2], settings(Config())
    last_names = [each.rpartition(".")[2] for each in keys]
    found = closest(name, [*last_names, *BY_NAME])
    flagged = _settings_for(found[0]) if found and found[0] not in last_names else []
    return flagged or closest(key, [*siblings, *keys])


def closest(name: str, known: Iterable[str]) -> list[str]:
    """The known name that is most like this one, if any is."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    return [by_lower[match] for match in get_close_matches(name.lower(), by_lower, n=1)]
