"""NVIDIA ModelOpt's NVFP4 and FP8, alone or mixed.

Its settings are flat in config.json, and under `quantization` in hf_quant_config.json.
"""

from itertools import accumulate

import torch
from msgspec import Struct, convert, field

from chitu.config.schema import Quant
from chitu.weights.formats import (
    Fields,
    QuantConfig,
    StoredModule,
    in_language_model,
    unreadable,
    wildcards,
)
from chitu.weights.formats.fp4 import imitate_nvfp4, read_nvfp4
from chitu.weights.formats.fp8 import FP8Config
from chitu.weights.source import Source

_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")


class _Algorithm(Struct):
    quant_algo: str | None = None  # none if only the KV cache has scales
    group_size: int | None = None

    @property
    def name(self) -> str:
        return (self.quant_algo or "").upper()

    @property
    def block(self) -> tuple[int, int] | None:
        side = self.group_size or 128
        return (side, side) if self.name == "FP8_PB_WO" else None

    def check(self) -> None:
        if self.name not in (*_NVFP4, *_FP8):
            raise unreadable(f"ModelOpt's {self.quant_algo}")
        if self.name in _NVFP4 and self.group_size not in (None, 16):
            raise unreadable(f"ModelOpt's {self.quant_algo} in groups of {self.group_size}")


class ModelOptConfig(QuantConfig, frozen=True):
    title = "ModelOpt's NVFP4 and FP8"

    common: _Algorithm | None = None
    by_module: dict[str, _Algorithm] = field(default_factory=dict)  # where it mixes them

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if not str(fields.get("quant_method", fields.get("quant_library"))).startswith("modelopt"):
            return None
        fields = fields | convert(fields.get("quantization", {}), dict)
        common = convert(fields, _Algorithm)
        exclude = wildcards(fields.get("exclude_modules") or fields.get("ignore") or [])
        if not common.name:
            return cls("modelopt")
        if common.name != "MIXED_PRECISION":
            common.check()
            return cls("modelopt", exclude, common)
        layers = convert(fields.get("quantized_layers") or {}, dict[str, _Algorithm])
        for algorithm in layers.values():
            algorithm.check()
        return cls("modelopt", exclude, None, {in_language_model(k): v for k, v in layers.items()})

    @property
    def quant(self) -> Quant | None:
        names = {each.name for each in (self.common, *self.by_module.values()) if each}
        return None if not names else "fp8" if names.isdisjoint(_NVFP4) else "mxfp4"

    def matches(self, module: StoredModule) -> bool:
        if module.weight_dtype == torch.float8_e4m3fn:
            return self._algorithm(module.prefix) is not None
        return module.has("weight_scale_2")

    def read(self, module: StoredModule) -> Source:
        if module.weight_dtype != torch.float8_e4m3fn:
            return read_nvfp4(module, "weight", "weight_scale_2", divides=False)
        algorithm = self._algorithm(module.prefix)
        return FP8Config(weight_block_size=algorithm.block if algorithm else None).read(module)

    def imitate(self, name: str, floats: Source) -> Source:
        if not (algorithm := self._algorithm(name)):
            return floats
        if algorithm.name in _NVFP4:
            return imitate_nvfp4(floats)
        block = algorithm.block or (1, floats.shape[1])
        return FP8Config(weight_block_size=block).imitate(name, floats)

    def _algorithm(self, name: str) -> _Algorithm | None:
        """One entry may stand for all of a layer's experts."""
        modules = accumulate(in_language_model(name).split("."), "{}.{}".format)
        return next(filter(None, map(self.by_module.get, modules)), self.common)
