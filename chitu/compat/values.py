"""Reads flags' values as their engines write them. Each reader raises ValueError with a reason."""

import json
import re
from decimal import Decimal
from typing import Any

ON, OFF = ("true", "1", "yes"), ("false", "0", "no")


def positive(text: str | int) -> int:
    if not re.fullmatch(r"\s*0*[1-9]\d*\s*", str(text)):
        raise ValueError("it takes a whole number from 1 up")
    return int(text)


def token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)([kKmM])\s*", text)):
        return positive(text)
    unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]
    return positive(int(Decimal(match[1]) * unit))


def tokens_in_a_step(drafts: str | int) -> int:
    """The model's own token counts too."""
    return positive(drafts) + 1


def listed(text: str) -> list[str]:
    return re.findall(r"[^][,\s]+", text)


def origins(text: str) -> list[str]:
    """A list in JSON, which may have lost its quotes to the shell, or origins alone."""
    return re.findall(r"""[^],\s"'[](?:\[[\w:.]+\]|[^],\s"'[])*""", text)


def name(text: str) -> list[str]:
    return [text]


def api_key(text: str) -> list[dict[str, str]]:
    if not text.strip():  # as from a variable that is not set
        raise ValueError("a key can't be empty")
    return [{"key": text}]


def loader_threads(text: str) -> int:
    text = text.replace('\\"', '"')  # recipes escape it for a second shell
    options = _object(text, "enable_multithread_load", "num_threads")
    return positive(options.get("num_threads", 8)) if options.get("enable_multithread_load") else 1


def speculation(text: str) -> dict[str, Any]:
    """The settings for vLLM's speculative_config."""
    lookup = ("prompt_lookup_max", "prompt_lookup_min")
    options = _object(text, "method", "model", "num_speculative_tokens", *lookup)
    model = options.get("model")
    method = str(options.get("method") or model).strip("[]")
    if method == "ngram":
        settings: dict[str, Any] = {"infer.drafter": "ngram"}
    elif options.get("method") and method.rpartition("_")[2] == "mtp":
        settings = {"infer.drafter": "mtp"} | ({"infer.mtp_path": model} if model else {})
    else:
        raise ValueError('its "method" must be "ngram" or "mtp"')
    if (drafts := options.get("num_speculative_tokens")) is not None:
        settings["infer.mtp_size"] = tokens_in_a_step(drafts)
    return settings


def _object(text: str, *known: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise ValueError("it takes an object in JSON")
    if unknown := options.keys() - set(known):
        raise ValueError(f"chitu does not know {', '.join(sorted(unknown))}")
    return options
