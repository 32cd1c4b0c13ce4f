"""Turns flags, fields and variables into settings, and says what it did not take as it stood."""

import json
import logging
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from chitu.compat.flags import (
    BY_NAME,
    OFF,
    ON,
    Effect,
    find,
    lora_module,
    name_of,
    positive,
    settings_of,
)
from chitu.config.schema import (
    OPEN_LORA_SLOTS,
    Config,
    InferConfig,
    SchedulerConfig,
    UnknownSettingError,
    closest,
    keys_ending_in,
    settings,
)
from chitu.errors import ChituError

logger = logging.getLogger(__name__)

T = TypeVar("T")
# The quant_methods that a name suits, where that is not just itself.
METHODS = {
    "marlin": ("awq", "gptq"),
    "awq_marlin": ("awq",),
    "gptq_marlin": ("gptq",),
    "mxfp4": ("mxfp4", "quark"),
    "fp8": ("fp8", "modelopt"),
    "modelopt_fp4": ("modelopt",),
}
# What a name makes of float weights.
QUANTS = {name: name for name in ("fp8", "int8", "int4", "mxfp4")} | dict.fromkeys(
    ("awq", "gptq", "marlin", "awq_marlin", "gptq_marlin", "bitsandbytes"), "int4"
)
AFTER_COMPOSING = ("@quantization", "@expert_parallel", "@lora")


