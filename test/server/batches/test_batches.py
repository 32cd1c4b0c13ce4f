import json
import re

import openai
import pytest

from support.server import Server, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
QUICK = {"prompt": "Hi", "max_tokens": 2}
SLOW = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True}
ENDLESS = {"prompt": "Hi", "max_tokens": 16000, "ignore_eos": True}


def line(custom_id, body=QUICK, url=COMPLETIONS, **changes):
    fields = {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}
    return json.dumps(fields | changes).encode() + b"\n"


def lines(bodies):
    return b"".join(line(index, body) for index, body in enumerate(bodies))


def results(server, file_id):
    return [json.loads(row) for row in server.openai.files.content(file_id).read().splitlines()]


def completed(server, batch):
    return server.openai.batches.retrieve(batch.id).request_counts.completed


def assert_each_line_once(server, batch, count):
    batch = server.finished_batch(batch)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    ids = [row["custom_id"] for row in results(server, batch.output_file_id)]
    assert ids == [str(index) for index in range(count)]


def test_lines_are_answered_as_requests_are(tiny):
    bodies = [
        {"messages": [{"role": "user", "content": f"龜 {n}"}], "max_tokens": 9 - n, "seed": n}
        for n in range(8)
    ]
    content = b"".join(line(n, body, CHAT) for n, body in enumerate(bodies))
    lifetime = {"anchor": "created_at", "seconds": 3600}
    batch = tiny.start_batch(content, CHAT, metadata={"for": "me"}, output_expires_after=lifetime)
    tiny.openai.files.delete(batch.input_file_id)

    assert_each_line_once(tiny, batch, 8)
    batch = tiny.finished_batch(batch)
    assert batch.metadata == {"for": "me"} and batch.expires_at == batch.created_at + 86400
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert dict(batch.request_counts) == {"total": 8, "completed": 8, "failed": 0}
    output = tiny.openai.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at) == ("batch_output", output.created_at + 3600)
    for body, row in zip(bodies, results(tiny, output.id), strict=True):
        assert (
            row["response"]["body"]["choices"] == tiny.http.post(CHAT, json=body).json()["choices"]
        )
    with pytest.raises(openai.ConflictError, match="completed"):
        tiny.openai.batches.cancel(batch.id)


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}),
    ],
)
def test_other_apis(tiny, url, body):
    batch = tiny.finished_batch(tiny.start_batch(line(0, body | {"temperature": 0}, url), url))
    [row] = results(tiny, batch.output_file_id)
    assert row["response"]["body"]["usage"]["output_tokens"] == 3


def test_a_bad_line_fails_alone(tiny):
    bad = [
        (b"{not json\n", None, "Line 2: .*JSON"),
        (b"[]\n", None, "Line 3: .*object"),
        (line("long", {"prompt": "x" * 2**24}), "long", "Line 4: .*serve.max_body_bytes"),
        (b"[" * 10000 + b"\n", None, "Line 5: .*nested"),
        (line("first"), "first", "Line 6: custom_id"),
        (line("get", method="GET"), "get", "Line 7: method"),
        (line("elsewhere", url="/flush_cache"), "elsewhere", "Line 8: url"),
        (line("stream", QUICK | {"stream": True}), "stream", "Line 9: body.stream"),
        (line("empty", None), "empty", "Line 10: .*body"),
    ]
    content = [
        line("first"),
        *(row for row, _, _ in bad),
        line("n", QUICK | {"n": 0}),
        line("last"),
    ]
    batch = tiny.finished_batch(tiny.start_batch(b"".join(content)))

    assert dict(batch.request_counts) == {"total": 12, "completed": 2, "failed": 10}
    assert [row["custom_id"] for row in results(tiny, batch.output_file_id)] == ["first", "last"]
    *unsent, refused = results(tiny, batch.error_file_id)
    for row, (_, custom_id, message) in zip(unsent, bad, strict=True):
        assert row["custom_id"] == custom_id and re.match(message, row["error"]["message"])
    assert refused["response"]["status_code"] == 400
    assert refused["response"]["body"]["error"]["param"] == "n"


def test_lines_as_pandas_and_people_write_them(tiny):
    body = {"prompt": "Hi", "max_tokens": 1.0, "n": 2.0, "seed": 7.0, "ignore_eos": True}
    content = [line(n, body, method=method) for n, method in enumerate(("post", "Post", "POST"))]
    batch = tiny.start_batch(b"".join(content))
    assert_each_line_once(tiny, batch, 3)
    rows = results(tiny, tiny.finished_batch(batch).output_file_id)
    assert [row["response"]["body"]["usage"]["completion_tokens"] for row in rows] == [2] * 3


@pytest.mark.parametrize(
    ("content", "code", "cause"),
    [
        (b"\r\n\n", "empty_file", "no requests"),
        (b"[" + line(0).strip() + b"]", "invalid_json_line", "JSON array"),
        (line(0) + b'{"custom_id": "\xe9"}\n', "invalid_encoding", "not UTF-8: line 2"),
    ],
    ids=["empty", "array", "Latin-1"],
)
def test_an_unfit_file_fails_its_batch(tiny, content, code, cause):
    batch = tiny.finished_batch(tiny.start_batch(content))
    [error] = batch.errors.data
    assert (batch.status, error.code) == ("failed", code) and cause in error.message


