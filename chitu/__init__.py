"""chitu, an LLM inference engine. `LLM` runs a model from Python; `chitu serve` serves one."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chitu.client.llm import LLM
    from chitu.client.params import SamplingParams

__all__ = ["LLM", "SamplingParams"]


def __getattr__(name: str) -> object:
    """Exports load at first use: the engine and `--help` import this package too."""
    if name in __all__:
        return getattr(import_module("chitu.client.llm"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
