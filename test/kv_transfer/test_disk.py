"""The prefix cache on disk, across engines that start one after another."""

import os
import random
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from chitu import LLM, SamplingParams
from chitu.errors import ChituError
from chitu.kv_transfer import disk
from chitu.kv_transfer.disk import PageFiles
from chitu.layers.attention import Attention
from chitu.protocol.messages import Sampling
from support.checkpoints import edit_tensors, save_checkpoint
from support.engine import LocalEngine, request
from support.pair import Pair

PROMPT = random.Random(0).choices(range(2, 256), k=100)
ASKED = request(PROMPT, 5, Sampling(seed=1), logprobs=3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    """A request's pages are on disk by the time that it has ended."""

    class Writer(ThreadPoolExecutor):
        def submit(self, *work, **options):
            future = super().submit(*work, **options)
            return future.result() or future if self._thread_name_prefix == "writer" else future

    monkeypatch.setattr(disk, "ThreadPoolExecutor", Writer)
    return lambda folder=model, **more: LocalEngine(
        folder, prefix_cache_dir=str(tmp_path / "kept"), **more
    )


def answer(output):
    return output.tokens, output.logprobs


def files_in(tmp_path):
    """The least recently used first."""
    return sorted((tmp_path / "kept").glob("*/*/*/*"), key=lambda path: path.stat().st_mtime)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"cache_type": "skew", "schedule_overlap": True}),
        ("gemma3_text", {"prefill_chunk_size": 30}),  # windows
        ("qwen3_5_text", {"page_size": 16}),  # snapshots
        pytest.param("llama", {"tp_size": 2, "pp_size": 2}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {"dp_size": 2, "ep_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_prompt_is_not_computed_again_after_a_restart(start, tmp_path, family, settings):
    folder, outputs = save_checkpoint(tmp_path / "model", family), []
    for count in (1, 3):
        with start(folder, **settings) as engine:
            outputs += engine.run(*[ASKED] * count)
    assert [output.cached_tokens for output in outputs] == [0, 96, 96, 96]
    assert all(answer(output) == answer(outputs[0]) for output in outputs)
    assert engine.load.prefilled_tokens == 3 * 4 and engine.load.cache_usage == 0


@pytest.mark.parametrize("damage", ["a bit", "cut", "empty", "another page"])
def test_a_damaged_page_is_computed_again(start, tmp_path, caplog, damage):
    [first] = start().run(ASKED)
    *_, fourth, third, _, _ = files_in(tmp_path)
    whole = fourth.read_bytes()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    spoilt = {"a bit": flipped, "cut": whole[:-1], "empty": b"", "another page": third.read_bytes()}
    fourth.write_bytes(spoilt[damage])
    [second] = start().run(ASKED)
    assert (second.cached_tokens, answer(second)) == (48, answer(first))
    assert "is damaged" in caplog.text and fourth.read_bytes() == whole


def test_pages_serve_only_their_own_weights_format_key_and_salt(
    start, model, tmp_path, monkeypatch
):
    def cached(asked=ASKED, **settings):
        return start(folder, **settings).run(asked)[0].cached_tokens

    shutil.copytree(model, folder := tmp_path / "model")
    assert [cached(), cached(max_reqs=3, num_threads=1, prefill_chunk_size=7)] == [0, 96]
    assert cached(quant="int8") == cached(kv_cache_dtype="fp8_e4m3") == cached(attn_type="ref") == 0
    assert (
        cached(replace(ASKED, extra_keys=("bob",)))
        == cached(replace(ASKED, extra_keys=("bob", "salt")))
        == 0
    )
    edit_tensors(
        folder, lambda tensors: {name: -x if "o_proj" in name else x for name, x in tensors.items()}
    )
    assert [cached(), cached()] == [0, 96]


def test_a_flush_removes_the_callers_files(start):
    engine, asked = start(), [replace(ASKED, extra_keys=(owner,)) for owner in ("ann", "bob")]
    engine.run(*asked)
    engine.engine.scheduler.flush_cache("ann")
    engine.run()
    assert [output.cached_tokens for output in start().run(*asked)] == [0, 96]


def test_a_flush_holds_for_the_next_request_and_for_other_settings(start):
    start(quant="int8").run(ASKED)
    (engine := start()).run(ASKED)
    engine.engine.scheduler.flush_cache(ASKED.extra_keys[0])
    engine.engine.step()
    assert (
        engine.run(ASKED)[0].cached_tokens == start(quant="int8").run(ASKED)[0].cached_tokens == 0
    )


@pytest.mark.parametrize("overlap", [False, True])
def test_a_queue_longer_than_memory_does_not_evict_its_own_loads(start, overlap):
    engine = start(max_total_tokens=352, max_seq_len=128, max_reqs=2, schedule_overlap=overlap)
    asked = [request([first, *PROMPT], 3) for first in range(2, 10)]
    engine.run(*asked)
    assert [output.cached_tokens for output in engine.run(*asked)] == [96] * 8


def test_the_folder_may_be_deleted_at_any_time(start, tmp_path):
    engine = start()
    shutil.rmtree(tmp_path / "kept")
    engine.run(ASKED)
    assert len(files_in(tmp_path)) == 6
    assert stat.S_IMODE((tmp_path / "kept/pages-1").stat().st_mode) == 0o700


def test_the_folder_keeps_to_its_limit_and_to_the_starts_of_recent_prompts(start, tmp_path):
    start().run(ASKED)
    limit = 10.5 * files_in(tmp_path)[0].stat().st_size
    engine, other = start(prefix_cache_gib=limit / 2**30), request(PROMPT[::-1], 1)
    engine.run(other)
    assert sum(path.stat().st_size for path in files_in(tmp_path)) <= limit
    assert [output.cached_tokens for output in start().run(other, ASKED)] == [96, 64]


def test_pages_that_memory_evicts_are_written_if_the_disk_has_lost_them(start, tmp_path):
    engine = start(max_total_tokens=112)
    [first] = engine.run(ASKED)
    for path in files_in(tmp_path):
        path.unlink()
    engine.run(request(PROMPT[::-1], 12))
    [again] = engine.run(ASKED)
    assert (again.cached_tokens, answer(again)) == (96, answer(first))


def test_others_go_on_while_pages_are_read_and_a_reader_can_hang_up(start, monkeypatch):
    def slow(*arguments):
        assert go.wait(60)
        return read(*arguments)

    other = request([5, 6, 7], 9)
    first, alone = start().run(ASKED, other)
    go, read, engine = threading.Event(), PageFiles.read, start(max_total_tokens=128)
    monkeypatch.setattr(PageFiles, "read", slow)
    scheduler = engine.engine.scheduler
    scheduler.add(replace(ASKED, id=100), 0.0)
    scheduler.add(replace(other, id=101), 0.0)
    tokens = [token for _ in range(9) for output in engine.engine.step() for token in output.tokens]
    assert tokens == alone.tokens and engine.load.waiting == 1
    scheduler.remove(100)
    go.set()
    assert answer(engine.run(ASKED)[0]) == answer(first) and engine.load.cache_usage == 0


@pytest.mark.slow
def test_the_last_pages_are_written_though_the_program_ends_at_once(model, tmp_path):
    cached = []
    for _ in range(2):
        with LLM(model, prefix_cache_dir=str(tmp_path), page_size=16) as llm:
            [result] = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1))
        cached.append(result.num_cached_tokens)
    assert cached == [0, 96]


