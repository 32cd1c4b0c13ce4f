"""What a checkpoint's small files say of its quantisation decides before any download."""

import json

import pytest

from chitu.checkpoint import open_checkpoint
from chitu.checkpoint.base import RawTensor
from chitu.errors import ChituError
from chitu.weights import formats
from chitu.weights.formats import QuantConfig, check_format
from chitu.weights.tensors import Tensors, as_torch
from support.checkpoints import edit_config, save_checkpoint
from support.engine import LocalEngine

FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
ONLINE = {"config_groups": {"R4": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}
MIXED = {"up": {"quant_algo": "FP8"}, "down": {"quant_algo": "W4A8_AWQ"}}
MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
E4M3 = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "group_size": None}


def compressed(format_, *weights, **more):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": w} for i, w in enumerate(weights)}
    common = {"quant_method": "compressed-tensors", "sparsity_config": {}, "transform_config": {}}
    return common | {"format": format_, "config_groups": groups, "version": "0.14.0"} | more


def quark(weight, **more):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}} | more


def method(name, **more):
    return {"quant_method": name} | more


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (compressed("pack-quantized", INT4 | {"num_bits": 1}), r"pack-quantized \(1-bit int"),
        (compressed("pack-quantized", INT4 | {"strategy": "block"}), "scaled by block"),
        (compressed("dense", INT4), r"dense \(4-bit int"),
        (compressed("mixed-precision", FP8, FP4 | {"num_bits": 6}), "6-bit float weights"),
        (compressed("lut-b", {"num_bits": 3, "type": "codebook"}), "3-bit codebook"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed(None, config_groups={"LUTB": ["Linear"]}), "LUTB"),
        (compressed("pack-quantized", INT4, transform_config=ONLINE), r"rotations.*R4, at input"),
        (compressed("dense", moe_sparsity_config={"method": "prune"}), "sparse experts"),
        (compressed("dense", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (quark({"dtype": "uint4", "group_size": 128}), "uint4"),
        (quark(MX | {"group_size": 16, "scale_format": "float32"}), "groups of 16"),
        (quark([E4M3, {"dtype": "int4"}]), "fp8_e4m3 then int4"),
        (quark(MX, layer_quant_config={"*mlp*": {"weight": {"dtype": "fp6_e3m2"}}}), "fp6_e3m2"),
        (quark(MX, export={"weight_format": "fake_quantized"}), "fake_quantized"),
        (quark(MX, algo_config=[{"name": "rotation", "online_r1_rotation": True}]), "rotations"),
        (method("bitsandbytes", load_in_8bit=True, bnb_4bit_quant_type="fp4"), "load_in_8bit"),
        (method("bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="fp4"), "type=fp4"),
        (method("bitsandbytes", bnb_4bit_quant_storage="bfloat16"), "storage=bfloat16"),
        (method("fp8", fmt="e5m2"), "e5m2"),
        (method("awq", format="gemv_fast"), "gemv_fast"),
        (method("gptq", checkpoint_format="marlin"), "marlin"),
        (method("gptq", dynamic={"+:.*mlp.*": {"bits": 8}}), "mlp.* and bits=8"),
        (method("modelopt", quant_algo="NVFP4_AWQ"), "ModelOpt's NVFP4_AWQ"),
        (method("modelopt", quant_algo="NVFP4", group_size=32), "groups of 32"),
        (method("modelopt", quant_algo="MIXED_PRECISION", quantized_layers=MIXED), "W4A8_AWQ"),
        ({"bits": 4, "group_size": 64}, "MLX"),
    ],
)
def test_a_config_that_is_not_read_is_named(given, named):
    with pytest.raises(ChituError, match=f"{named}.* does not read. It reads .*FP8"):
        QuantConfig.of({"quantization_config": given})


@pytest.mark.parametrize(
    ("given", "quant"),
    [
        (compressed("float-quantized", FP8), "fp8"),
        (compressed("naive-quantized", FP8 | {"strategy": "tensor"}, None), "fp8"),
        (compressed("float-quantized", FP8, sparsity_config={"format": "dense"}), "fp8"),
        (compressed("dense", kv_cache_scheme=FP8), None),
        (compressed("nvfp4-pack-quantized", FP4, kv_cache_scheme=FP8), "mxfp4"),
        (compressed(None, config_groups={"W4A16_ASYM": ["Linear"]}), "int4"),
        (compressed("int-quantized", config_groups={"W8A8": ["Linear"]}), "int8"),
        (method("modelopt", quantization={"quant_algo": None, "kv_cache_quant_algo": "FP8"}), None),
        ({"quant_library": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": "NVFP4"}, "fp8"),
        (quark(MX, layer_quant_config={"*attn*": {"weight": E4M3}}, algo_config=None), "mxfp4"),
        (quark(E4M3, export={"weight_format": "real_quantized"}, version="0.9"), "fp8"),
        (method("bitsandbytes", load_in_8bit=False, bnb_4bit_quant_type="nf4"), "int4"),
        (method("awq", bits=4, format="gemm", checkpoint_format="gemm", zero_point=True), "int4"),
        (method("gptq", bits=4, dynamic={"-:.*attn.*": {}}, version="4.2"), "int4"),
        (method("fp8", fmt="e4m3", activation_scheme="dynamic"), "fp8"),
    ],
)
def test_a_config_that_is_read(given, quant):
    assert QuantConfig.of({"quantization_config": given}).quant == quant


@pytest.mark.parametrize("theirs", ["model", "model.language_model", "language_model.model"])
@pytest.mark.parametrize("ours", ["model", "model.language_model"])
def test_a_module_is_excluded_whatever_wraps_the_language_model(theirs, ours):
    for given in (
        compressed("pack-quantized", INT4, ignore=[f"{theirs}.layers.1.mlp.up_proj"]),
        compressed("pack-quantized", INT4, ignore=[rf"re:{theirs}.layers.1\.mlp"]),
        method("modelopt", quant_algo="NVFP4", exclude_modules=[f"{theirs}.layers.1.mlp*"]),
    ):
        declared = QuantConfig.of({"quantization_config": given})
        assert declared.excludes(f"{ours}.layers.1.mlp.up_proj.weight")
        assert not declared.excludes(f"{ours}.layers.11.mlp.up_proj.weight")


def test_a_bad_pattern_is_named():
    given = compressed("pack-quantized", INT4, ignore=["re:(mlp"])
    with pytest.raises(ChituError, match=r"bad pattern, '\(mlp'"):
        QuantConfig.of({"quantization_config": given}).excludes("lm_head.weight")


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("config.json", {"quantization_config": compressed("marlin-24", INT4)}, "marlin-24"),
        ("config.json", {"compression_config": compressed("marlin-24", INT4)}, "marlin-24"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "ModelOpt's W4A8"),
        ("quantize_config.json", {"bits": 8}, "bits=8"),
        ("quantize_config.json", {"checkpoint_format": "gptq_v2"}, "in quantize_config.json"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMM"}, "awq settings in quant_config"),
    ],
)
@pytest.mark.parametrize("for_drafts", [False, True])
def test_no_weights_are_fetched_for_it(tmp_path, monkeypatch, name, content, named, for_drafts):
    main, other = (save_checkpoint(tmp_path / each, "llama") for each in ("main", "other"))
    if name == "config.json":
        edit_config(other, lambda config: config | content)
    else:
        (other / name).write_text(json.dumps(content))
    monkeypatch.setattr("chitu.checkpoint.hf._fetch_weights", pytest.fail)
    settings = {"mtp_size": 2, "mtp_path": str(other)} if for_drafts else {}
    with pytest.raises(ChituError, match=named):
        LocalEngine(main if for_drafts else other, **settings)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": True}),
    ],
)
def test_a_file_beside_the_config_may_say_what_the_tensors_tell(tmp_path, name, content):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_text(json.dumps(content))
    assert check_format(open_checkpoint(str(tmp_path))) is None


NEW_FORMAT = """
import torch
from chitu.weights.formats import QuantConfig
from chitu.weights.source import Source

class Halves(QuantConfig, frozen=True):
    title = "halves"

    @classmethod
    def parse(cls, fields):
        return cls("compressed-tensors") if fields.get("format") == "halves" else None

    def matches(self, module):
        return module.weight_dtype == "HALVES"

    def read(self, module):
        shape = (module.outputs, module.inputs)
        stored = module.take("weight", shape, ["HALVES"])
        return Source.of_floats(shape, torch.float32, lambda rows: stored.read(rows) / 2)
"""


def test_a_new_format_is_one_file(tmp_path, monkeypatch):
    """Though another file refuses this config, and torch has no such dtype."""
    (tmp_path / "halves.py").write_text(NEW_FORMAT)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    monkeypatch.setattr(formats, "_formats", formats._formats.__wrapped__)
    declared = QuantConfig.of({"quantization_config": compressed("halves")})
    raw = RawTensor((2, 2), "HALVES", lambda: memoryview(bytearray([1, 2, 3, 4])))
    tensors = Tensors(as_torch({"up.weight": raw}))
    source = formats.open_matrix(tensors, "up.weight", (2, 2), declared)
    assert source.floats(slice(1, 2)).tolist() == [[1.5, 2.0]]
