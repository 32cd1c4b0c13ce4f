"""Turns flags, fields and variables into settings, and says what it did not take as it stood."""

import json
import re
import shlex
from collections.abc import Callable
from typing import Any, TypeVar

from chitu.cluster.flags import FLAGS
from chitu.config.keys import closest
from chitu.config.schema import Config, InferConfig, SchedulerConfig
from chitu.errors import ChituError

T = TypeVar("T")
ON, OFF = ("true", "1", "yes"), ("false", "0", "no")


class Translation:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {"serve.port": 30000}
        self.notes: dict[str, None] = {}
        self._spellings: dict[str, str] = {}  # of what gave each value

    def apply(self, spelling: str, text: str) -> None:
        """`spelling` is as the user has it: --page-size, page_size or PAGE_SIZE."""
        if not (flag := FLAGS.get(name := _name(spelling))):
            guess = "".join(f"; did you mean {match}?" for match in closest(name, FLAGS))
            raise ChituError(f"{spelling} is not a flag that chitu knows{guess}")
        choice = text.strip().lower()
        if flag.takes == "nothing":
            choice = "true" if choice in ON else "false" if choice in OFF else choice
        if not (effect := flag.choices.get(choice, flag.effect)):
            raise ChituError(f"{spelling} takes {', '.join(flag.choices)}; not {text}")
        said = spelling if flag.takes == "nothing" else f"{spelling} {text}"
        if effect.verdict == "refused":
            raise ChituError(f"{said} is not supported: {effect.note}")
        if effect.verdict != "honoured":
            self.notes[f"{said} is {effect.verdict}: {effect.note}"] = None
        for key, value in effect.sets.items():
            if flag.takes == "values":
                value = re.findall(r"[^][,\s]+", text)
            elif isinstance(value, str):
                value = value.replace("{}", choice if choice in flag.choices else text)
            self.values[key], self._spellings[key] = value, spelling

    def apply_flags(self, line: str) -> None:
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise ChituError(f"can't split the flags {line}: {error}") from None
        while words:
            spelling, equals, joined = words.pop(0).partition("=")
            if not spelling.startswith("--"):
                raise ChituError(f"{spelling} is not a flag, and none before it takes it")
            flag, given = FLAGS.get(_name(spelling)), [joined] if equals else []
            most = {"nothing": 0, "a value": 1, "values": len(words)}[flag.takes] if flag else 0
            while words and len(given) < most and not words[0].startswith("--"):
                given.append(words.pop(0))
            if flag and flag.takes != "nothing" and not given:
                raise ChituError(f"{spelling} needs a value")
            self.apply(spelling, " ".join(given) if given else "true")

    def take(self, key: str, kind: Callable[[Any], T]) -> T | None:
        """One of the values that are no setting."""
        if key not in self.values:
            return None
        value = self.values.pop(key)
        try:
            return kind(value)
        except (ValueError, TypeError) as error:
            raise ChituError(f"{self._spellings[key]} can't be {value}: {error}") from None

    def compose(self, build: Callable[[dict[str, Any]], Config]) -> Config:
        """An error also names what the setting came from."""
        self._settle()
        for key in (key for key in self.values if key.startswith("@")):
            raise ChituError(f"{self._spellings[key]} can't be used here: see docs/formats.md")
        try:
            return build(self.values)
        except ChituError as error:
            named = [
                f"{key} is {name}" for key, name in self._spellings.items() if key in str(error)
            ]
            raise ChituError(f"{error} ({', '.join(named)})" if named else str(error)) from None

    def _settle(self) -> None:
        values = self.values
        if ranks := self.take("@ranks", positive):
            values["infer.dp_size" if self.take("@dp_attention", bool) else "infer.tp_size"] = ranks
        if (balance := self.take("@balance", str)) and values.get("infer.dp_size", 1) > 1:
            values["scheduler.dp_balance"] = balance
        elif balance:
            self.notes[f"{self._spellings['@balance']} has nothing to balance here"] = None
        if key := self.take("@api_key", str):
            values |= {"serve.api_keys": [{"key": key}], "serve.validate_api_key": True}
        if threads := self.take("@loader", _loader_threads):
            values["infer.load_threads"] = threads
        if (caution := self.take("@caution", float)) is not None:
            values["scheduler.conservativeness"] = caution * SchedulerConfig().conservativeness
        if most := self.take("@step_tokens", positive):
            chunk = values.get(key := "infer.prefill_chunk_size") and self.take(key, positive)
            values[key] = min(chunk or most, most)
        if slots := self.take("@slots", positive):
            running = min(self.take("infer.max_reqs", positive) or InferConfig().max_reqs, slots)
            values |= {"infer.max_reqs": running, "serve.max_queue": slots - running}


def positive(text: str | int) -> int:
    if not re.fullmatch(r"\s*0*[1-9]\d*\s*", str(text)):
        raise ValueError("it takes a whole number from 1 up")
    return int(text)


def _name(spelling: str) -> str:
    return spelling.removeprefix("--").replace("-", "_").lower()


def _loader_threads(text: str) -> int:
    options = json.loads(text.replace('\\"', '"'))  # recipes escape it for a second shell
    if unknown := set(dict(options)) - {"enable_multithread_load", "num_threads"}:
        raise ValueError(f"chitu does not know {', '.join(sorted(unknown))}")
    return positive(options.get("num_threads", 8)) if options.get("enable_multithread_load") else 1
