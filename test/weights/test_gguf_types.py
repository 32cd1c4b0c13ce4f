"""GGUF's types, against the gguf package's own reading of the same bytes."""

import json

import gguf
import numpy as np
import pytest
import torch

from chitu.checkpoint.base import RawTensor
from chitu.cli.plan import plan
from chitu.cli.preprocess import preprocess
from chitu.compat.translation import config_for
from chitu.errors import ChituError
from chitu.weights.formats import open_matrix
from chitu.weights.formats.gguf import GGUFConfig
from chitu.weights.tensors import Tensors, as_torch
from support.checkpoints import save_checkpoint
from support.engine import LocalEngine, request, worst_error
from support.gguf_files import convert, quantised_llama, random_blocks
from support.tools import slow

NATIVE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4"]
NATIVE += [f"Q{bits}_K" for bits in range(2, 7)]
WIDENED = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]
SHAPE, ROWS = (5, 768), slice(0, 5)


def stored(type_name):
    data, floats = random_blocks(type_name, SHAPE, np.random.default_rng(0))
    return as_torch({"w": RawTensor(SHAPE, type_name, lambda: data.numpy().data)})["w"], floats


def source_of(tensor, **others):
    return open_matrix(Tensors({"weight": tensor} | others), "weight", SHAPE, GGUFConfig("gguf"))


@pytest.mark.parametrize("type_name", NATIVE)
def test_a_native_type_keeps_its_values_and_its_size(type_name):
    tensor, floats = stored(type_name)
    source = source_of(tensor)
    assert source.floats(ROWS).equal(floats)
    assert source.encoding.size(*SHAPE) == tensor.read(...).numel()
    for columns in (range(256, 768), range(384, 768), range(7, 300)):
        part = source.part(range(1, 4), columns).floats(slice(1, 3))
        assert part.equal(floats[2:4, columns.start : columns.stop])


@pytest.mark.parametrize("run", [128, 24])
@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K", "Q5_0", "MXFP4", "IQ3_S"])
def test_reordered_inputs_keep_their_values(type_name, run):
    tensor, floats = stored(type_name)
    order = torch.arange(768).view(2, -1, run).transpose(0, 1).flatten()
    assert source_of(tensor.take_columns(order)).floats(ROWS).equal(floats[:, order])


@pytest.mark.parametrize("type_name", WIDENED)
def test_any_other_type_is_widened(type_name):
    tensor, floats = stored(type_name)
    assert source_of(tensor).floats(ROWS).equal(floats)


def test_nvfp4_has_a_scale_for_the_whole_matrix():
    data = np.random.default_rng(0).integers(127, size=(5, 768 // 64 * 36), dtype=np.uint8)
    raw = {
        "tensor": RawTensor(SHAPE, "NVFP4", lambda: data.data),
        "scale": RawTensor((1,), "F32", lambda: np.array([0.25], np.float32).data),
    }
    floats = gguf.dequantize(data, gguf.GGMLQuantizationType.NVFP4)
    assert source_of(**as_torch(raw)).floats(ROWS).equal(torch.from_numpy(floats) / 4)


@pytest.mark.slow
@pytest.mark.parametrize("type_name", NATIVE)
def test_logprobs_match_transformers(tmp_path, type_name):
    assert worst_error(*quantised_llama(tmp_path, type_name)) < 1e-4


@pytest.mark.parametrize("settings", [{}, *slow({"tp_size": 2}, {"attn_type": "ref"})])
def test_a_mixture_of_types_matches_transformers(tmp_path, settings, caplog):
    file, model = quantised_llama(tmp_path, "Q6_K", "Q4_K", "Q5_0", "Q8_0")
    assert worst_error(file, model, **settings) < 1e-4
    assert "widened" not in caplog.text and "slower" not in caplog.text


@pytest.mark.slow
def test_the_log_says_what_widening_costs(tmp_path, caplog):
    assert worst_error(*quantised_llama(tmp_path, "IQ2_XS")) < 1e-4
    assert "IQ2_XS has no kernel" in caplog.text
    assert "0.2 MiB in the file take up to 1.4 MiB" in caplog.text


def test_a_type_that_the_package_cannot_read_is_refused(tmp_path):
    blocks = {"lm_head.weight": (torch.zeros(256, 18).byte(), gguf.GGMLQuantizationType.Q1_0)}
    with pytest.raises(ChituError, match=r"lm_head\.weight is stored as Q1_0"):
        LocalEngine(convert(save_checkpoint(tmp_path, "llama"), blocks))


@pytest.mark.slow
def test_a_plan_counts_each_tensor_in_its_own_type(tmp_path, capsys):
    file, model = quantised_llama(tmp_path, "Q6_K", "Q4_K", "Q2_K", "Q8_0")
    capsys.readouterr()
    plan(["--json", str(file)])
    result = json.loads(capsys.readouterr().out)
    assert result["parameters"] == model.num_parameters()
    in_file = sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    assert result["ranks"][0]["weight_bytes"] == in_file

    [output] = LocalEngine(file, skip_model_load=True).run(request(range(9), 2, logprobs=1))
    assert all(np.isfinite(entry.top[0][1]) for entry in output.logprobs)


@pytest.mark.slow
def test_preprocessed_weights_give_the_same_answer(tmp_path):
    file, _ = quantised_llama(tmp_path / "model", "Q6_K", "Q4_K", "MXFP4")
    preprocess(config_for(str(file)), tmp_path / "saved")
    saved, asked = (
        LocalEngine(tmp_path / "saved", skip_preprocess=True),
        request(range(40), 4, logprobs=1),
    )
    assert saved.run(asked) == LocalEngine(file).run(asked)
