"""What a checkpoint asks for when a request does not say."""

from pathlib import Path
from typing import Any, Self

from msgspec import Struct

from chitu.client.errors import RequestError, checked
from chitu.client.params import SamplingParams
from chitu.config.checkpoint import read_architecture, read_json
from chitu.errors import ChituError

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Defaults(Struct, frozen=True, kw_only=True):
    sampling: dict[str, Any]  # by the names in SamplingParams, and within its bounds
    max_tokens: int | None
    eos: frozenset[int]

    @classmethod
    def load(cls, folder: Path) -> Self:
        file = folder / "generation_config.json"
        generation = read_json(file) if file.is_file() else {}
        sampling = {
            key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None
        }
        if generation.get("do_sample") is False:
            sampling["temperature"] = 0.0
        max_tokens = generation.get("max_new_tokens")
        try:
            checked(sampling | {"max_tokens": max_tokens}, SamplingParams)
        except RequestError as error:
            raise ChituError(f"{file} has a default that can't be used: {error}") from None

        eos = _eos_ids(generation) or _eos_ids(read_architecture(folder))
        return cls(sampling=sampling, max_tokens=max_tokens, eos=eos)


def _eos_ids(settings: dict[str, Any]) -> frozenset[int]:
    ids = settings.get("eos_token_id")
    return frozenset([ids] if isinstance(ids, int) else ids or [])
