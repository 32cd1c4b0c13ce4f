"""Which of each quantisation tool's settings chitu reads. It refuses the others by name."""

from typing import Any

from msgspec import Struct, convert

from chitu.errors import ChituError

Fields = dict[str, Any]  # a quantization_config, without its nulls


def unreadable(what: str) -> ChituError:
    return ChituError(
        f"the checkpoint is quantised with {what}, which chitu does not read. It reads FP8, "
        "Quark's MXFP4, 4-bit AWQ and GPTQ, and bitsandbytes' NF4. Use one of those, or the "
        "unquantised model with quant=int4 or quant=int8"
    )


def readable_fields(fields: Fields) -> Fields:
    """With each tool's own spellings turned into those of Scheme. May raise ValidationError."""
    match fields.get("quant_method"):
        case "fp8" | "fbgemm_fp8":
            _allow(fields, fmt=["e4m3", "float8_e4m3fn"], expert_dtype=["fp4", "fp8"])
            return fields
        case "bitsandbytes":
            _allow(fields, load_in_8bit=[False], bnb_4bit_quant_type=["nf4"])
            _allow(fields, bnb_4bit_quant_storage=["uint8"])
            return fields
        case "awq":
            gemm = ["gemm", "GEMM"]
            _allow(fields, bits=[4], version=gemm, format=gemm, checkpoint_format=gemm)
            return fields | {"checkpoint_format": "gptq"}  # which only GPTQ's reader looks at
        case "gptq":
            return _gptq(fields)
        case "compressed-tensors":
            return _compressed_tensors(fields)
        case "quark":
            return _quark(convert(fields.get("quant_config", {}), dict) | fields)
        case None:
            raise unreadable("a tool that gives no quant_method, as MLX does")
        case method:
            algorithm = f" ({fields['quant_algo']})" if "quant_algo" in fields else ""
            raise unreadable(f"{method}{algorithm}")


def _allow(fields: Fields, **allowed: list[Any]) -> None:
    for key, values in allowed.items():
        if fields.get(key) not in (None, *values):
            raise unreadable(f"{fields['quant_method']} and {key}={fields[key]}")


def _gptq(fields: Fields) -> Fields:
    fields = {"checkpoint_format": fields.get("format", "gptq")} | fields  # `format` is newer
    _allow(fields, bits=[4], checkpoint_format=["gptq", "gptq_v2"], is_marlin_format=[False])
    _allow(fields, pack_dtype=["int32"])
    for pattern, own in convert(fields.get("dynamic", {}), dict[str, Fields | None]).items():
        if own and not pattern.startswith("-:"):  # those are left unquantised
            method = {"quant_method": f"gptq, dynamic settings for {pattern}"}
            _allow(own | method, bits=[4], group_size=[fields.get("group_size", 128)])
    return fields


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    block_structure: tuple[int, int] | None = None


class _Group(Struct):
    weights: _Weights | None = None
    format: str | None = None


def _compressed_tensors(fields: Fields) -> Fields:
    groups = convert(fields.get("config_groups", {}), dict[str, _Group | list[str]])
    unpacked, blocks = ("float-quantized", "naive-quantized", "mixed-precision", None), set()
    for name, group in groups.items():
        if isinstance(group, list):  # the targets of a scheme that its name stands for
            if not name.upper().startswith("FP8"):
                raise unreadable(f"compressed-tensors' {name}")
        elif weights := group.weights:
            format_ = group.format or fields.get("format")
            is_fp8 = (weights.type, weights.num_bits, weights.symmetric) == ("float", 8, True)
            has_scales = weights.strategy in ("tensor", "channel", "block", None)
            if not (is_fp8 and has_scales and format_ in unpacked):
                raise unreadable(
                    f"compressed-tensors' {format_ or 'format'} ({weights.num_bits}-bit "
                    f"{weights.type} weights, scaled by {weights.strategy or 'tensor'})"
                )
            blocks |= {weights.block_structure} if weights.block_structure else set()
    if len(blocks) > 1:
        raise unreadable("compressed-tensors' blocks of several sizes")
    if fields.get("transform_config"):
        raise unreadable("compressed-tensors' rotations (transform_config)")
    sparsity = convert(fields.get("sparsity_config", {}), dict).get("format")
    if sparsity not in (None, "dense"):
        raise unreadable(f"compressed-tensors' {sparsity}")
    _allow(fields, format=[*unpacked, "dense"])
    if fields.get("format") == "dense":  # only the cache or activations have scales
        return {}
    return fields | {"weight_block_size": next(iter(blocks), None)}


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
    _allow(export, weight_format=["real_quantized"])
    steps = convert(fields.get("algo_config") or [], list[Fields] | Fields)
    for step in steps if isinstance(steps, list) else [steps]:
        if any(step.get(online) for online in ("online_r1_rotation", "r3", "r4")):
            raise unreadable("Quark's online rotations")
    return fields | {"fp4": isinstance(common, _Spec) and common.dtype == "fp4"}
