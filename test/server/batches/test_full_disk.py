"""Writes that really fail: on a small tmpfs, and beyond a limit on the size of a file."""

import errno
import json
import os
import resource
from pathlib import Path

import openai
import pytest

from support.mounts import python_with_mount
from support.server import Server, wait_until

pytestmark = pytest.mark.slow

COUNT, TOKENS = 100, 2
BODY = {"prompt": "Hi", "max_tokens": TOKENS, "ignore_eos": True}
CALL = {"method": "POST", "url": "/v1/completions", "body": BODY}
# 13 KB, whose results take about 55 KB.
CONTENT = "\n".join(json.dumps(CALL | {"custom_id": str(n)}) for n in range(COUNT)).encode()


def pause_of(server, batch):
    [error] = wait_until(lambda: server.openai.batches.retrieve(batch.id).errors).data
    assert error.code == "storage_unavailable" and "serve.storage_dir" in error.message
    return error.message


def assert_unavailable(cause, request):
    with pytest.raises(openai.InternalServerError, match=cause) as refusal:
        request()
    assert refusal.value.status_code == 503


def assert_whole(server, batch):
    batch = server.finished_batch(batch)
    assert (batch.status, batch.errors, batch.error_file_id) == ("completed", None, None)
    rows = server.openai.files.content(batch.output_file_id).read().splitlines()
    assert [json.loads(row)["custom_id"] for row in rows] == [str(n) for n in range(COUNT)]


def test_a_limit_on_the_size_of_a_file(checkpoint):
    with Server(checkpoint, "infer.max_reqs=1") as server:
        files = server.ready().openai.files
        large = files.create(file=CONTENT * 4, purpose="batch")
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2**15, most))

        batch = server.start_batch(CONTENT)
        assert "File too large" in pause_of(server, batch)
        generated = server.metric("generated_tokens_total")
        assert_unavailable("storage_dir.*too large", lambda: server.start_batch(CONTENT * 4))
        assert_unavailable("TMPDIR.*too large", lambda: server.start_batch(bytes(2**23)))
        fields = {"endpoint": "/v1/completions", "completion_window": "24h"}
        assert_unavailable(
            "storage_dir.*too large",
            lambda: server.openai.batches.create(input_file_id=large.id, **fields),
        )
        assert server.is_idle() and server.metric("generated_tokens_total") == generated

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))
        later = server.finished_batch(server.start_batch(b"\n"))
        assert server.openai.batches.retrieve(batch.id).completed_at <= later.failed_at
        assert_whole(server, batch)
        assert server.metric("generated_tokens_total") == COUNT * TOKENS
        assert "Traceback" not in server.log


def test_a_full_disk(checkpoint, tmp_path):
    python = python_with_mount("-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path)
    settings = (f"serve.storage_dir={tmp_path}", "infer.max_reqs=1")
    with Server(checkpoint, *settings, python=python) as server:
        files, batches = server.ready().openai.files, server.openai.batches
        disk = Path(f"/proc/{server.process.pid}/root{tmp_path}")
        ballast = files.create(file=bytes(2**19), purpose="user_data")
        server.engine.suspend()  # so that both batches are there when the disk fills
        running, queued = server.start_batch(CONTENT), server.start_batch(CONTENT)
        wait_until(lambda: batches.retrieve(running.id).status == "in_progress")
        with (disk / "filler").open("wb", buffering=0) as filler:
            filler.write(bytes(2**20))
        server.engine.resume()

        cause = os.strerror(errno.ENOSPC)
        assert cause in pause_of(server, running) and cause in pause_of(server, queued)
        assert_unavailable(f"storage_dir.*{cause}", lambda: server.start_batch(CONTENT))
        assert batches.cancel(queued.id).status == "cancelling"
        assert server.complete("Hi", max_tokens=1).choices

        assert files.delete(ballast.id).deleted
        assert_whole(server, running)
        queued = server.finished_batch(queued)
        assert (queued.status, queued.errors) == ("cancelled", None)
        kept = COUNT + queued.request_counts.completed
        assert server.metric("generated_tokens_total") < (kept + 5) * TOKENS  # a few were aborted
        assert "Traceback" not in server.log