def test_a_batch_that_cannot_be_made(tiny):
    with pytest.raises(openai.BadRequestError, match="endpoint"):
        tiny.start_batch(line(0), "/v1/embeddings")
    with pytest.raises(openai.BadRequestError, match="completion_window"):
        tiny.start_batch(line(0), window="soon")
    wrong = tiny.openai.files.create(file=line(0), purpose="user_data")
    for file_id, error in [(wrong.id, openai.BadRequestError), ("file-0", openai.NotFoundError)]:
        with pytest.raises(error):
            tiny.openai.batches.create(
                input_file_id=file_id, endpoint=COMPLETIONS, completion_window="24h"
            )


def test_a_running_batch_leaves_room_and_can_be_cancelled(tiny):
    running = tiny.start_batch(lines([QUICK] + [ENDLESS] * 50))
    queued = tiny.start_batch(line(0))
    wait_until(lambda: completed(tiny, running) and tiny.metric("running_requests") == 3)
    assert tiny.metric("waiting_requests") == 0
    assert tiny.complete("Hi", max_tokens=2).choices
    assert [each.id for each in tiny.openai.batches.list(limit=1)][:2] == [queued.id, running.id]

    tiny.openai.batches.cancel(queued.id)
    assert tiny.finished_batch(queued).status == "cancelled"
    assert tiny.openai.batches.cancel(running.id).status in ("cancelling", "cancelled")
    batch = tiny.finished_batch(running)
    assert batch.status == "cancelled" and batch.cancelling_at <= batch.cancelled_at
    done, left = results(tiny, batch.output_file_id), results(tiny, batch.error_file_id)
    assert sorted(int(row["custom_id"]) for row in done + left) == list(range(51))
    assert {row["error"]["code"] for row in left} == {"batch_cancelled"}
    wait_until(tiny.is_idle)


def test_a_later_request_goes_before_a_line(tiny):
    """Both wait for one place. Whichever runs second finds the other's prompt in the cache."""
    prompt = [11] * 100
    with tiny.complete(stream=True, n=3, **ENDLESS):
        with tiny.complete(stream=True, **ENDLESS):
            batch = tiny.start_batch(line(0, {"prompt": prompt, "max_tokens": 1}))
            wait_until(lambda: tiny.metric("waiting_requests") == 1)
            stream = tiny.complete(prompt, max_tokens=1, stream=True)
            wait_until(lambda: tiny.metric("waiting_requests") == 2)
        assert list(stream)
        [row] = results(tiny, tiny.finished_batch(batch).output_file_id)
    assert row["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_a_batch_expires(tiny):
    batch = tiny.finished_batch(tiny.start_batch(lines([ENDLESS] * 50), window="1s"))
    assert batch.status == "expired" and batch.expired_at >= batch.expires_at
    assert results(tiny, batch.error_file_id)[-1]["error"]["code"] == "batch_expired"
    wait_until(tiny.is_idle)


@pytest.mark.slow
def test_a_batch_outlives_its_servers(checkpoint, tmp_path):
    """The first is killed, the second loses its engine, and the third is asked to stop."""
    kept = f"serve.storage_dir={tmp_path / 'kept'}"
    count, done, batch = 300, 0, None
    for end in (Server.kill, lambda s: s.engine.kill(), lambda s: s.process.terminate()):
        with Server(checkpoint, kept, "infer.max_reqs=1") as server:
            server.ready()
            if batch is None:
                assert not (tmp_path / "kept").exists()
                batch = server.start_batch(lines([SLOW] * count))
            done = completed(server, batch)
            wait_until(lambda: completed(server, batch) > done)  # noqa: B023
            end(server)
            server.exit_status()
            assert "Traceback" not in server.log

    with Server(checkpoint, kept) as server:
        assert_each_line_once(server.ready(), batch, count)
        assert 0 < server.metric("generated_tokens_total") < (count - done) * SLOW["max_tokens"]


@pytest.mark.slow
def test_servers_that_share_a_folder(tiny, checkpoint):
    shared = f"serve.storage_dir={tiny.storage}"
    with (
        Server(checkpoint, shared) as twin,
        Server(checkpoint, shared, "serve.served_model_name=another") as other,
    ):
        servers = [tiny, twin.ready(), other.ready()]
        wait_until(tiny.is_idle)
        before = sum(server.metric("generated_tokens_total") for server in servers)
        for batch in [server.start_batch(lines([SLOW] * 20)) for server in (tiny, twin, tiny)]:
            assert_each_line_once(other, batch, 20)
        after = [server.metric("generated_tokens_total") for server in servers]
        assert (sum(after) - before, after[-1]) == (60 * SLOW["max_tokens"], 0)

        # With its only server gone, a batch waits, and any other server can call it off.
        other.engine.suspend()
        orphan = other.start_batch(line(0))
        other.kill()
        assert_each_line_once(twin, twin.start_batch(line(0)), 1)
        assert twin.openai.batches.cancel(orphan.id).request_counts.completed == 0
        assert twin.finished_batch(orphan).status == "cancelled"
