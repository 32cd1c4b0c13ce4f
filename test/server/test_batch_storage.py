"""A batch's input and storage, with no server."""

import io
import json
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
import pytest

from chitu.server.batches.journal import Result, claim
from chitu.server.batches.lines import read_lines
from chitu.server.batches.records import Batch, Job, new_id, now
from chitu.server.batches.shelf import StorageError
from chitu.server.batches.storage import Storage
from chitu.server.batches.worker import Worker

URL = "/v1/completions"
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
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.rstrip().encode(),
        ("\n" + CLEAN.replace("\n", " \n\n \t\r\n")).encode(),
    ],
    ids=["clean", "BOM", "CRLF", "CR", "joined", "UTF-16", "no last newline", "blank lines"],
)
def test_a_file_reads_as_the_clean_one(tmp_path, content):
    (tmp_path / "input").write_bytes(content)
    lines = read_lines(tmp_path / "input", URL)
    expected = [(row["custom_id"], row["body"]) for row in ROWS]
    assert [(line.custom_id, json.loads(line.body)) for line in lines] == expected


def test_a_journal_cut_at_any_byte_keeps_its_whole_entries(tmp_path):
    path = tmp_path / "journal"
    path.touch()
    results = [Result(line, line != 2, msgspec.Raw(b'{"a":1}')) for line in (3, 1, 2)]
    with claim(path) as journal, claim(path) as rival:
        assert rival is None
        for result in results:
            journal.add(result)
    whole = path.read_bytes()

    for cut in range(len(whole)):
        path.write_bytes(whole[:cut])
        with claim(path) as journal:
            missing = [result for result in results if result.line not in journal]
            assert missing == results[whole[:cut].count(b"\n") :]
            for result in missing:
                journal.add(result)
            assert (journal.succeeded, journal.failed) == (2, 1)
        assert path.read_bytes() == whole


class Crash(BaseException):
    pass


class Answering:
    """Stands in for the routes, and refuses line b."""

    concurrency = 1

    def __init__(self):
        self.asked = []

    def start(self, _, line):
        self.asked.append(line.custom_id)
        future = Future()
        future.set_result(line.answered(400 if line.custom_id == "b" else 200, "id", b"{}"))
        return future


def add_job(storage):
    batch = Batch(
        id=new_id("batch_"),
        model="model",
        endpoint=URL,
        input_file_id="file",
        completion_window="1h",
        metadata=None,
        created_at=now(),
        expires_at=now() + 3600,
    )
    job = Job(batch=batch, checkpoint="checkpoint", output_lifetime=None)
    storage.add_job(job, io.BytesIO(CLEAN.encode()))
    return batch.id


def crash_at_rename(patch, number):
    renames = count()

    def rename(source, target):
        if next(renames) == number:
            raise Crash
        os.replace(source, target)  # noqa: PTH105

    for name in ("rename", "replace"):
        patch.setattr(Path, name, rename)


def test_a_crash_before_any_rename_loses_and_doubles_nothing(tmp_path, monkeypatch):
    crashes = 0
    while True:
        storage, caller = Storage(tmp_path / str(crashes)), Answering()
        id_ = add_job(storage)
        worker = Worker(storage, caller, threading.Event())
        with monkeypatch.context() as patch, suppress(Crash):
            crash_at_rename(patch, crashes)
            worker.take(id_)
            break
        crashes += 1
        worker.take(id_)

        batch = storage.batch(id_)
        assert (batch.status, caller.asked, storage.jobs.ids()) == ("completed", [*"abc"], [])
        assert storage.files.ids() == [batch.output_file_id, batch.error_file_id]
        for file_id, names in zip(storage.files.ids(), ("ac", "b"), strict=True):
            with storage.open_file(file_id) as file:
                assert [json.loads(row)["custom_id"] for row in file] == [*names]
    assert crashes >= 6


def test_old_drafts_are_swept_away(tmp_path):
    storage = Storage(tmp_path)
    old, recent = (tmp_path / "jobs" / ".drafts" / name for name in ("old", "recent"))
    old.mkdir(parents=True)
    recent.mkdir()
    os.utime(old, (0, 0))
    add_job(storage)
    assert list(old.parent.iterdir()) == [recent]


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "a file").touch()
    with pytest.raises(StorageError, match=r"serve\.storage_dir.*Not a directory"):
        add_job(Storage(tmp_path / "a file" / "storage"))
