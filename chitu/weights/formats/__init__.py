"""The published number formats. Each is a public subclass of QuantConfig in a file of this package,
and is registered by being there.

A checkpoint's config decides whether we accept it. Each matrix's format is then told from its own
tensors, because checkpoints mix formats and their lists of unquantised modules are not reliable.
"""

import pkgutil
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from typing import Any, ClassVar, TypeVar

import msgspec
import torch

from chitu.checkpoint.base import Checkpoint
from chitu.config.schema import Quant
from chitu.errors import ChituError
from chitu.ops.encoding import FLOATS, Encoded, Encoding
from chitu.weights.parameters import Shape
from chitu.weights.source import Source
from chitu.weights.tensors import Stored, StoredTensor, Tensors

T = TypeVar("T")
Fields = dict[str, Any]  # a quantization_config, without its nulls


@dataclass(frozen=True)
class StoredModule:
    """The tensors whose names start with `prefix`, and the matrix that they should make."""

    tensors: Tensors
    prefix: str
    outputs: int
    inputs: int

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(
        self, name: str, shape: Shape | None, dtypes: Collection[torch.dtype | str] = tuple(FLOATS)
    ) -> StoredTensor:
        return self.tensors.take(self.prefix + name, shape, dtypes)

    @property
    def weight_dtype(self) -> torch.dtype | str | None:
        return self.tensors.stored[self.prefix + "weight"].dtype if self.has("weight") else None

    def source(self, encoding: Encoding, read: Callable[[slice], Encoded]) -> Source:
        return Source((self.outputs, self.inputs), encoding, read)

    def repacked(self, encoding: Encoding, read: Callable[[slice, range], Encoded]) -> Source:
        """For codes that must be rearranged, which is done only for the inputs that are wanted."""
        shape, every = (self.outputs, self.inputs), range(self.inputs)
        return Source(shape, encoding, lambda rows: read(rows, every), read_within=read)

    def scattered(self, source: Source, name: str, scales: str) -> Source:
        """With the group of each input as the tensor `name` gives it, if there is one."""
        if not self.has(name):
            return source
        groups = self.take(name, (self.inputs,), [torch.int32, torch.int64]).read(...)
        # All 0 or all -1 is how some early tools wrote "in order".
        in_order = (0, -1, source.encoding.group_of(self.inputs))
        if any((groups == each).all() for each in in_order):
            return source
        if groups.min() < 0 or groups.max() >= source.encoding.groups(self.inputs):
            raise ChituError(f"{self.prefix}{name} names a group that {self.prefix}{scales} lacks")
        return replace(source, encoding=replace(source.encoding, scattered=tuple(groups.tolist())))


class ModulePatterns:
    """Whole names, and patterns that start with `re:`. A config may list thousands.

    Either they or the family may name a module as a vision-language model does.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = set(map(in_language_model, entries))
        try:
            self._patterns = [re.compile(e[3:]) for e in self._names if e.startswith("re:")]
        except re.error as error:
            raise ChituError(
                f"config.json's quantization_config has a bad pattern, {error.pattern!r}: {error}"
            ) from None

    def __contains__(self, module: str) -> bool:
        spellings = {module, in_language_model(module)}
        return not spellings.isdisjoint(self._names) or any(
            pattern.match(spelling) for pattern in self._patterns for spelling in spellings
        )


class QuantConfig(msgspec.Struct, frozen=True, dict=True):
    """A number format, with a checkpoint's settings for it. This class itself stands for floats."""

    title: ClassVar[str]  # for the list of the formats that chitu reads

    quant_method: str | None = None
    exclude: list[str] = []

    @staticmethod
    def of(config: dict[str, Any]) -> "QuantConfig":
        """The format that a config.json declares. Refuses one that chitu does not read, by name."""
        given = config.get("quantization_config") or config.get("compression_config")
        if not given and config.get("quantization"):
            raise unreadable("MLX's format, or another that `quantization` describes")
        try:
            fields = {k: v for k, v in msgspec.convert(given or {}, dict).items() if v is not None}
            if not fields:
                return QuantConfig()
            if config.get("expert_dtype"):
                fields["expert_dtype"] = config["expert_dtype"]
            if found := _first_accepted(lambda format_: format_.parse(fields)):
                return found
        except msgspec.ValidationError as error:
            raise ChituError(
                f"config.json's quantization_config is not supported: {error}"
            ) from None
        if "quant_method" not in fields:
            raise unreadable("a tool that gives no quant_method, as MLX does")
        algorithm = f" ({fields['quant_algo']})" if "quant_algo" in fields else ""
        raise unreadable(f"{fields['quant_method']}{algorithm}")

    @classmethod
    def parse(cls, fields: Fields) -> "QuantConfig | None":
        """None for another format's config. Raises `unreadable` for a setting that it lacks."""
        raise NotImplementedError

    @classmethod
    def is_implied(cls, fields: Fields) -> bool:
        """Whether tensors with these settings are read correctly without being given them."""
        return False

    @property
    def quant(self) -> Quant | None:
        """The nearest of the formats that chitu quantises to."""
        return None

    def matches(self, module: StoredModule) -> bool:
        """Whether this module's tensors are in this format."""
        return False

    def read(self, module: StoredModule) -> Source:
        """Takes all of the tensors of a module that matches, and checks their shapes."""
        raise NotImplementedError

    def imitate(self, name: str, floats: Source) -> Source:
        """A projection in its likely format: for sizing before a download, and for miniatures."""
        return floats

    def imitate_as(self, dtype: str, floats: Source) -> Source:
        """The same for any matrix, where the config lists each tensor's dtype."""
        return floats

    def review(self, stored: Stored) -> None:
        """Sees all tensors before any is read, to warn of what is costly or to refuse it."""

    def excludes(self, name: str) -> bool:
        return name.removesuffix(".weight") in self._excluded

    @cached_property
    def _excluded(self) -> ModulePatterns:
        return ModulePatterns(self.exclude)


