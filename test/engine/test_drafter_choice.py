"""Which drafter `auto` takes, and that its memory is counted."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest

from chitu.compat.translation import config_for
from chitu.config.sources import presets
from chitu.engine.plan import _choose, _estimate_ranks
from support.checkpoints import edit_config, save_checkpoint, save_with_mtp
from support.engine import LocalEngine

GIB = 1 << 30
FINE_TUNE = str(Path(__file__).parent)  # any folder will do, as the preset gives the sizes


def choose(model, gib, **settings):
    config = config_for(model, **{"device": "cpu"} | settings)
    return _choose(config, config.models.architecture, int(gib * GIB))


@pytest.mark.parametrize(
    ("model", "gib", "settings", "drafter"),
    [
        ("SmolLM2-1.7B-Instruct", 16, {}, "model"),
        ("SmolLM2-1.7B-Instruct", 16, {"ckpt_dir": FINE_TUNE}, "self"),
        ("SmolLM2-1.7B-Instruct", 7, {"ckpt_dir": FINE_TUNE}, "ngram"),
        ("SmolLM2-1.7B-Instruct", 16, {"ckpt_dir": FINE_TUNE, "quant": "int4"}, "ngram"),
        ("SmolLM2-1.7B-Instruct", 4.4, {}, "ngram"),
        ("SmolLM2-1.7B-Instruct", 16, {"mtp_size": 1}, None),
        ("SmolLM2-1.7B-Instruct", 16, {"device": "cuda"}, None),
        ("SmolLM2-1.7B-Instruct", 16, {"device": "cuda", "mtp_size": 4}, "ngram"),
        ("SmolLM2-360M-Instruct", 16, {}, "self"),
        ("granite-3.1-1b-a400m-instruct", 64, {}, "ngram"),
        ("Qwen3.5-27B", 80, {"device": "cuda"}, "mtp"),
        ("Llama-3.1-8B", 64, {}, "model"),
    ],
)
def test_auto_takes_the_best_that_suits(model, gib, settings, drafter):
    assert choose(model, gib, **settings).name == drafter


def test_a_drafter_without_a_description_is_logged_by_its_name():
    choice = choose("SmolLM2-135M-Instruct", 8, drafter="ngram")
    added = replace(choice.config, infer=replace(choice.config.infer, drafter="repeat"))
    assert (str(choice), str(replace(choice, config=added))) == ("ngram", "repeat")


@pytest.mark.parametrize(
    ("drafter", "size"), [("self", 1.711e9 * 4.5 / 8), ("model", 143e6 + 380e6)]
)
def test_the_plan_takes_a_drafters_memory_from_the_cache(drafter, size):
    """The draft model has 8 caches of 2,048 tokens beside its weights."""
    [plain], [drafting] = (
        _estimate_ranks(choose("SmolLM2-1.7B-Instruct", 16, **settings), 16 * GIB)
        for settings in [{"mtp_size": 1}, {"drafter": drafter}]
    )
    assert drafting.drafter_bytes == pytest.approx(size, rel=0.05) and not plain.drafter_bytes
    assert plain.cache_bytes - drafting.cache_bytes == drafting.drafter_bytes


def test_mtp_is_taken_only_if_the_checkpoint_has_its_tensors(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    assert LocalEngine(save_with_mtp(tmp_path / "whole"), drafter="auto").ready.lookahead
    stripped = save_checkpoint(tmp_path / "stripped", "deepseek_v3")
    edit_config(stripped, lambda config: config | {"num_nextn_predict_layers": 1})
    assert not LocalEngine(stripped, drafter="auto").ready.lookahead
    assert "drafter: ngram; not mtp: the checkpoint lacks its MTP layer" in caplog.text


def test_a_presets_hub_id_gets_its_draft_model(tmp_path, monkeypatch):
    drafted = [preset for preset in presets().values() if preset.draft]
    assert [config_for(p.source).models.draft for p in drafted] == [p.draft for p in drafted]
    assert config_for("someone/Qwen3-8B").models.draft is None
    monkeypatch.chdir(tmp_path)
    Path("Qwen/Qwen3-8B").mkdir(parents=True)
    assert config_for("Qwen/Qwen3-8B").models.draft is None

    architecture = presets()["SmolLM2-1.7B-Instruct"].architecture
    config = config_for("HuggingFaceTB/SmolLM2-1.7B-Instruct", device="cpu")
    assert str(_choose(config, architecture, 16 * GIB)).startswith("model, SmolLM2-135M-Instruct")


def test_another_checkpoint_gets_the_presets_draft_model_only_if_it_asks():
    passed_over = choose("SmolLM2-1.7B-Instruct", 16, ckpt_dir=FINE_TUNE)
    assert "not model: models.ckpt_dir replaces" in str(passed_over)
    assert choose("SmolLM2-1.7B-Instruct", 16, ckpt_dir=FINE_TUNE, drafter="model").name == "model"


def test_a_presets_draft_model_that_cannot_be_had_is_passed_over():
    config = config_for("SmolLM2-1.7B-Instruct", device="cpu")
    config = replace(config, models=replace(config.models, draft="/nowhere/at/all"))
    choice = _choose(config, config.models.architecture, 16 * GIB)
    assert choice.name == "self" and "not model: " in str(choice)
