"""quant=int4: its search, its calibration, and the folder that keeps its results."""

import errno
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gguf import GGMLQuantizationType, quants
from transformers import AutoModelForCausalLM, AutoTokenizer

from chitu.checkpoint import architecture_at_hand, open_checkpoint
from chitu.compat.translation import config_for
from chitu.config.layout import Layout
from chitu.distributed.group import Ranks
from chitu.engine import calibration
from chitu.engine.model import imagine_model, open_model
from chitu.errors import ChituError
from chitu.models.builder import BuildContext
from chitu.ops.reference import Ops
from chitu.weights import int4_cache
from chitu.weights.formats.gguf import BLOCK_TYPES
from chitu.weights.int4 import Target
from support.checkpoints import FAMILIES, edit_tensors, save_checkpoint
from support.matrices import as_source

TYPES = ["Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_1"]
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_checkpoint(folder, "llama", num_hidden_layers=1, max_position_embeddings=64)


@pytest.fixture
def calibrations(monkeypatch):
    """Gets an entry for each."""
    calls, real = [], calibration.measure_importance
    monkeypatch.setattr(calibration, "measure_importance", lambda *a: calls.append(a) or real(*a))
    return calls


def fit(weights, type_, importance=None):
    source = Target(as_source(weights), BLOCK_TYPES[type_].encoding).fitted(importance)
    return source.floats(slice(0, len(weights)))


def target(folder, rank=0, **settings):
    config = config_for(str(folder), quant="int4", **settings)
    return BuildContext(Ops(), config, Ranks(Layout.of(config.infer), rank))


def held(folder, rank=0, **settings):
    matrices = open_model(target(folder, rank, **settings)).weights.matrices
    return {matrix: source.floats(slice(0, source.shape[0])) for matrix, source in matrices.items()}


def weights_of(folder):
    return torch.cat([each.flatten() for each in held(folder).values()])


def importance_of(folder, threads=1):
    return calibration.measure_importance(
        target(folder).settings, open_checkpoint(str(folder)), threads
    )


@pytest.mark.parametrize(
    ("type_", "theirs", "share"),
    [
        ("Q4_1", "Q4_1", 0.5),
        ("Q5_1", "Q5_1", 0.5),
        ("Q4_K", "Q4_1", 0.6),
        ("Q5_K", "Q5_1", 0.7),
        ("Q6_K", "Q5_1", 0.15),
    ],
)
def test_the_search_beats_gguf_rounding(type_, theirs, share):
    torch.manual_seed(0)
    weights, importance = torch.randn(40, 512) / 50, (2 * torch.randn(512)).exp()
    kind = GGMLQuantizationType[theirs]
    rounded = torch.from_numpy(quants.dequantize(quants.quantize(weights.numpy(), kind), kind))

    def error(result):
        return ((result - weights).square() * importance).sum()

    searched = error(fit(weights, type_, importance))
    assert searched < share * error(rounded)
    assert searched < 0.8 * error(fit(weights, type_, torch.ones(512)))


@pytest.mark.parametrize("type_", TYPES)
def test_odd_rows_and_unused_inputs_survive(type_):
    torch.manual_seed(0)
    weights = torch.randn(5, 256 if type_.endswith("K") else 77)
    weights[0], weights[1], weights[2] = 0, -0.3, weights[2].abs() + 5
    weights[3, :32] = 0
    for importance in (None, torch.zeros(weights.shape[1]), torch.eye(weights.shape[1])[3] * 1e9):
        errors = (fit(weights, type_, importance) - weights).abs().amax(1)
        assert (errors <= 0.12 * weights.abs().amax(1)).all()


@pytest.mark.parametrize("type_", TYPES)
def test_rows_are_the_same_however_they_are_read(type_):
    torch.manual_seed(0)
    weights, encoding = torch.randn(100, 8448), BLOCK_TYPES[type_].encoding
    source = Target(as_source(weights), encoding).fitted(torch.rand(8448))
    parts = [source.floats(slice(*ends)) for ends in [(0, 3), (3, 41), (41, 100)]]
    assert torch.cat(parts).equal(source.floats(slice(0, 100)))