class Translation:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.notes: dict[str, None] = {}
        self._spellings: dict[str, str] = {}  # of what gave each value

    def apply(self, spelling: str, *words: str) -> Effect:
        """`spelling` is as the user has it: --page-size, page_size or PAGE_SIZE."""
        flag, negated = find(spelling)
        if not flag:
            raise unknown_flag(spelling)
        if not words and flag.takes != "nothing":
            raise ChituError(f"{spelling} needs a value")
        text = " ".join(words)
        choice = text.strip().lower()
        said = spelling if flag.secret or not words else f"{spelling} {text}"
        if flag.takes == "nothing" and (not words or choice in ON + OFF):
            choice = str((choice not in OFF) != negated).lower()
            said = said if text.strip().lower() in OFF else spelling
        if not (effect := flag.choices.get(choice, flag.effect)):
            taken = (name for name, each in flag.choices.items() if each.verdict != "refused")
            raise ChituError(f"{spelling} takes {', '.join(taken)}; not {text}")
        if effect.verdict == "refused":
            raise ChituError(f"{said} is not supported: {effect.note}")
        if effect.verdict != "honoured":
            self.notes[f"{said} is {effect.verdict}: {effect.note}"] = None
        try:
            if choice in flag.choices:
                given: Any = choice
            elif flag.takes == "values":
                given = [item for word in words for item in flag.read(word)]
            else:
                given = flag.read(text)
        except ValueError as error:
            shown = "that" if flag.secret else text
            raise ChituError(f"{spelling} can't be {shown}: {error}") from None
        for key, value in effect.sets.items():
            if isinstance(value, str) and "{}" in value:
                value = given if value == "{}" else value.format(given)
            self.values[key], self._spellings[key] = value, spelling
        return effect

    def apply_flags(self, line: str) -> None:
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise ChituError(f"can't split the flags {line}: {error}") from None
        while words:
            if not is_flag(words[0]):
                raise ChituError(f"{words[0]} is not a flag, and none before it takes it")
            self.apply(*pop_flag(words))

    def update(self, later: "Translation") -> None:
        self.values |= later.values
        self.notes |= later.notes
        self._spellings |= later._spellings

    def log_notes(self) -> None:
        """Each just once, though a cluster composes a config for each role."""
        for note in self.notes:
            logger.warning(note)
        self.notes.clear()

    def take(self, key: str, kind: Callable[[Any], T]) -> T | None:
        """Removes and returns a value, such as one whose key starts with @."""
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
        values = {key: value for key, value in self.values.items() if key not in AFTER_COMPOSING}
        for key in (key for key in values if key.startswith("@")):
            raise ChituError(f"{self._spellings[key]} can't be used here: see docs/formats.md")
        try:
            config = build(values)
        except UnknownSettingError as error:
            guess = _flag_guess(error.key.rpartition(".")[2])
            raise (UnknownSettingError(error.key, guess=guess) if guess else error) from None
        except ChituError as error:
            words = set(re.findall(r"\w+(?:\.\w+)*", str(error))) - {"models"}
            named = [f"{key} is {name}" for key, name in self._spellings.items() if key in words]
            raise ChituError(f"{error} ({', '.join(named)})" if named else str(error)) from None
        infer = config.infer
        if self.values.get("@expert_parallel") and infer.ep_size == 1:
            config = replace(config, infer=replace(infer, ep_size=infer.tp_size * infer.dp_size))
        has_adapters = config.serve.lora_modules or config.serve.lora_dir
        if self.values.get("@lora") and infer.max_loras == "auto" and not has_adapters:
            if config.dp_config.in_cluster:
                raise ChituError(f"{self._spellings['@lora']} is not supported in a cluster")
            config = replace(config, infer=replace(config.infer, max_loras=OPEN_LORA_SLOTS))
        return self._quantised(config) if "@quantization" in self.values else config

    def _set(self, key: str, value: Any, source: str) -> None:
        self.values[key] = value
        if source in self._spellings:
            self._spellings[key] = self._spellings[source]

    def _settle(self) -> None:
        self._settle_ranks()
        self._settle_batches()
        if names := self.take("@names", list):
            self._set("serve.served_model_name", names[0], "@names")
            if len(names) > 1:
                note = f"replies say {names[0]}, and a request may name any model"
                self.notes[f"{self._spellings['@names']} is translated: {note}"] = None
        if adapters := self.take("@adapters", list):
            if len(dict(adapters)) < len(adapters):
                raise ChituError(f"{self._spellings['@adapters']} has one name twice")
            self._set("serve.lora_modules", dict(adapters), "@adapters")
        for key, value in (self.take("@speculation", dict) or {}).items():
            self._set(key, value, "@speculation")
        if path := self.take("@draft_path", str):
            key = "draft_model" if self.values.get("infer.drafter") == "model" else "mtp_path"
            self._set(f"infer.{key}", path, "@draft_path")
        if (caution := self.take("@caution", float)) is not None:
            usual = SchedulerConfig().conservativeness
            self._set("scheduler.conservativeness", caution * usual, "@caution")

    def _settle_ranks(self) -> None:
        tp, dp = self.take("@ranks", positive), self.take("@replicas", positive)
        if self.take("@dp_attention", bool):  # SGLang then counts all the ranks as tensor-parallel
            dp = dp or tp
            if not tp or not dp or tp % dp:
                raise ChituError(
                    "DP attention needs --tensor-parallel-size, as a multiple of any "
                    "--data-parallel-size; or set infer.dp_size in place of all three"
                )
            tp = tp // dp if tp > dp else None
        if tp:
            self._set("infer.tp_size", tp, "@ranks")
        if dp:
            self._set("infer.dp_size", dp, "@replicas")
        if (balance := self.take("@balance", str)) and self.values.get("infer.dp_size", 1) > 1:
            self._set("scheduler.dp_balance", balance, "@balance")
        elif balance:
            self.notes[f"{self._spellings['@balance']} has nothing to balance here"] = None

    def _settle_batches(self) -> None:
        values, chunk_key = self.values, "infer.prefill_chunk_size"
        ranks = values.get("infer.dp_size", 1)
        if requests := self.take("@rank_requests", positive):
            self._set("infer.max_reqs", requests * ranks, "@rank_requests")
        if (tokens := self.take("@rank_tokens", positive)) and values.get(chunk_key, 1) is None:
            note = "has no effect while prompts are read whole"
            self.notes[f"{self._spellings['@rank_tokens']} {note}"] = None
        elif tokens:
            self._set(chunk_key, tokens * ranks, "@rank_tokens")
        if most := self.take("@step_tokens", positive):
            chunk = values.get(chunk_key) and self.take(chunk_key, positive)
            values[chunk_key] = min(chunk or most, most)
        if slots := self.take("@slots", positive):
            running = min(self.take("infer.max_reqs", positive) or InferConfig().total_slots, slots)
            values |= {"infer.max_reqs": running, "serve.max_queue": slots - running}

    def _quantised(self, config: Config) -> Config:
        """Other engines have one flag both to quantise floats and to say how weights are stored."""
        from chitu.checkpoint import architecture_at_hand  # slow for --help

        name = self.values["@quantization"]
        stored = (architecture_at_hand(config).get("quantization_config") or {}).get("quant_method")
        if not stored and name in QUANTS:
            quant: Any = config.quant or QUANTS[name]
            return replace(config, quant=quant)
        if stored not in METHODS.get(name, (name,)):
            raise ChituError(
                f"{self._spellings['@quantization']} is {name}, and the checkpoint is "
                f"{stored or 'not quantised'}: leave it out"
            )
        return config


