"""MXFP4 as gpt-oss is published: its experts' codes lie in blocks of 32, with an exponent each."""

from chitu.config.schema import Quant
from chitu.weights.formats import Fields, QuantConfig, StoredModule, wildcards
from chitu.weights.formats.fp4 import imitate_mxfp4, read_mxfp4
from chitu.weights.source import Source


class MXFP4BlocksConfig(QuantConfig, frozen=True):
    title = "gpt-oss's MXFP4"

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if fields.get("quant_method") != "mxfp4":
            return None
        return cls("mxfp4", wildcards(fields.get("modules_to_not_convert", [])))

    @property
    def quant(self) -> Quant:
        return "mxfp4"

    def matches(self, module: StoredModule) -> bool:
        return module.has("weight_blocks")

    def read(self, module: StoredModule) -> Source:
        return read_mxfp4(module, "weight_blocks", "weight_scales", in_blocks=True)

    def imitate(self, name: str, floats: Source) -> Source:
        return imitate_mxfp4(floats) if ".experts." in name else floats
