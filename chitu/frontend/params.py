"""What a caller may ask of a generation. The bounds here are the ones that admission enforces."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct

from chitu.checkpoint.hf import read_architecture, read_json
from chitu.errors import ChituError
from chitu.frontend.errors import RequestError, checked
from chitu.text.conversation import StructuredOutputsParams

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Limit = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Stop = Annotated[str, Meta(max_length=256)]
Word = Annotated[str, Meta(min_length=1, max_length=256)]

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class SamplingParams(Struct, kw_only=True):
    """vLLM's names and meanings. A sampling field left at None takes the checkpoint's default."""

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    max_tokens: Count | None = 16  # None: as many as the checkpoint and the context allow
    min_tokens: Count = 0

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # 0 and -1 keep all
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Bias] | None = None
    allowed_token_ids: Annotated[Sequence[int], Meta(min_length=1, max_length=2**18)] | None = None
    bad_words: Annotated[Sequence[Word], Meta(max_length=1024)] | None = None
    seed: int | None = None

    stop: Stop | Annotated[Sequence[Stop], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[Sequence[int], Meta(max_length=1024)] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: Limit | None = None  # -1 sets none

    truncate_prompt_tokens: Limit | None = None  # -1: as many as leave room for max_tokens
    truncation_side: Literal["left", "right"] | None = None  # that is cut off; left by default
    suffix: str | None = None  # the text that is to follow the output

    logprobs: Count | None = None  # alternatives beside each new token
    prompt_logprobs: Limit | None = None  # the same for the prompt, where -1 is all
    skip_special_tokens: bool = True
    # Only requests with the same salt share cached pages.
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None

    @property
    def stop_strings(self) -> list[str]:
        """Clients send an empty string to mean none."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


class GenerationConfig(Struct, frozen=True, kw_only=True):
    """A checkpoint's defaults, for what a request leaves out."""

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
