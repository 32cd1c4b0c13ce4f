"""chitu, an LLM inference engine. `LLM` runs a model from Python; `chitu serve` serves one."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chitu.frontend.llm import LLM
    from chitu.frontend.request import SamplingParams
    from chitu.frontend.results import (
        CompletionOutput,
        LoRARequest,
        RequestOutput,
        TextPrompt,
        TokensPrompt,
    )
    from chitu.text.conversation import StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "LoRARequest",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
_MODULES = {
    "LLM": "chitu.frontend.llm",
    "CompletionOutput": "chitu.frontend.results",
    "LoRARequest": "chitu.frontend.results",
    "RequestOutput": "chitu.frontend.results",
    "SamplingParams": "chitu.frontend.request",
    "StructuredOutputsParams": "chitu.text.conversation",
    "TextPrompt": "chitu.frontend.results",
    "TokensPrompt": "chitu.frontend.results",
}


def __getattr__(name: str) -> object:
    """Exports load at first use: the engine and `--help` import this package too."""
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    if name == "__version__":
        return import_module("chitu.compat.command_line").version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
