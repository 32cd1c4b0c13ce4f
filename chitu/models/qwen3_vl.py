"""The language model of Qwen3-VL, which for text is a Qwen3. Its tower is in `towers`."""

from typing import ClassVar

from chitu.models.architecture import Json, ModuleNames
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.qwen import Qwen3Config, qwen3
from chitu.models.registry import family

_TEXT = "model.language_model"


class Qwen3VLConfig(Qwen3Config, frozen=True, kw_only=True):
    names = ModuleNames(
        embedding=f"{_TEXT}.embed_tokens", layers=f"{_TEXT}.layers", final_norm=f"{_TEXT}.norm"
    )
    defaults: ClassVar[Json] = {"rope_theta": 5e5}


@family(Qwen3VLConfig, "qwen3_vl")
def qwen3_vl(config: Qwen3VLConfig, build: Builder) -> Decoder:
    build.root.leave("model.visual")
    decoder = qwen3.build(config, build)
    assert isinstance(decoder, Decoder)
    return decoder