def config_for(model: str | Path, **overrides: Any) -> Config:
    """The LLM class's arguments as a Config. `model` is a preset, a folder or a Hub id.

    An override is a dotted key, a section given as a dict, or a last name that only one key has:
    `**{"infer.max_reqs": 4}`, `infer={"max_reqs": 4}` and `max_reqs=4` are the same. So is
    vLLM's `max_num_seqs=4`, through the table of flags.
    """
    from chitu.config.compose import compose_keywords  # --help need not wait for Hydra

    translation, own = _read_keywords(overrides)
    if "models" in translation.values:
        raise ChituError("the model is named twice; give it as the first argument alone")
    config = translation.compose(lambda flags: compose_keywords(str(model), [*flags.items(), *own]))
    translation.log_notes()
    return config


def is_flag(word: str) -> bool:
    """A negative number is not a flag."""
    return re.match(r"--?[A-Za-z]", word) is not None


def pop_flag(words: list[str], ends_values: Callable[[str], bool] = lambda _: False) -> list[str]:
    """Takes the first word, a flag, and the values that go with it."""
    spelling, equals, joined = words.pop(0).partition("=")
    (flag, _), given = find(spelling), [joined] if equals else []
    if flag and flag.takes == "nothing":
        if not given and words and words[0].lower() in ("true", "false"):
            given.append(words.pop(0))
    elif flag:
        if not given and words and not words[0].startswith("--") and not _is_short(words[0]):
            given.append(words.pop(0))
        if flag.read is lora_module:  # its values look like settings
            ends_values = _is_no_adapter
        while flag.takes == "values" and words and not (is_flag(words[0]) or ends_values(words[0])):
            given.append(words.pop(0))
    return [spelling, *given]


def _is_no_adapter(word: str) -> bool:
    key = word.partition("=")[0].lstrip("+")
    is_setting = key == "models" or key in settings(Config())
    return is_setting or not ("=" in word or word.startswith("{"))


def _is_short(word: str) -> bool:
    return word.startswith("-") and word.partition("=")[0] in BY_NAME


def unknown_flag(spelling: str, others: Iterable[str] = ()) -> ChituError:
    """`others` are the command's own options."""
    name = name_of(spelling)
    whole, dot, _ = spelling.partition(".")
    if dot and find(whole)[0]:
        return ChituError(f"{spelling} is not supported: give {whole} one object in JSON")
    known = [each for each in BY_NAME if not each.startswith("-")]
    if spelling.startswith("-"):
        known = [*(f"--{each.replace('_', '-')}" for each in known), *others]
    guesses = [f"{key}=VALUE" for key in keys_ending_in(name)[:1]]
    guesses = guesses or closest(spelling.replace("_", "-") if is_flag(spelling) else name, known)
    hint = f"did you mean {guesses[0]}?" if guesses else "docs/formats.md lists them"
    return ChituError(f"{spelling} is not a flag that chitu knows; {hint}")


def _flag_guess(name: str) -> str:
    """What to write for an unknown setting whose last name is a flag's, or nearly so."""
    own = [key.rpartition(".")[2] for key in settings(Config())]
    exact = name_of(name) in BY_NAME
    found = [name_of(name)] if exact else closest(name, [*own, *BY_NAME])
    if name in own or not found or (not exact and found[0] in own):
        return ""
    flag = BY_NAME[name_of(found[0])]
    if keys := settings_of(flag.effect, *flag.choices.values()):
        return keys[0]
    return f"the flag --{found[0].replace('_', '-')}" if exact else ""


def plain(value: Any) -> Any:
    """Turns NumPy's, pandas' and torch's values into Python's, which can be checked and sent."""
    if type(value) in (str, int, float):
        return value
    if hasattr(value, "tolist"):  # their scalars have it too
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _read_keywords(keywords: Mapping[str, Any]) -> tuple[Translation, list[tuple[str, Any]]]:
    """Those that are other engines' arguments, and the settings among them by their full keys."""
    translation, own = Translation(), []
    for name, value in plain(keywords).items():
        if name == "dtype" and value is not None:
            value = str(value).removeprefix("torch.")
        if not _means_flag(name, value):
            own.append((_full_key(name), value))
        elif value is not None:  # None is vLLM's way to leave an argument out
            translation.apply(name, *map(_word, value if isinstance(value, list) else [value]))
    return translation, own


def _means_flag(name: str, value: Any) -> bool:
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
