"""The language model of Idefics3 and SmolVLM, which is a Llama. Its tower is in `towers`."""

from chitu.models.architecture import ModuleNames
from chitu.models.base import Decoder
from chitu.models.builder import Builder
from chitu.models.llama import LlamaConfig, llama
from chitu.models.registry import family

_TEXT = "model.text_model"


class Idefics3Config(LlamaConfig, frozen=True, kw_only=True):
    names = ModuleNames(
        embedding=f"{_TEXT}.embed_tokens", layers=f"{_TEXT}.layers", final_norm=f"{_TEXT}.norm"
    )


@family(Idefics3Config, "idefics3")
def idefics3(config: Idefics3Config, build: Builder) -> Decoder:
    build.root.leave("model.vision_model")
    build.root.leave("model.connector")
    decoder = llama.build(config, build)
    assert isinstance(decoder, Decoder)
    return decoder
