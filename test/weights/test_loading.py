"""Checkpoints in every form that we read, and the broken ones that we must refuse."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from chitu.checkpoint import hf
from chitu.errors import ChituError
from support.checkpoints import edit_config, edit_tensors, mtp_layer, random_model, save_checkpoint
from support.engine import LocalEngine, request, worst_error

UP = "model.layers.1.mlp.up_proj.weight"


def answer(folder, **overrides):
    return LocalEngine(folder, **overrides).run(request(range(40), 4, logprobs=3))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_every_file_format_gives_the_same_model(tmp_path, family):
    model = random_model(family)
    model.save_pretrained(tmp_path / "whole")
    expected = answer(tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert answer(tmp_path / "shards", load_threads=1) == expected

    # A pickle holds a tied head too, and older ones hold rotary frequencies.
    state = model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(3)}
    for zipped in (True, False):
        folder = tmp_path / f"bin-{zipped}"
        model.config.save_pretrained(folder)
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        assert answer(folder) == expected


def two_models():
    first, second = random_model("llama"), random_model("llama")
    second.model.norm.weight.data.neg_()
    return first, second


def error_against_transformers(folder):
    return worst_error(folder, AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("sizes", [("200KB", "1GB"), ("1GB", "200KB"), ("200KB", "500KB")])
def test_a_folder_saved_twice_is_what_transformers_loads(tmp_path, caplog, sizes, copied):
    """A save removes old shards, but neither an index nor a whole file. A copy removes nothing."""
    folder, (first, second) = tmp_path / "model", two_models()
    first.save_pretrained(folder, max_shard_size=sizes[0])
    second.save_pretrained(tmp_path / "new" if copied else folder, max_shard_size=sizes[1])
    if copied:
        shutil.copytree(tmp_path / "new", folder, dirs_exist_ok=True)
    assert error_against_transformers(folder) < 1e-4
    has_both = sizes[0] == "1GB" or (copied and sizes[1] == "1GB")
    assert ("model.safetensors has shards beside it" in caplog.text) == has_both


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "best/whole.safetensors"])
def test_the_config_may_name_its_weights(tmp_path, name):
    first, second = two_models()
    first.save_pretrained(tmp_path)
    (second if "index" in name else first).save_pretrained(tmp_path, max_shard_size="200KB")
    second.save_pretrained(tmp_path / "best")
    (tmp_path / "best/model.safetensors").rename(tmp_path / "best/whole.safetensors")
    edit_config(tmp_path, lambda config: config | {"transformers_weights": name})
    assert error_against_transformers(tmp_path) < 1e-4
    assert worst_error(tmp_path, second) < 1e-4


def test_an_mtp_layer_saved_whole_after_shards(tmp_path):
    main, draft = save_checkpoint(tmp_path / "main", "deepseek_v3"), tmp_path / "draft"
    random_model("deepseek_v3").save_pretrained(draft, max_shard_size="500KB")
    tensors, _ = mtp_layer(draft)
    edit_tensors(draft, lambda _: tensors)
    assert (draft / "model.safetensors.index.json").exists()
    engine = LocalEngine(main, mtp_size=2, mtp_path=str(draft))
    assert engine.run(request(range(40), 4))[0].tokens == answer(main)[0].tokens


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("for_drafts", [False, True])
def test_an_adapter_is_refused_before_any_weights(tmp_path, monkeypatch, alone, for_drafts):
    main, adapted = save_checkpoint(tmp_path / "main", "deepseek_v3"), tmp_path / "adapted"
    adapted.mkdir() if alone else shutil.copytree(main, adapted)
    (adapted / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    shutil.copy(main / "model.safetensors", adapted / "adapter_model.safetensors")
    monkeypatch.setattr("chitu.checkpoint.hf._fetch_weights", pytest.fail)
    settings = {"mtp_size": 2, "mtp_path": str(adapted)} if for_drafts else {}
    with pytest.raises(
        ChituError, match=r"adapted holds an adapter \(adapter_config.* serve.lora_modules"
    ):
        LocalEngine(main if for_drafts else adapted, **settings)


def test_load_format_chooses_between_the_files_of_a_folder(tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path)
    expected = answer(tmp_path)
    with pytest.raises(ChituError, match=r"holds no weights \(pytorch_model"):
        answer(tmp_path, load_format="bin")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").write_bytes(b"broken")
    assert answer(tmp_path, load_format="bin") == expected


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_16_bit_weights_widen_exactly(tmp_path, stored):
    model = random_model("qwen2").to(stored)
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide")
    assert answer(tmp_path / "narrow", dtype="float32") == answer(
        tmp_path / "wide", dtype="float32"
    )


def test_keep_dtype_in_checkpoint(tmp_path, caplog):
    save_checkpoint(tmp_path, "llama")

    def error(**overrides):
        prompt = request(range(100), prompt_logprobs=0)
        [exact] = LocalEngine(tmp_path, dtype="float32").run(prompt)
        [rounded] = LocalEngine(tmp_path, **overrides).run(prompt)
        pairs = zip(exact.prompt_logprobs, rounded.prompt_logprobs, strict=True)
        return sum(abs(a.value - b.value) for a, b in pairs)

    kept = error(keep_dtype_in_checkpoint=True)
    assert kept < error() / 1.5
    assert error(keep_dtype_in_checkpoint=True, use_float32_rotary=True) < kept
    assert "weights are float32, not bfloat16: keeping them" in caplog.text
    assert "weights are float32, not bfloat16: converting them" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != UP}, f"lacks {UP}"),
        (lambda t: t | {"model.extra.bias": torch.ones(1)}, "no place for .* model.extra.bias"),
        (lambda t: t | {UP: t[UP].T.contiguous()}, rf"{UP} has shape \[128, 176\].*\[176, 128\]"),
        (lambda t: t | {UP: t[UP].to(torch.int8)}, f"{UP} is stored as int8"),
        (lambda t: t | {"lm_head.weight": torch.ones(256, 128)}, "ties lm_head.weight .* differ"),
    ],
)
def test_every_tensor_is_accounted_for(tmp_path, change, message):
    edit_tensors(save_checkpoint(tmp_path, "qwen3"), change)
    with pytest.raises(ChituError, match=message):
        LocalEngine(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, message):
    safe = save_checkpoint(tmp_path, "llama") / "model.safetensors"
    if name != safe.name:
        torch.save(load_file(safe), tmp_path / name)
        safe.unlink()
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ChituError, match=f"{name} is .*{message}"):
        LocalEngine(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    random_model("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(ChituError, match=f"{shard.name} is missing"):
        LocalEngine(tmp_path)


def test_a_pickle_may_hold_only_weights(tmp_path):
    (save_checkpoint(tmp_path, "llama") / "model.safetensors").unlink()
    torch.save({"weights": Path("not a tensor")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ChituError, match="objects other than weights"):
        LocalEngine(tmp_path)


def test_random_weights_need_no_file_and_follow_the_seed(tmp_path):
    (save_checkpoint(tmp_path, "qwen2") / "model.safetensors").unlink()
    with pytest.raises(ChituError, match="holds no weights"):
        LocalEngine(tmp_path)
    first, again, other = (answer(tmp_path, skip_model_load=True, seed=s) for s in (1, 1, 2))
    assert first == again != other


def test_a_header_is_parsed_once(tmp_path, monkeypatch):
    """For each read instead, loading would take the square of the number of experts."""
    opened, safe_open = [], hf.safe_open
    monkeypatch.setattr(hf, "safe_open", lambda *how: opened.append(how) or safe_open(*how))
    LocalEngine(save_checkpoint(tmp_path, "mixtral"))
    assert len(opened) == 1
