"""script/preprocess_and_save.py, and loading what it saves."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from chitu.checkpoint import open_checkpoint
from chitu.cli import preprocess
from chitu.compat.translation import config_for
from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.ops.encoding import Encoded, Encoding
from chitu.ops.reference import PlainMatrix
from chitu.text.loading import load_tokenizer
from chitu.weights.parameters import Parameters
from chitu.weights.preprocessed import open_preprocessed, save
from support import single_req
from support.checkpoints import save_checkpoint, save_with_mtp
from support.engine import LocalEngine, request

SCRIPT = Path(__file__).parents[2] / "script/preprocess_and_save.py"
SETTINGS = {"quant": "int4", "mtp_size": 2}


def answer(folder, **overrides):
    return LocalEngine(folder, **overrides).run(request(range(40), 9, logprobs=3))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def saved(original, tmp_path_factory):
    target = tmp_path_factory.mktemp("saved") / "new" / "model"
    model = ["models=auto", f"models.ckpt_dir={original}", "quant=int4", "infer.mtp_size=2"]
    subprocess.run([sys.executable, SCRIPT, *model, "--output", target], check=True)
    return target


def test_a_prompt_encoder_is_kept(tmp_path):
    folder, name = save_checkpoint(tmp_path / "model", "deepseek_v32"), "encoding/encoding_dsv32.py"
    (folder / name).parent.mkdir()
    (folder / name).write_text("wording = 'ours'")
    preprocess.preprocess(config_for(folder), tmp_path / "saved")
    assert (tmp_path / "saved" / name).read_text() == "wording = 'ours'"


def test_it_loads_to_the_same_bits(original, saved):
    expected = answer(original, **SETTINGS)
    assert answer(saved, skip_preprocess=True, **SETTINGS) == expected
    assert answer(saved, skip_preprocess=True, quant="int4") == expected  # without its MTP layer
    assert (saved / "tokenizer.json").read_bytes() == (original / "tokenizer.json").read_bytes()
    assert (saved / "rank-0.chitu").stat().st_size < (
        original / "model.safetensors"
    ).stat().st_size / 3


def test_it_keeps_what_a_gpu_holds_compactly_and_a_cpu_gets_the_same_bits(tmp_path):
    settings = {"dtype": "bfloat16", "max_seq_len": 64}
    config = config_for("DeepSeek-R1", miniature=True, **settings)
    preprocess.preprocess(config, tmp_path / "saved")
    with safe_open(tmp_path / "saved/rank-0.chitu", "pt") as file:
        encodings = json.loads(file.metadata()["header"])["encodings"]
    kinds = {(name.rsplit(".", 2)[1], each.get("block_rows")) for name, each in encodings.items()}
    assert ("up_proj", 128) in kinds and ("up_proj", None) not in kinds
    expected = answer("DeepSeek-R1", miniature=True, **settings)
    assert answer(tmp_path / "saved", skip_preprocess=True, **settings) == expected


def test_format_version_1_opens():
    """The folder was saved from a tiny random GPTQ model with scattered groups."""
    folder = Path(__file__).with_name("preprocessed-v1")
    [output] = answer(folder, skip_preprocess=True, dtype="float32", mla_absorb="none")
    assert output.tokens == [40, 40, 40, 40, 40, 40, 40, 40, 40]
    assert output.logprobs[-1].value == pytest.approx(-1.7998, abs=1e-3)


def test_a_folder_of_two_ranks_in_version_1_repeats_the_run_that_was_saved_with_it():
    """Both came from chitu 8036893 and a tiny random DeepSeek. Never make them again."""
    folder = Path(__file__).with_name("preprocessed-v1-ranks")
    run = single_req.load(folder.with_name("saved-run-v1.json"))
    assert (run.model, run.precision) == ("tiny-deepseek", "float32")
    tokenizer = load_tokenizer(ModelConfig(ckpt_dir=str(folder)))
    prompts = [tokenizer.encode(text, add_special_tokens=True) for text in single_req.PROMPTS]
    assert prompts == [sample.prompt for sample in run.samples]
    settings = {"skip_preprocess": True, "quant": "int4", "dtype": "float32", "tp_size": 2}
    with LocalEngine(folder, **settings) as engine:
        outputs = engine.run(*(request(prompt, 3, logprobs=256) for prompt in prompts))
    for sample, output in zip(run.samples, outputs, strict=True):
        assert output.tokens == sample.tokens
        for saved, entry in zip(sample.logprobs, output.logprobs, strict=True):
            assert len(saved) == single_req.ALTERNATIVES
            ours = {token: value for token, value in entry.top if token in saved}
            assert ours == pytest.approx(saved, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant": None}, "saved with quant=int4"),
        ({"dtype": "float16", "mla_absorb": "none"}, "dtype=bfloat16 infer.mla_absorb=absorb-with"),
        ({"skip_preprocess": False}, "add skip_preprocess=true"),
    ],
)
def test_a_mismatch_is_refused(saved, change, message):
    with pytest.raises(ChituError, match=message):
        LocalEngine(saved, **{"skip_preprocess": True} | SETTINGS | change)


def test_other_files_are_refused(original, saved, tmp_path):
    with pytest.raises(ChituError, match=r"has no rank-0\.chitu"):
        LocalEngine(original, skip_preprocess=True)
    path = shutil.copytree(saved, tmp_path / "copy") / "rank-0.chitu"
    with safe_open(saved / path.name, "pt") as file:
        save_file(load_file(saved / path.name), path, file.metadata() | {"version": "2"})
    with pytest.raises(ChituError, match="format version 2"):
        LocalEngine(path.parent, skip_preprocess=True, **SETTINGS)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ChituError, match="truncated"):
        LocalEngine(path.parent, skip_preprocess=True, **SETTINGS)


def test_a_failed_save_leaves_nothing_and_nothing_is_overwritten(original, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    with pytest.raises(ChituError, match="exists"):
        preprocess.preprocess(config_for(str(original)), original)
    monkeypatch.setattr(preprocess.os, "fsync", fail)
    with pytest.raises(ChituError, match="the disk is full"):
        preprocess.preprocess(config_for(str(original)), tmp_path / "model")
    assert not any(tmp_path.iterdir())


def test_every_field_of_an_encoding_is_saved(tmp_path):
    encoding = Encoding(
        "uint5",
        16,
        torch.uint8,
        zero=16,
        has_offsets=True,
        scale_bits=6,
        scale_zero=32,
        super_size=64,
        super_dtype=torch.float32,
    )
    parameters, config = Parameters(), config_for("Qwen3-8B")
    matrix = parameters.matrix("up", 3, 128)
    rows = Encoded._make(p if p is None else p.random_(256) for p in encoding.empty(3, 128))
    matrix.value = PlainMatrix(matrix.shape, encoding, None)
    matrix.value.write_rows(0, rows)
    (tmp_path / "config.json").touch()
    save(parameters, config, tmp_path / "rank-0.chitu")
    checkpoint = open_checkpoint(str(tmp_path))
    source = open_preprocessed(parameters, config, checkpoint, 0).matrices[matrix]
    assert source.encoding == encoding
    whole = encoding.decode(rows, 128)
    assert source.floats(slice(0, 3)).equal(whole)
    assert source.part(range(3), range(20, 100)).floats(slice(0, 3)).equal(whole[:, 20:100])