def test_importance_is_the_mean_square_of_the_inputs_in_transformers(llama):
    model, inputs = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            rows = inputs[f"{name}.weight"] = []
            module.register_forward_pre_hook(lambda _, x, rows=rows: rows.append(x[0][0].detach()))
    tokenizer = AutoTokenizer.from_pretrained(llama)
    for chat in calibration.read_chats():
        model(torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"][:64]]))
    ours, on_three_threads = importance_of(llama), importance_of(llama, 3)
    for name, rows in inputs.items():
        torch.testing.assert_close(ours[name], torch.cat(rows).square().mean(0), rtol=0.02, atol=0)
        assert ours[name].equal(on_three_threads[name])


@pytest.mark.slow
def test_an_expert_that_the_text_never_reaches_is_like_the_others(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "deepseek_v3", max_position_embeddings=32)
    bias = torch.zeros(16).index_fill(0, torch.tensor(5), -100)
    edit_tensors(folder, lambda t: t | {"model.layers.1.mlp.gate.e_score_correction_bias": bias})
    importance = importance_of(folder)
    unreached = importance["model.layers.1.mlp.experts.5.up_proj.weight"]
    of_every_token = importance["model.layers.1.mlp.shared_experts.up_proj.weight"]
    torch.testing.assert_close(unreached, of_every_token)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_quantised_to_the_size_that_was_planned(tmp_path, family):
    folder = save_checkpoint(tmp_path / "model", family, max_position_embeddings=48)
    context = target(folder)
    ours = open_model(context).weights
    assert ours.size == imagine_model(architecture_at_hand(context.settings), context).weights.size
    floats = open_model(BuildContext(Ops(), config_for(str(folder), dtype="float32"), Ranks()))
    for (matrix, source), original in zip(
        ours.matrices.items(), floats.weights.matrices.values(), strict=True
    ):
        rows = slice(0, source.shape[0])
        assert source.encoding.low_bit == (matrix.role in ("projection", "table"))
        error = source.floats(rows) - original.floats(rows)
        assert error.norm() < 0.11 * original.floats(rows).norm()


@pytest.mark.slow
def test_a_rank_that_starts_alone_gets_its_part_of_the_same_weights(tmp_path, cache):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "max_position_embeddings": 32}
    folder = save_checkpoint(tmp_path / "model", "qwen3_moe", **sizes)
    whole = {matrix.name: weights for matrix, weights in held(folder).items()}
    for rank, layout in [(3, {"tp_size": 4}), (3, {"tp_size": 2, "pp_size": 2, "ep_size": 2})]:
        shutil.rmtree(cache)
        for matrix, weights in held(folder, rank, **layout).items():
            [shard] = matrix.shards
            assert weights.equal(whole[matrix.name][list(shard.rows)][:, list(shard.columns)])


def test_it_is_paid_for_once(llama, cache, calibrations, caplog):
    with ThreadPoolExecutor(2) as servers:
        first, second = servers.map(weights_of, [llama, llama])
    files = {path: path.stat().st_ino for path in cache.rglob("*")}
    with caplog.at_level(logging.INFO):
        assert first.equal(second) and first.equal(weights_of(llama))
    assert len(calibrations) == 1
    assert files == {path: path.stat().st_ino for path in cache.rglob("*")}
    assert f"MB of int4 weights are kept in {cache}/chitu/int4-v" in caplog.text


def test_another_name_for_the_checkpoint_finds_its_weights(llama, tmp_path, calibrations):
    (link := tmp_path / "link").symlink_to(llama)
    assert weights_of(llama).equal(weights_of(link)) and len(calibrations) == 1


def test_a_changed_checkpoint_is_quantised_again(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    before = weights_of(folder)
    edit_tensors(folder, lambda tensors: tensors | {UP: -tensors[UP]})
    assert (weights_of(folder) - before).abs().max() > 0.1


def test_damaged_files_are_made_again(llama, cache, caplog):
    expected = weights_of(llama)
    files = {path: path.read_bytes() for path in sorted(cache.rglob("*.safetensors"))}
    importance, flipped, cut, empty, swapped, *_, other = files
    for path in (importance, flipped):
        path.write_bytes(files[path][:-1] + bytes([files[path][-1] ^ 1]))
    cut.write_bytes(files[cut][:-9])
    empty.write_bytes(b"")
    swapped.write_bytes(files[other])
    (abandoned := cut.with_name("killed.partial")).touch()
    assert weights_of(llama).equal(expected)
    assert "4 cached files are damaged" in caplog.text
    assert files == {path: path.read_bytes() for path in files} and not abandoned.exists()


@pytest.mark.parametrize("fault", ["no folder", "nearly full", "fills up"])
def test_a_disk_that_takes_nothing_gives_the_same_weights(llama, cache, fault, monkeypatch, caplog):
    def fill_up(path, _):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = weights_of(llama)
    shutil.rmtree(cache)
    if fault == "no folder":
        cache.touch()
    elif fault == "nearly full":
        monkeypatch.setattr(int4_cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert weights_of(llama).equal(expected)
    assert "cannot keep the int4 weights" in caplog.text
    assert not any(path.is_file() and path.name != "lock" for path in cache.rglob("*"))


def test_random_weights_are_neither_calibrated_nor_kept(cache):
    matrices = open_model(target("Qwen3-8B", **{"debug.miniature": True})).weights.matrices
    assert {source.encoding.bits for source in matrices.values()} <= {4, 5, 6}
    assert not cache.exists()


def test_a_broken_template_leaves_plain_text(llama, tmp_path, caplog):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('no') }}")
    assert not importance_of(folder)[UP].equal(importance_of(llama)[UP])
    assert "calibrating on plain text" in caplog.text


def test_weights_that_are_not_numbers_are_refused(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_tensors(folder, lambda tensors: tensors | {UP: tensors[UP] * torch.nan})
    with pytest.raises(ChituError, match=r"inputs of .*down_proj.* are not finite"):
        weights_of(folder)
