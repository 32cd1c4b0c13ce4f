"""chitu, an LLM inference engine. `LLM` runs a model from Python; `chitu serve` serves one."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chitu.client.llm import LLM
    from chitu.client.params import SamplingParams
    from chitu.text.structured import StructuredOutputsParams

__all__ = ["LLM", "SamplingParams", "StructuredOutputsParams"]
_HOMES = dict(zip(__all__, ("client.llm", "client.params", "text.structured"), strict=True))


def __getattr__(name: str) -> object:
    """Exports load at first use: the engine and `--help` import this package too."""
    if name in _HOMES:
        return getattr(import_module(f"chitu.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
