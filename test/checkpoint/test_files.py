"""Parts of tensors, read from files that stay open."""

import os

import psutil
import pytest
import torch
from safetensors.torch import save_file

from chitu.checkpoint import base
from chitu.checkpoint.hf import HFCheckpoint
from chitu.errors import ChituError
from chitu.weights.tensors import open_tensors

WEIGHT = torch.arange(1100 * 300, dtype=torch.float32).view(1100, 300)  # too large to be copied


@pytest.fixture
def weight(tmp_path):
    save_file({"a": torch.ones(3), "w": WEIGHT}, tmp_path / "model.safetensors")
    return open_tensors(HFCheckpoint(str(tmp_path)))["w"]


@pytest.mark.parametrize(
    "index",
    [
        *(..., slice(7, 9), slice(5, 5000), slice(-2, None), slice(9, 7), slice(1, None, 2)),
        (slice(3, 900), slice(10, 20)),
    ],
    ids=str,
)
def test_a_part_is_the_readers_own_copy(weight, index):
    weight.read(index).zero_()
    assert weight.read(index).equal(WEIGHT[index])


def test_a_file_is_opened_once_and_small_parts_are_not_mapped(weight, tmp_path, monkeypatch):
    weight.read(slice(1))
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.delattr(base.mmap, "mmap")
    assert torch.cat([weight.read(slice(i, i + 100)) for i in range(0, 1100, 100)]).equal(WEIGHT)


def test_many_shards_take_few_descriptors_and_leave_none(tmp_path):
    def held():
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    for number in range(50):
        save_file({str(number): torch.tensor([number])}, tmp_path / f"{number}.safetensors")
    stored = open_tensors(HFCheckpoint(str(tmp_path)))
    assert [stored[str(number)].read(...).item() for number in range(50)] == [*range(50)]
    assert held() == base._OPEN_FILES
    del stored
    assert held() == 0


def test_a_file_that_shrinks_is_an_error(weight, tmp_path):
    os.truncate(tmp_path / "model.safetensors", 4096)
    with pytest.raises(ChituError, match="is truncated"):
        weight.read(slice(10))
