"""Finds the family of a config.json's model_type, among the modules of this package."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib import import_module
from os.path import commonprefix
from pkgutil import iter_modules
from typing import Any, TypeVar

import msgspec

from chitu import models
from chitu.checkpoint.base import RawTensor
from chitu.errors import ChituError
from chitu.layers.attention import Attention
from chitu.models.architecture import Architecture, Json
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext, Builder
from chitu.weights.tensors import as_torch

A = TypeVar("A", bound=Architecture)


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    architecture: type[Architecture]
    build: Callable[[Any, Builder], Decoder]
    gguf: tuple[str, ...]  # what general.architecture may be in its GGUF files


def family(
    architecture: type[A], *model_types: str, gguf: str | tuple[str, ...] = ()
) -> Callable[[Callable[[A, Builder], Decoder]], Family]:
    """Decorates the function that builds these model types from their parsed config.json."""
    in_gguf = (gguf,) if isinstance(gguf, str) else gguf
    return lambda build: Family(model_types, architecture, build, in_gguf)


def families() -> dict[str, Family]:
    """By model_type."""
    return {
        model_type: value
        for module in iter_modules(models.__path__, f"{models.__name__}.")
        for value in vars(import_module(module.name)).values()
        if isinstance(value, Family)
        for model_type in value.model_types
    }


def build_model(architecture: Json, context: BuildContext) -> Decoder:
    """The model that a config.json describes, with its weights declared but not yet loaded."""
    found = find_family(architecture, context.settings.models.type)
    try:
        config = found.architecture.parse(architecture)
    except msgspec.ValidationError as error:
        source = "the GGUF file" if "gguf" in architecture else "config.json"
        raise ChituError(f"{source} is not supported: {error}") from None
    if architecture.get("miniature"):
        config = config.miniature()
    decoder = found.build(config, Builder(config, context))
    if decoder.pooler and not all(isinstance(mixer, Attention) for mixer in decoder.mixers):
        raise ChituError(
            f"a model of the type {found.model_types[0]} can't embed or score, as not all of its "
            "layers have plain attention"
        )
    if "gguf" not in architecture:
        return decoder
    listed = {
        name: RawTensor(tuple(shape), dtype, lambda: memoryview(b""))
        for name, (dtype, *shape) in architecture["gguf_tensors"].items()
    }
    for name, tensor in config.adapt_gguf(as_torch(listed)).items():
        if ".attn_qkv." in name:
            raise ChituError("the GGUF file has fused q, k and v: convert it without --fuse-qkv")
        decoder.parameters.dtypes[name] = str(tensor.dtype)
    return replace(decoder, adapt=config.adapt_gguf)


def find_family(architecture: Json, model_type: str | None = None) -> Family:
    """`model_type` is the setting, which overrides the architecture's."""
    known = families()
    if not model_type and "gguf" in architecture:
        return _gguf_family(architecture, known)
    if not (name := model_type or architecture.get("model_type")):
        raise ChituError("config.json has no model_type: add it, or set models.type")
    inner = None if model_type else architecture.get("text_model_type")
    if str(name) not in known:
        raise _unknown("the model type", str(name), known, inner)
    if inner and str(inner) not in known:
        raise _unknown(f"inside {name}, the model type", str(inner), known)
    return known[name]


def nearest(name: str, known: Collection[str]) -> str | None:
    """Of the same line of models, which a name's first word tells. Else what it may misspell."""

    def plain(text: str) -> str:
        return re.sub(r"[-_.]", "", text.lower())

    def is_related(other: str) -> bool:
        line = re.split(r"[^a-z]", other)[0]
        return plain(name).startswith(line) or (len(line) > 4 and line in plain(name))

    def distance(other: str) -> tuple[int, int, str]:
        shared = commonprefix([plain(name), plain(other)])  # noqa: RUF071, as they are no paths
        return -len(shared), len(other), other

    related = list(filter(is_related, known)) or get_close_matches(name, known, 1, cutoff=0.8)
    return min(related, key=distance, default=None)


def _gguf_family(architecture: Json, known: dict[str, Family]) -> Family:
    name = str(architecture.get("model_type"))
    if not (found := [each for each in known.values() if name in each.gguf]):
        names = {own for each in known.values() for own in each.gguf}
        raise _unknown("the GGUF architecture", name, names)
    return max(found, key=lambda each: each.architecture.suits_gguf(architecture["gguf"]))


def _unknown(what: str, name: str, known: Collection[str], inner: object = None) -> ChituError:
    """`inner` is the type of the language model, if `name` only wraps one."""
    near = (nearest(str(inner), known) if inner else None) or nearest(name, known)
    hint = f"The nearest family is {near}. " if near else ""
    return ChituError(
        f"{what} {name} is not one of {', '.join(sorted(known))}. {hint}"
        "To add a family, see docs/architecture.md#adding-a-model-family"
    )
