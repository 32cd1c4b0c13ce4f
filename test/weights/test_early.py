"""Weights that were packed before the model existed give the bits of those packed after."""

import logging
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from chitu.checkpoint.hf import open_safetensors
from chitu.compat.translation import config_for
from chitu.config.layout import RankInfo
from chitu.engine import hardware
from chitu.engine.startup import start_engine
from chitu.ops.select import can_compress
from chitu.utils.machine import ResourceLimit
from chitu.weights.early import EarlyWeights
from chitu.weights.tensors import as_torch
from support.checkpoints import random_model, save_checkpoint
from support.engine import LocalEngine, request

pytestmark = pytest.mark.skipif(not can_compress("auto"), reason="these kernels compress nothing")

MIB = 1 << 20


def saved(folder, family, **sizes):
    save_checkpoint(folder, family, **sizes)
    random_model(family, **sizes).bfloat16().save_pretrained(folder)
    return folder / "model.safetensors"


def packed(file, limit=1 << 30, threads=2):
    early = EarlyWeights()
    early.pack([file], limit, threads)
    early.stop()
    return early


@pytest.fixture
def compare(monkeypatch, caplog):
    """Gives the share of the file's weights that the loader took over."""

    def answer(file, **settings):
        asked = request(range(2, 60), 4, logprobs=3, prompt_logprobs=1)
        [output] = LocalEngine(file.parent, **settings).run(asked)
        return output.tokens, output.logprobs, output.prompt_logprobs

    def compare(file, early, **settings):
        expected = answer(file, **settings)
        monkeypatch.setattr("support.engine.start_engine", partial(start_engine, early=early))
        with caplog.at_level(logging.INFO, "chitu"):
            assert answer(file, **settings) == expected
        return int(found[1]) if (found := re.search(r"(\d+)% of the weights", caplog.text)) else 0

    return compare


@pytest.mark.parametrize(
    ("family", "settings", "shares"),
    [
        ("llama", {}, [100]),
        ("qwen3", {}, [100]),  # tied
        ("phi3", {}, range(1, 100)),  # fused
        ("gpt2", {}, range(1, 100)),  # transposed
        ("qwen3_next", {}, range(1, 100)),  # with rows in another order
        ("llama", {"quant": "int8"}, [0]),
        ("llama", {"dtype": "float16"}, [0]),
    ],
)
def test_the_loader_takes_only_what_it_holds_as_stored(tmp_path, compare, family, settings, shares):
    file = saved(tmp_path, family)
    assert compare(file, packed(file), **settings) in shares


def test_the_loader_finishes_a_matrix_that_was_begun(tmp_path, monkeypatch, compare):
    """A read that fails stops the packing at a known place."""
    file = saved(tmp_path, "llama", vocab_size=2001)
    content, (tensors, _) = file.read_bytes(), open_safetensors(file)
    _, start, stop = next(iter(tensors.values())).extent
    os.truncate(file, (start + stop) // 2)
    monkeypatch.setattr("chitu.weights.early.open_safetensors", lambda _: (tensors, {}))
    monkeypatch.setattr("chitu.weights.early.identity_of", lambda _: [])
    early = packed(file)
    file.write_bytes(content)
    assert 0 < early.size < (stop - start) // 2
    assert 0 < compare(file, early) < 20


@pytest.fixture
def large(tmp_path):
    """Three matrices of 12 MiB once compressed, and two tensors that are none."""
    matrix, file = torch.randn(2048, 4096).bfloat16(), tmp_path / "model.safetensors"
    others = {"vector": matrix.flatten().clone(), "half": matrix.half()}
    save_file({name: matrix.clone() for name in "abc"} | others, file)
    return file


def test_it_keeps_to_its_limit_and_frees_what_is_not_taken(large):
    assert packed(large, 15 * MIB).size == 0
    assert packed(large, 40 * MIB).size / MIB == pytest.approx(24.5, abs=0.5)
    early, extent = packed(large), open_safetensors(large)[0]["b"].extent
    assert early.size / MIB == pytest.approx(36.5, abs=0.5)
    before = psutil.Process().memory_info().rss
    other = open_safetensors(large)[0]["c"].extent
    wanted = {"b": (extent, (2048, 4096)), "again": (extent, (2048, 4096))}
    taken = early.take(wanted | {"reshaped": (other, (4096, 2048))})
    assert {name: begun.rows for name, begun in taken.items()} == {"b": 2048}
    assert (before - psutil.Process().memory_info().rss) / MIB == pytest.approx(24, abs=2)


@pytest.mark.parametrize("in_place", [False, True])
def test_nothing_is_taken_from_a_file_that_has_been_saved_again(tmp_path, compare, in_place):
    file = saved(tmp_path, "llama")
    early, later = packed(file), tmp_path / "later"
    save_file({name: -tensor for name, tensor in load_file(file).items()}, later, {"format": "pt"})
    assert later.stat().st_size == file.stat().st_size
    file.write_bytes(later.read_bytes()) if in_place else later.replace(file)
    assert compare(file, early) == 0


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
def test_linux_is_told_not_to_refill_what_is_freed(large):
    def never_huge():
        found = re.findall(
            r"\nSize: +(\d+).*?VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.S
        )
        return sum(int(size) for size, flags in found if " nh" in flags) / 1024

    early, extent = packed(large), open_safetensors(large)[0]["b"].extent
    before, taken = never_huge(), early.take({"b": (extent, (2048, 4096))})
    assert taken and never_huge() - before == pytest.approx(24, abs=1)


def test_once_stopped_it_packs_nothing(large):
    early = EarlyWeights()
    early.stop()
    early.pack([large], 1 << 30, 1)
    assert early.size == 0


def test_its_memory_is_not_counted_twice(tmp_path, monkeypatch):
    early = packed(saved(tmp_path, "llama"))
    monkeypatch.setattr(hardware, "rank_budget", lambda _: ResourceLimit(8 << 30, ""))
    config = config_for(str(tmp_path), bind_thread_to_cpu="none", device="cpu")
    assert (
        hardware.open_hardware(config, RankInfo(), early).memory.amount - (8 << 30)
        == early.size
        > 0
    )


def test_a_tensor_that_a_family_changes_is_no_longer_the_file_s(large):
    tensor = as_torch(open_safetensors(large)[0])["a"]
    assert tensor.extent
    assert replace(tensor, read=lambda index: -tensor.read(index)).extent is None
