"""chitu, an LLM inference engine. `LLM` runs a model from Python; `chitu serve` serves one."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chitu.client.inputs import TextPrompt, TokensPrompt
    from chitu.client.llm import LLM
    from chitu.client.params import SamplingParams
    from chitu.client.results import CompletionOutput, RequestOutput
    from chitu.text.structured import StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
_HOMES = {
    "LLM": "client.llm",
    "CompletionOutput": "client.results",
    "RequestOutput": "client.results",
    "SamplingParams": "client.params",
    "StructuredOutputsParams": "text.structured",
    "TextPrompt": "client.inputs",
    "TokensPrompt": "client.inputs",
}


def __getattr__(name: str) -> object:
    """Exports load at first use: the engine and `--help` import this package too."""
    if name in _HOMES:
        return getattr(import_module(f"chitu.{_HOMES[name]}"), name)
    if name == "__version__":
        return import_module("chitu.version").version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