def open_matrix(tensors: Tensors, name: str, shape: Shape, declared: QuantConfig) -> Source:
    """The declared format is tried first, then each of the others with its default settings."""
    module = StoredModule(tensors, name.removesuffix("weight"), shape[0], shape[1])
    for format_ in (declared, *(other(declared.quant_method) for other in _formats())):
        if format_.matches(module):
            return format_.read(module)
    weight = tensors.take(name, shape)
    assert isinstance(weight.dtype, torch.dtype)
    source = Source.of_floats((module.outputs, module.inputs), weight.dtype, weight.read)
    return replace(source, extent=weight.extent)


def check_format(checkpoint: Checkpoint) -> None:
    """From a checkpoint's small files alone, so that no weights are downloaded in vain."""
    if QuantConfig.of(checkpoint.config()).quant_method:
        return
    for name, fields in checkpoint.extra_quantization_configs().items():
        if not _is_implied(fields):
            raise ChituError(
                f"{checkpoint} has its {fields['quant_method']} settings in {name}: chitu reads "
                "them only from config.json's quantization_config, as transformers writes it"
            )


def require(fields: Fields, **allowed: list[Any]) -> None:
    """Each of these settings must be absent, or have one of these values."""
    for key, values in allowed.items():
        if fields.get(key) not in (None, *values):
            raise unreadable(f"{fields['quant_method']} and {key}={fields[key]}")


def wildcards(patterns: object) -> list[str]:
    """As entries of `exclude`. A module that one names takes those within it along."""
    names = msgspec.convert(patterns, list[str])
    either = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
    return [rf"re:({either})(\.|$)"] if either else []


def in_language_model(entry: str) -> str:
    """A vision-language model's name or pattern for a module, as its language model has it."""
    return re.sub(r"language_model\\?\.(?!\*)", "", entry)


def unreadable(what: str) -> ChituError:
    *titles, last = (format_.title for format_ in _formats())
    return ChituError(
        f"the checkpoint is quantised with {what}, which chitu does not read. It reads "
        f"{', '.join(titles)} and {last}. Use one of those, or the unquantised model with "
        "quant=int4 or quant=int8"
    )


def _is_implied(fields: Fields) -> bool:
    return bool(_first_accepted(lambda format_: format_.is_implied(fields)))


def _first_accepted(ask: Callable[[type[QuantConfig]], T]) -> T | None:
    """One tool may write several formats, so a refusal counts only if no other format accepts."""
    refusals = []
    for format_ in _formats():
        try:
            if answer := ask(format_):
                return answer
        except ChituError as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return None


@cache
def _formats() -> list[type[QuantConfig]]:
    modules = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    return [
        value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type)
        and issubclass(value, QuantConfig)
        and value.__module__ == module.__name__
        and not name.startswith("_")
    ]
