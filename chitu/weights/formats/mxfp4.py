"""MXFP4: pairs of e2m1 codes, with a power of two for each 32 inputs.

AMD's Quark writes it, and DeepSeek-V4 has it in its experts. Both mix it with FP8 matrices.
"""

import torch
from msgspec import Struct, convert

from chitu.config.schema import Quant
from chitu.ops.encoding import Encoded
from chitu.weights.formats import Fields, QuantConfig, StoredModule, require, unreadable
from chitu.weights.formats.fp8 import EXPONENTS, FMT_NAMES, FP8Config, scale_name, scale_values
from chitu.weights.source import MXFP4, Source, quantized

_BYTES = (torch.uint8, torch.int8)


class MXFP4Config(FP8Config, frozen=True):
    title = "Quark's MXFP4"

    fp4: bool = False  # most matrices are MXFP4
    expert_dtype: str | None = None

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if fields.get("quant_method") == "quark":
            return convert(_quark(convert(fields.get("quant_config", {}), dict) | fields), cls)
        if (fields.get("quant_method"), fields.get("expert_dtype")) != ("fp8", "fp4"):
            return None
        require(fields, fmt=FMT_NAMES)
        return convert(fields, cls)

    @property
    def quant(self) -> Quant:
        return "mxfp4" if self.fp4 else "fp8"

    def matches(self, module: StoredModule) -> bool:
        is_packed = module.weight_dtype in _BYTES and scale_name(module) in module.tensors
        return (is_packed and self.quant_method in ("quark", "fp8")) or super().matches(module)

    def read(self, module: StoredModule) -> Source:
        if super().matches(module):
            return super().read(module)
        outputs, inputs = module.outputs, module.inputs
        weight = module.take("weight", (outputs, -(-inputs // 2)), _BYTES)
        scale = module.tensors.take(scale_name(module), (outputs, MXFP4.groups(inputs)), EXPONENTS)

        def read(rows: slice) -> Encoded:
            scales = scale_values(scale.read(rows)).to(MXFP4.scale_dtype)  # exact: powers of two
            return Encoded(weight.read(rows).view(torch.uint8), scales)

        return module.source(MXFP4, read)

    def imitate(self, name: str, floats: Source) -> Source:
        is_fp4_expert = self.expert_dtype == "fp4" and ".experts." in name
        return quantized(floats, "mxfp4" if is_fp4_expert else self.quant)


class _Spec(Struct):
    dtype: str
    qscheme: str | None = None
    group_size: int | None = None
    scale_format: str | None = None


class _Layer(Struct):
    weight: _Spec | list[_Spec] | None = None  # a list quantises in stages


def _quark(fields: Fields) -> Fields:
    common = convert(fields.get("global_quant_config") or {}, _Layer).weight
    specs = [common]
    for key in ("layer_quant_config", "layer_type_quant_config"):
        specs += [
            each.weight for each in convert(fields.get(key) or {}, dict[str, _Layer]).values()
        ]
    for spec in filter(None, specs):
        if isinstance(spec, list):
            raise unreadable(f"Quark's {' then '.join(stage.dtype for stage in spec)} weights")
        is_mx = spec.group_size in (None, 32) and spec.scale_format in (None, "e8m0")
        is_fp8 = spec.dtype == "fp8_e4m3" and spec.qscheme != "per_group"
        if not (is_fp8 or (spec.dtype == "fp4" and is_mx) or spec.dtype in ("bfloat16", "float16")):
            groups = f" in groups of {spec.group_size}" if spec.group_size else ""
            raise unreadable(f"Quark's {spec.dtype} weights{groups}")
    export = convert(fields.get("export", {}), dict) | {"quant_method": "quark"}
    require(export, weight_format=["real_quantized"])
    steps = convert(fields.get("algo_config") or [], list[Fields] | Fields)
    for step in steps if isinstance(steps, list) else [steps]:
        if any(step.get(online) for online in ("online_r1_rotation", "r3", "r4")):
            raise unreadable("Quark's online rotations")
    return fields | {"fp4": isinstance(common, _Spec) and common.dtype == "fp4"}
