"""A batch's input and storage, with no server."""

import errno
import io
import json
import os
import threading
import tracemalloc
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from chitu.server.batches.lines import (
    MAX_LINES,
    InvalidFileError,
    LineResult,
    count_requests,
    lock_journal,
    migrate_input,
    read_lines,
)
from chitu.server.batches.storage import (
    BatchJob,
    BatchObject,
    BatchStorage,
    StorageError,
    WriteBackoff,
    new_id,
    now,
)
from chitu.server.batches.worker import BatchWorker

URL, LIMIT = "/v1/completions", 2**20
ROWS = [
    {"custom_id": name, "method": "POST", "url": URL, "body": {"prompt": "龜\u2028é"}}
    for name in "abc"
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.rstrip().encode(),
        ("\n" + CLEAN.replace("\n", " \n\n \t\r\n")).encode(),
    ],
    ids=["clean", "BOM", "CRLF", "CR", "joined", "no last newline", "blank lines"],
)
def test_a_file_reads_as_the_clean_one(tmp_path, content):
    (tmp_path / "input").write_bytes(content)
    assert count_requests(tmp_path / "input", LIMIT) == 3
    lines = read_lines(tmp_path / "input", [URL], LIMIT)
    expected = [(row["custom_id"], row["body"]) for row in ROWS]
    assert [(line.custom_id, json.loads(line.body)) for line in lines] == expected


UNFIT = {
    "array": (json.dumps(ROWS).encode(), "JSON array.*jq"),
    "indented array": (json.dumps(ROWS, indent=2).encode("utf-8-sig"), "JSON array.*jq"),
    "array over the limit": (json.dumps(ROWS * 20_000).encode(), "JSON array"),
    "empty array": (b"[]", "JSON array"),
    "indented request": (json.dumps(ROWS[0], indent=2).encode(), "several lines.*jq"),
    "UTF-16": (CLEAN.encode("utf-16"), "not UTF-8: line 1 has the byte 0xff. Save"),
    "UTF-16LE": (json.dumps(ROWS[0]).encode("utf-16-le"), "not UTF-8.*UTF-16.*Save"),
    "UTF-16BE": (json.dumps(ROWS[0]).encode("utf-16-be"), "not UTF-8.*UTF-16.*Save"),
    "late stray byte": (CLEAN.encode("utf-8-sig") * 1000 + b"\r\n\xe9{", "line 3002 .* 0xe9"),
    "cut character": (CLEAN.encode() + "龜".encode()[:2], "not UTF-8: line 4"),
    "too many": (b"{}\n" * (MAX_LINES + 1), "more than 50,000"),
}


@pytest.mark.parametrize("name", UNFIT)
def test_an_unfit_file_is_told_the_cause(tmp_path, name):
    content, cause = UNFIT[name]
    (tmp_path / "input").write_bytes(content)
    with pytest.raises(InvalidFileError, match=cause):
        count_requests(tmp_path / "input", LIMIT)


def test_the_limit_of_a_line_is_in_bytes(tmp_path):
    (tmp_path / "input").write_bytes(CLEAN.encode())
    size = len(CLEAN.encode()) // 3 - 1
    assert not any(line.error for line in read_lines(tmp_path / "input", [URL], size))
    for limit in (size - 1, 30):
        lines = list(read_lines(tmp_path / "input", [URL], limit))
        assert [(line.number, line.custom_id) for line in lines] == [(1, "a"), (2, "b"), (3, "c")]
        assert all("serve.max_body_bytes" in line.error for line in lines)


