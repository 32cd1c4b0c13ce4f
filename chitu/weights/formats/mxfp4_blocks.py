"""MXFP4 as gpt-oss is published: its experts' codes lie in blocks of 32, with an exponent each."""

from dataclasses import replace

import torch

from chitu.config.schema import Quant
from chitu.ops.encoding import Encoded
from chitu.weights.formats import Fields, QuantConfig, StoredModule, wildcards
from chitu.weights.formats.fp8 import EXPONENTS
from chitu.weights.source import MXFP4, Source, quantized

MXFP4_E8M0 = replace(MXFP4, scale_dtype=torch.float8_e8m0fnu)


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
        shape = (module.outputs, MXFP4_E8M0.groups(module.inputs))
        blocks = module.take("weight_blocks", (*shape, 16), [torch.uint8])
        scales = module.take("weight_scales", shape, EXPONENTS)
        return module.source(
            MXFP4_E8M0,
            lambda rows: Encoded(
                blocks.read(rows).flatten(1)[:, : -(-module.inputs // 2)],
                scales.read(rows).view(torch.float8_e8m0fnu),
            ),
        )

    def imitate(self, name: str, floats: Source) -> Source:
        return quantized(floats, "mxfp4", like=MXFP4_E8M0) if ".experts." in name else floats