def test_the_files_are_private(start, tmp_path):
    (root := tmp_path / "kept/pages-1").mkdir(parents=True)
    start().run(ASKED)
    assert {stat.S_IMODE(path.stat().st_mode) for path in [root, *root.rglob("*")]} == {
        0o600,
        0o700,
    }


def test_a_folder_that_cannot_be_used_is_refused(start, tmp_path, monkeypatch):
    (tmp_path / "kept").touch()
    with pytest.raises(ChituError, match=r"infer.prefix_cache_dir: can't use .*kept"):
        start()
    (tmp_path / "kept").unlink()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ChituError, match="belongs to another user"):
        start()


def test_a_full_disk_stops_nothing(start, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk, "_SPARE_BYTES", 1 << 60)
    assert len(start().run(ASKED)[0].tokens) == 5 and not files_in(tmp_path)
    assert caplog.text.count("there is no room for a page") == 1


@pytest.mark.slow
def test_a_stage_with_no_state_has_nothing_to_store_or_send(start, model, monkeypatch):
    build, attend = Attention.__init__, Attention.__call__

    def first_keeps_nothing(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.states = [] if ".0." in self.state.name else self.states

    def mix(self, x, batch):
        return attend(self, x, batch) if self.states else x

    monkeypatch.setattr(Attention, "__init__", first_keeps_nothing)
    monkeypatch.setattr(Attention, "__call__", mix)
    staged, outputs = {"pp_size": 2, "pp_layer_partition": [1, 1]}, []
    for _ in range(2):
        with start(**staged) as engine:
            outputs += engine.run(ASKED)
    with Pair(model, **staged) as pair:
        outputs += pair.run(ASKED)
    assert outputs[1].cached_tokens == 96
    assert all(answer(each) == answer(LocalEngine(model).run(ASKED)[0]) for each in outputs)