def test_a_huge_line_is_never_held(tmp_path):
    path = tmp_path / "input"
    path.write_bytes(b"x" * 32 * LIMIT + b"\n" + CLEAN.encode())
    tracemalloc.start()
    try:
        assert count_requests(path, LIMIT) == 4
        ids = [line.custom_id for line in read_lines(path, [URL], LIMIT)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ids == [None, *"abc"] and peak < 8 * LIMIT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_an_input_of_format_1_is_migrated_once(tmp_path, encoding):
    path = tmp_path / "input"
    path.write_bytes(CLEAN.replace("\n", "\r\n\r").encode(encoding))
    (tmp_path / "journal").touch()
    with closing(lock_journal(tmp_path / "journal")) as journal:
        migrate_input(path, journal)
        written = path.stat().st_ino
        migrate_input(path, journal)
    assert path.stat().st_ino == written
    lines = [(line.number, json.loads(line.body)) for line in read_lines(path, [URL], LIMIT)]
    assert lines == [(number, ROWS[0]["body"]) for number in (1, 3, 5)]


def test_a_journal_cut_at_any_byte_keeps_its_whole_entries(tmp_path):
    path = tmp_path / "journal"
    path.touch()
    results = [LineResult(line, line != 2, msgspec.Raw(b'{"a":1}')) for line in (3, 1, 2)]
    with closing(lock_journal(path)) as journal:
        assert lock_journal(path) is None
        for result in results:
            journal.add(result)
        journal.flush()
    whole = path.read_bytes()

    for cut in range(len(whole)):
        path.write_bytes(whole[:cut])
        with closing(lock_journal(path)) as journal:
            missing = [result for result in results if result.line not in journal]
            assert missing == results[whole[:cut].count(b"\n") :]
            for result in missing:
                journal.add(result)
            assert [journal[result.line] for result in results] == results
            assert (journal.succeeded, journal.failed) == (2, 1)
        assert path.read_bytes() == whole


class Crash(BaseException):
    pass


class Answering:
    """Stands in for the routes, and refuses line b."""

    concurrency, max_body_bytes = 2, LIMIT

    def __init__(self):
        self.asked = []

    def start(self, line, _owner):
        self.asked.append(line.custom_id)
        future = Future()
        future.set_result(line.response_result(400 if line.custom_id == "b" else 200, "id", b"{}"))
        return future


def add_job(storage):
    batch = BatchObject(
        id=new_id("batch_"),
        model="model",
        endpoint=URL,
        input_file_id="file",
        completion_window="1h",
        metadata=None,
        created_at=now(),
        expires_at=now() + 3600,
    )
    job = BatchJob(batch=batch, checkpoint="checkpoint", output_lifetime=None)
    with storage.wrap_errors():
        namespace = storage.prepare("owner")
        namespace.add_job(job, io.BytesIO(CLEAN.encode()))
    return namespace, batch.id


def crash_at_rename(patch, number):
    renames = count()

    def rename(source, target):
        if next(renames) == number:
            raise Crash
        os.replace(source, target)  # noqa: PTH105
        return target

    for name in ("rename", "replace"):
        patch.setattr(Path, name, rename)


def assert_whole(namespace, id_):
    batch = namespace.batch(id_)
    assert (batch.status, batch.errors, namespace.jobs.ids()) == ("completed", None, [])
    assert namespace.files.ids() == [batch.output_file_id, batch.error_file_id]
    for file_id, names in zip(namespace.files.ids(), ("ac", "b"), strict=True):
        with namespace.open_file(file_id) as file:
            assert [json.loads(row)["custom_id"] for row in file] == [*names]


def test_a_crash_before_any_rename_loses_and_doubles_nothing(tmp_path, monkeypatch):
    crashes = 0
    while True:
        storage, submitter = BatchStorage(tmp_path / str(crashes)), Answering()
        namespace, id_ = add_job(storage)
        worker = BatchWorker(storage, submitter, threading.Event())
        with monkeypatch.context() as patch, suppress(Crash):
            crash_at_rename(patch, crashes)
            worker.run_job(namespace, id_)
            break
        crashes += 1
        worker.run_job(namespace, id_)

        assert_whole(namespace, id_)
        assert submitter.asked == [*"abc"]
    assert crashes >= 6


def fill_disk(patch, name, after):
    """Every call of `os.name` fails but the first few. A write takes 100 bytes at most."""
    calls, real = count(), getattr(os, name)

    def failing(*arguments):
        if next(calls) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*(each[:100] if isinstance(each, bytearray) else each for each in arguments))

    patch.setattr(os, name, failing)


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_failure_of_any_write_loses_and_repeats_nothing(tmp_path, monkeypatch, call):
    for good_calls in count():
        storage, submitter = BatchStorage(tmp_path / str(good_calls)), Answering()
        namespace, id_ = add_job(storage)
        worker = BatchWorker(storage, submitter, threading.Event())
        with monkeypatch.context() as patch:
            fill_disk(patch, call, good_calls)
            worker.run_job(namespace, id_)
            if not namespace.jobs.ids():
                break
            asked = list(submitter.asked)
            assert "No space left" in storage.backoff.cause(id_).message
            worker.run_job(namespace, id_)
            assert submitter.asked == asked
        worker.run_job(namespace, id_)

        assert_whole(namespace, id_)
        assert submitter.asked == [*"abc"] and storage.backoff.cause(id_) is None
    assert good_calls >= 4


