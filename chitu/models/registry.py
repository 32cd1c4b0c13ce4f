"""Finds the family of a config.json's model_type, among the modules of this package."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

import msgspec

from chitu import models
from chitu.checkpoint.base import RawTensor
from chitu.errors import ChituError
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
    gguf: str | None = None  # its general.architecture in a GGUF file


def family(
    architecture: type[A], *model_types: str, gguf: str | None = None
) -> Callable[[Callable[[A, Builder], Decoder]], Family]:
    """Decorates the function that builds these model types from their parsed config.json."""
    return lambda build: Family(model_types, architecture, build, gguf)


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
    model_type = context.settings.models.type or _model_type(architecture, known)
    if not (found := known.get(model_type)):
        raise ChituError(f"the model type {model_type} is not one of {', '.join(sorted(known))}")
    try:
        config = found.architecture.parse(architecture)
    except msgspec.ValidationError as error:
        source = "the GGUF file" if "gguf" in architecture else "config.json"
        raise ChituError(f"{source} is not supported: {error}") from None
    if architecture.get("miniature"):
        config = config.miniature()
    decoder = found.build(config, Builder(config, context))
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


def _model_type(architecture: Json, known: dict[str, Family]) -> str:
    name = str(architecture.get("model_type"))
    if "gguf" not in architecture:
        return name
    if not (found := [key for key, each in known.items() if each.gguf == name]):
        names = sorted({each.gguf for each in known.values() if each.gguf})
        raise ChituError(f"the GGUF architecture {name} is not one of {', '.join(names)}")
    # Two families may share a name, if only one has experts.
    has_experts = bool(architecture.get("num_local_experts"))
    return max(found, key=lambda key: known[key].architecture.has_experts == has_experts)
