"""compressed-tensors, which llm-compressor writes: integers, FP8, NVFP4 and MXFP4, in any mix.

A module's own tensors say which it is. The config's groups add only what shapes can't tell, and
say what to imitate.
"""

import re
from functools import cached_property
from typing import Annotated

import torch
from msgspec import Meta, Struct, convert
from msgspec.structs import replace

from chitu.config.schema import Quant
from chitu.errors import ChituError
from chitu.weights.formats import (
    Fields,
    ModulePatterns,
    QuantConfig,
    StoredModule,
    require,
    unreadable,
)
from chitu.weights.formats.fp4 import imitate_mxfp4, imitate_nvfp4, read_mxfp4, read_nvfp4
from chitu.weights.formats.fp8 import FP8Config, block_counts, scale_name
from chitu.weights.formats.integers import CODES, imitate_integers, read_integers
from chitu.weights.source import Source

_E4M3 = torch.float8_e4m3fn
_UNPACKED_INTEGERS = ("int-quantized", "naive-quantized")
_FORMATS = {  # that each kind of weights may be stored in
    "int": ("pack-quantized", *_UNPACKED_INTEGERS),
    "fp8": ("float-quantized", "naive-quantized", "mxfp8-quantized"),
    "nvfp4": ("nvfp4-pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
}
_OPEN_FORMATS = (None, "mixed-precision")  # these leave it to the tensors
_FUSED_INTO_WEIGHTS = ("weight_input", "weight_output")  # the locations of such transforms

_Size = Annotated[int, Meta(gt=0)]


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None  # -1 is a whole row
    block_structure: tuple[_Size, _Size] | None = None

    @property
    def kind(self) -> str | None:
        """A key of _FORMATS, if chitu reads such weights."""
        by_row = self.strategy in (None, "tensor", "channel", "group")
        if self.type == "int":
            return "int" if self.num_bits in CODES and by_row else None
        if self.type != "float" or not self.symmetric:
            return None
        if self.num_bits == 8:
            return "fp8" if by_row or self.strategy == "block" else None
        return {(4, 16): "nvfp4", (4, 32): "mxfp4"}.get((self.num_bits, self.group_size or 0))

    def block(self, inputs: int) -> tuple[int, int]:
        """The rows and inputs that share a scale. A tensor's one scale is held for each row."""
        size = self.group_size or 0
        return self.block_structure or (1, size if size > 0 else inputs)


class _Group(Struct):
    targets: list[str] = []
    weights: _Weights | None = None  # none if only activations have scales
    format: str | None = None


class _Placement(Struct):
    location: str


class _Transform(Struct):
    apply: list[_Placement] = []
    requires_grad: bool = False


class CompressedTensorsConfig(QuantConfig, frozen=True):
    title = "compressed-tensors' integers and floats"

    groups: tuple[_Group, ...] = ()

    @classmethod
    def parse(cls, fields: Fields) -> QuantConfig | None:
        if fields.get("quant_method") != "compressed-tensors":
            return None
        given = convert(fields.get("config_groups", {}), dict[str, _Group | list[str]])
        groups = [
            _Group(each, _preset(name)) if isinstance(each, list) else each
            for name, each in given.items()
        ]
        groups = [replace(each, format=each.format or fields.get("format")) for each in groups]
        for group in groups:
            _check_weights(group)
        _check_rest(fields)
        ignore = convert(fields.get("ignore", []), list[str])
        return cls("compressed-tensors", ignore, tuple(each for each in groups if each.weights))

    @property
    def quant(self) -> Quant | None:
        if not (weights := self.groups[0].weights if self.groups else None):
            return None
        if weights.type == "int":
            return "int4" if weights.num_bits <= 4 else "int8"
        return "fp8" if weights.num_bits == 8 else "mxfp4"

    def matches(self, module: StoredModule) -> bool:
        is_unpacked = module.weight_dtype in (torch.int8, _E4M3)
        return module.has("weight_packed") or (is_unpacked and bool(self.groups))

    def read(self, module: StoredModule) -> Source:
        packed = module.tensors.stored.get(module.prefix + "weight_packed")
        if packed and packed.dtype == torch.uint8:
            if module.take("weight_scale", None, [torch.uint8, _E4M3]).dtype == torch.uint8:
                return read_mxfp4(module, "weight_packed", "weight_scale")
            return read_nvfp4(module, "weight_packed", "weight_global_scale", divides=True)
        if module.weight_dtype != _E4M3:
            likely = self._candidates(module, "int")
            sizes = [weights.block(module.inputs)[1] for weights in likely]
            asymmetric = bool(likely) and not any(weights.symmetric for weights in likely)
            return read_integers(module, sizes, needs_zeros=asymmetric)
        if module.has("weight_zero_point"):  # early versions saved them, though all are 0
            zeros = module.take("weight_zero_point", None, [_E4M3, torch.int8]).read(...)
            if zeros.float().any():
                raise ChituError(f"{module.prefix}weight_zero_point is not 0, as FP8's must be")
        scale = module.tensors.stored.get(scale_name(module))
        blocks = [weights.block(module.inputs) for weights in self._candidates(module, "fp8")]
        fitting = [each for each in blocks if scale and scale.shape == block_counts(module, each)]
        return FP8Config(weight_block_size=next(iter(fitting + blocks), None)).read(module)

    def imitate(self, name: str, floats: Source) -> Source:
        group = self._group_of(name.removesuffix(".weight"))
        if not (group and (weights := group.weights)):
            return floats
        block = weights.block(floats.shape[1])
        if weights.kind == "int":
            bits = 8 if group.format in _UNPACKED_INTEGERS else weights.num_bits
            return imitate_integers(floats, bits, block[1], symmetric=weights.symmetric)
        if weights.kind == "fp8":
            return FP8Config(weight_block_size=block).imitate(name, floats)
        return imitate_nvfp4(floats) if weights.kind == "nvfp4" else imitate_mxfp4(floats)

    def _candidates(self, module: StoredModule, kind: str) -> list[_Weights]:
        """Its own group's first. The others count too, since a family may rename its modules."""
        groups = filter(None, (self._group_of(module.prefix.removesuffix(".")), *self.groups))
        return [each.weights for each in groups if each.weights and each.weights.kind == kind]

    def _group_of(self, module: str) -> _Group | None:
        """A name comes before a pattern, and that before a class. Every projection is a Linear."""
        for spelling in (module, "Linear"):
            for names, group in self._targets:
                if spelling in names:
                    return group
        return None

    @cached_property
    def _targets(self) -> list[tuple[ModulePatterns, _Group]]:
        """In the order that the library tries them."""
        exact = []
        patterns: dict[str, _Group] = {}
        for group in self.groups:
            targets = group.targets
            exact.append((ModulePatterns(t for t in targets if not t.startswith("re:")), group))
            patterns |= {target: group for target in targets if target.startswith("re:")}
        return exact[::-1] + [(ModulePatterns([each]), patterns[each]) for each in sorted(patterns)]


def _preset(name: str) -> _Weights | None:
    """The weights of a scheme that only its name stands for."""
    name = name.upper()
    if name == "UNQUANTIZED":
        return None
    if name in ("W8A8", "INT8"):
        return _Weights()
    if integers := re.fullmatch(r"W([2-8])A(?:4|8|16|FP8)(_ASYM)?", name):
        return _Weights(int(integers[1]), symmetric=not integers[2], group_size=128)
    if name.startswith("FP8"):
        return _Weights(8, "float", block_structure=(128, 128) if name == "FP8_BLOCK" else None)
    if floats := re.match(r"(NV|MX)FP([48])", name):
        return _Weights(int(floats[2]), "float", group_size=16 if floats[1] == "NV" else 32)
    raise unreadable(f"compressed-tensors' {name}")


def _check_weights(group: _Group) -> None:
    if not (weights := group.weights):
        return
    if not weights.kind or group.format not in (*_FORMATS[weights.kind], *_OPEN_FORMATS):
        raise unreadable(
            f"compressed-tensors' {group.format or 'format'} ({weights.num_bits}-bit "
            f"{weights.type} weights, scaled by {weights.strategy or 'tensor'})"
        )


def _check_rest(fields: Fields) -> None:
    """Rotations that are already in the weights ask nothing of us, nor do zeros stored as such."""
    transforms = convert(fields.get("transform_config", {}), dict).get("config_groups") or {}
    for name, transform in convert(transforms, dict[str, _Transform]).items():
        online = [at.location for at in transform.apply if at.location not in _FUSED_INTO_WEIGHTS]
        if online or transform.requires_grad:
            how = f"at {online[0]}" if online else "trainable"
            raise unreadable(f"compressed-tensors' rotations at run time ({name}, {how})")
    sparsity = convert(fields.get("sparsity_config", {}), dict).get("format")
    if sparsity not in (None, "dense"):
        raise unreadable(f"compressed-tensors' {sparsity}")
    if fields.get("moe_sparsity_config"):
        raise unreadable("compressed-tensors' sparse experts (moe_sparsity_config)")
    stored = [format_ for formats in _FORMATS.values() for format_ in formats]
    require(fields, format=[*stored, *_OPEN_FORMATS, "dense"])
