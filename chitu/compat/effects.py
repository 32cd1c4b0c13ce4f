"""What a row of the table of flags can say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["honoured", "translated", "always so", "refused"]


@dataclass(frozen=True)
class Effect:
    verdict: Verdict
    sets: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Flag:
    effect: Effect | None = None  # of any value that is not among the choices
    choices: Mapping[str, Effect] = field(default_factory=dict)
    takes: Literal["a value", "values", "nothing"] = "a value"
    variable: bool = False  # a worker reads it from its environment
    # From one word to the value, or to a list where it takes values. May raise ValueError.
    read: Callable[[str], Any] = str
    secret: bool = False  # its value stays out of messages


def sets(key: str, value: Any = "{}", note: str = "") -> Effect:
    return Effect("honoured", {key: value}, note)


def becomes(settings: Mapping[str, Any], note: str) -> Effect:
    return Effect("translated", settings, note)


def always(note: str) -> Effect:
    return Effect("always so", note=note)


def refused(note: str) -> Effect:
    return Effect("refused", note=note)


def switch(effect: Effect, off: Effect | None = None, *, variable: bool = False) -> Flag:
    choices = {"true": effect, "false": off or Effect("honoured")}
    return Flag(choices=choices, takes="nothing", variable=variable)


def boolean(key: str, *, on: Any = True, off: Any = False) -> Flag:
    return switch(sets(key, on), sets(key, off))


def toggle(effect: Effect, off: Effect | None = None) -> Flag:
    return switch(effect, off, variable=True)


def variable(effect: Effect | None = None, **choices: Effect) -> Flag:
    return Flag(effect, choices, variable=True)


def each(effect: Effect, *values: str) -> dict[str, Effect]:
    return dict.fromkeys(values, effect)
