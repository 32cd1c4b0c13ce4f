"""Files that ModelOpt exported, against its own dequantisation. See modelopt_files.py."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from chitu.errors import ChituError
from support.checkpoints import edit_config, edit_tensors
from support.engine import worst_error
from support.loading import (
    check_any_part,
    check_imitation,
    encodings,
    imagined,
    opened,
    rounding_of_inputs,
)

FILES = Path(__file__).with_name("modelopt")
UP = "model.layers.0.mlp.up_proj."


def twin_of(folder):
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    tensors = load_file(folder / "model.safetensors") | load_file(
        folder / "dequantised.safetensors"
    )
    for name, parameter in model.named_parameters():
        parameter.data.copy_(tensors[name])
    return model


@pytest.mark.parametrize("settings_in", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("name", ["nvfp4", "fp8", "fp8-rows", "fp8-blocks", "mixed"])
def test_it_reads_and_imitates_an_export(tmp_path, name, settings_in):
    folder = shutil.copytree(FILES / name, tmp_path / name)
    if settings_in == "config.json":
        (folder / "hf_quant_config.json").unlink()
    else:
        edit_config(folder, lambda config: config | {"quantization_config": None})
    check_any_part(opened(folder, dtype="float32"), twin_of(FILES / name).state_dict())
    check_imitation(folder)


def test_nvfp4_is_multiplied_as_integers():
    assert rounding_of_inputs(opened(FILES / "nvfp4", dtype="bfloat16")) == {torch.int8}


def test_wildcards_leave_modules_in_floats():
    assert "self_attn*" in (FILES / "nvfp4/hf_quant_config.json").read_text()
    held = encodings(imagined(FILES / "nvfp4"))
    low_bit = {name.split(".")[-2] for name, encoding in held.items() if encoding.low_bit}
    assert low_bit == {"gate_proj", "up_proj", "down_proj"}


@pytest.mark.slow
def test_two_ranks_match_transformers():
    assert worst_error(FILES / "mixed", twin_of(FILES / "mixed"), tp_size=2) < 1e-4


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight_scale_2", torch.ones(2), r"weight_scale_2 has shape \[2\]; it must be one number"),
        ("weight_scale", torch.ones(64, 2), "weight_scale is stored as float32, not float8"),
        ("pre_quant_scale", torch.ones(32), "no place for .*pre_quant_scale"),
    ],
)
def test_a_broken_module_is_named(tmp_path, name, value, message):
    folder = shutil.copytree(FILES / "nvfp4", tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors | {UP + name: value})
    with pytest.raises(ChituError, match=message):
        opened(folder)
