import os
import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from queue import SimpleQueue

import psutil
import pytest

from chitu.checkpoint import weight_files_at_hand
from chitu.config.compose import compose_config
from chitu.config.layout import LaunchArgs, RankInfo
from chitu.config.schema import Config, DebugConfig, ModelConfig
from chitu.engine.read_ahead import CHUNK, packs_early, read_ahead, reading_ahead
from chitu.frontend.process import EngineProcess
from chitu.utils.machine import ResourceLimit
from support.server import wait_until


def sparse(path, size):
    path.touch()
    os.truncate(path, size)
    return path


def bytes_read(process):
    """By the kernel's count."""
    return process.io_counters().read_chars


def config_of(location, **debug):
    return Config(models=ModelConfig(name="m", ckpt_dir=str(location)), debug=DebugConfig(**debug))


@pytest.mark.parametrize(
    ("limit", "reads", "expected"),
    [(9, 9, 2.75), (1.75, 9, 1.75), (1, 9, 1), (9, 1, 1), (9, 0, 0)],
    ids=["all", "limit", "limit of a whole chunk", "stopped", "stopped at once"],
)
def test_it_reads_until_the_end_the_limit_or_a_stop(tmp_path, limit, reads, expected):
    sizes = {"a": 1.5, "empty": 0, "b": 1, os.fsdecode(b"caf\xe9"): 0.25}
    files = [sparse(tmp_path / name, int(size * CHUNK)) for name, size in sizes.items()]
    asked = iter(range(99))
    before = bytes_read(psutil.Process())
    read_ahead(files, int(limit * CHUNK), lambda: next(asked) >= reads)
    assert (bytes_read(psutil.Process()) - before) / CHUNK == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("has_ended", "expected"), [(False, 2), (True, 0)])
def test_the_thread_keeps_to_half_of_the_memory_and_ends_with_its_block(
    tmp_path, monkeypatch, has_ended, expected
):
    monkeypatch.setattr(
        f"{read_ahead.__module__}.memory_budget", lambda: ResourceLimit(4 * CHUNK, "")
    )
    monkeypatch.setattr(threading, "excepthook", (errors := []).append)
    files = [bytes(sparse(tmp_path / "a", 3 * CHUNK)), bytes(tmp_path / "removed")]
    launches, others = SimpleQueue(), set(threading.enumerate())
    before = bytes_read(psutil.Process())
    with ExitStack() as block:
        block.enter_context(reading_ahead(launches.get))
        [thread] = set(threading.enumerate()) - others
        if has_ended:
            block.close()
        launches.put(LaunchArgs(config_of(tmp_path), RankInfo(), files))
        thread.join()
    assert (bytes_read(psutil.Process()) - before) / CHUNK == pytest.approx(expected, abs=0.05)
    assert errors == []


@pytest.mark.parametrize(
    ("overrides", "place", "has_driver", "expected"),
    [
        ([], {}, False, True),
        ([], {}, True, False),
        (["infer.device=cpu"], {}, True, True),
        (["quant=int8"], {}, False, False),
        (["infer.compress_weights=false"], {}, False, False),
        (["infer.tp_size=2"], {"local_size": 2}, False, False),
        ([], {"other_ranks": 1}, False, False),
        ([], {"shared_folder": "engines"}, False, False),
    ],
)
def test_only_a_lone_rank_that_compresses_packs_early(
    monkeypatch, overrides, place, has_driver, expected
):
    monkeypatch.setattr(f"{read_ahead.__module__}.has_gpu_driver", lambda: has_driver)
    assert packs_early(LaunchArgs(compose_config(overrides), RankInfo(**place), [])) == expected


def test_an_interrupted_launch_leaves_no_process_and_no_folder(tmp_path, monkeypatch):
    def interrupt(_):
        made.extend(Path(folder).iterdir())
        raise KeyboardInterrupt

    monkeypatch.setattr("chitu.frontend.process.weight_files_at_hand", interrupt)
    made, others = [], set(psutil.Process().children())
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a long name would not be used
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with pytest.raises(KeyboardInterrupt):
            EngineProcess(config_of(tmp_path))
        assert [path.exists() for path in made] == [False]
    assert set(psutil.Process().children()) <= others


def test_only_files_that_will_be_loaded_are_named(tmp_path):
    assert weight_files_at_hand(config_of(tmp_path)) == []
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "a", "y": "b"}}')
    first, _ = sparse(tmp_path / "a", 1), sparse(tmp_path / "stale.safetensors", 1)
    assert weight_files_at_hand(config_of(tmp_path)) == []
    second = sparse(tmp_path / "b", 1)
    assert weight_files_at_hand(config_of(tmp_path)) == [first, second]
    assert weight_files_at_hand(config_of(tmp_path, skip_model_load=True)) == []

    parts = [sparse(tmp_path / f"m-0000{i}-of-00002.gguf", 1) for i in (1, 2)]
    assert weight_files_at_hand(config_of(parts[1])) == parts
    parts[0].unlink()
    assert weight_files_at_hand(config_of(parts[1])) == []


@pytest.mark.slow
def test_an_engine_reads_its_weights_before_it_opens_the_model(tmp_path):
    """This one waits for its config.json for ever, and so never comes to load anything."""
    (tmp_path / "model.safetensors").symlink_to(sparse(tmp_path / "blob", size := 4 * CHUNK))
    os.mkfifo(tmp_path / "config.json")
    others = set(psutil.Process().children())
    with closing(EngineProcess(config_of(tmp_path))):
        [engine] = set(psutil.Process().children()) - others
        wait_until(lambda: bytes_read(engine) > size)