def test_a_paused_batch_keeps_its_results_through_a_cancel(tmp_path, monkeypatch):
    storage, other = BatchStorage(tmp_path), Answering()
    namespace, id_ = add_job(storage)
    worker = BatchWorker(storage, Answering(), threading.Event())
    with monkeypatch.context() as patch:
        fill_disk(patch, "pwrite", 0)
        worker.run_job(namespace, id_)
    namespace.cancel(id_)
    BatchWorker(BatchStorage(tmp_path), other, threading.Event()).run_job(namespace, id_)
    assert namespace.batch(id_).status == "cancelling"

    worker.run_job(namespace, id_)
    batch = namespace.batch(id_)
    assert (batch.status, batch.request_counts.completed, other.asked) == ("cancelled", 1, [])


def test_a_pause_doubles_up_to_a_limit(monkeypatch):
    clock, lengths, paused = SimpleNamespace(now=0), [], WriteBackoff()
    monkeypatch.setattr(
        "chitu.server.batches.storage.time", SimpleNamespace(monotonic=lambda: clock.now)
    )
    for _ in range(6):
        paused.extend("id", OSError(errno.ENOSPC, "full"))
        start = clock.now
        while not paused.is_due("id"):
            clock.now += 1
        lengths.append(clock.now - start)
    assert lengths == [1, 2, 4, 8, 16, 16]


def test_the_batches_behind_one_that_resumes_are_no_longer_paused():
    paused = WriteBackoff()
    for id_ in ("first", "second"):
        paused.extend(id_, OSError(errno.ENOSPC, "full"))
    paused.end("never paused")
    assert paused.cause("second") and not paused.is_due("second")
    paused.end("first")
    assert paused.cause("second") is None and paused.is_due("second")


def test_a_record_is_removed_with_no_room_even_to_rename_it(tmp_path, monkeypatch):
    namespace, id_ = add_job(BatchStorage(tmp_path))
    for name in ("rename", "mkdir"):
        monkeypatch.setattr(Path, name, Mock(side_effect=OSError(errno.ENOSPC, "full")))
    namespace.jobs.remove(id_)
    assert not list(tmp_path.rglob("input")) and namespace.batch_ids() == []


def test_old_drafts_are_swept_away(tmp_path):
    storage = BatchStorage(tmp_path)
    old, recent = (tmp_path / "owners/owner/jobs/.drafts" / name for name in ("old", "recent"))
    old.mkdir(parents=True)
    recent.mkdir()
    os.utime(old, (0, 0))
    add_job(storage)
    assert list(old.parent.iterdir()) == [recent]


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "a file").touch()
    with pytest.raises(StorageError, match=r"serve\.storage_dir.*Not a directory"):
        add_job(BatchStorage(tmp_path / "a file" / "storage"))
