"""Finds the family of a config.json's model_type, among the modules of this package."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

import msgspec

from chitu import models
from chitu.errors import ChituError
from chitu.models.architecture import Architecture, Json
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext, Builder

A = TypeVar("A", bound=Architecture)


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    architecture: type[Architecture]
    build: Callable[[Any, Builder], Decoder]


def family(
    architecture: type[A], *model_types: str
) -> Callable[[Callable[[A, Builder], Decoder]], Family]:
    """Decorates the function that builds these model types from their parsed config.json."""
    return lambda build: Family(model_types, architecture, build)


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
    known = families()
    model_type = context.settings.models.type or str(architecture.get("model_type"))
    if not (found := known.get(model_type)):
        raise ChituError(f"the model type {model_type} is not one of {', '.join(sorted(known))}")
    try:
        config = found.architecture.parse(architecture)
    except msgspec.ValidationError as error:
        raise ChituError(f"config.json is not supported: {error}") from None
    if architecture.get("miniature"):
        config = config.miniature()
    return found.build(config, Builder(config, context))
