"""Who reaches which files and batches, in a folder that began in format 1.

The fixture was written by chitu 8036893, serving SMOLLM, which was killed in the middle of each
batch that is in progress. Its batches expire in 2054. Their metadata names them.
"""

import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from chitu.config.schema import ApiKey, ServeConfig
from chitu.protocol.messages import ANONYMOUS
from chitu.server.batches.routes import StorageView
from chitu.server.batches.storage import BatchStorage
from chitu.server.batches.worker import BatchWorker
from chitu.server.middleware import owner_of
from support.mounts import python_with_mount
from support.server import SMOLLM, Server, wait_until

FIXTURE = Path(__file__).parent / "fixtures" / "storage_format_1"
FIRST, SECOND, NO_KEY = "first-secret", "second-secret", "none"
CLIENT_KEYS = (FIRST, SECOND, NO_KEY)


def records(folder):
    return [json.loads(path.read_bytes()) for path in sorted(FIXTURE.glob(f"{folder}/*/*.json"))]


FILES = [file for file in records("files") if file["filename"] != "expired.txt"]
FINISHED = records("batches")
UNFINISHED = {job["batch"]["metadata"]["name"]: job["batch"] for job in records("jobs")}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It lets in clients with no key, who are one more owner."""
    folder = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("owners") / "storage")
    keys = json.dumps([{"key": key} for key in (FIRST, SECOND)])
    settings = (f"serve.storage_dir={folder}", "infer.max_reqs=4", "infer.max_seq_len=256")
    access = (f"serve.api_keys={keys}", "serve.validate_api_key=false")
    with Server(SMOLLM, *settings, *access, key=SECOND) as server:
        server.storage = folder
        yield server.ready()
        assert "Traceback" not in server.log


def call(server, key, route, method="GET", **request):
    headers = {"Authorization": f"Bearer {key}"}
    return server.http.request(method, f"/v1/{route}", headers=headers, **request)


def listed(server, key):
    pages = (call(server, key, f"{route}?limit=100").json() for route in ("files", "batches"))
    return {record["id"] for page in pages for record in page["data"]}


def rows(server, key, file_id):
    content = call(server, key, f"files/{file_id}/content").content if file_id else b""
    return [json.loads(row) for row in content.splitlines()]


def upload(server, key, *bodies):
    calls = [
        {"custom_id": str(n), "method": "POST", "url": "/v1/completions", "body": body}
        for n, body in enumerate(bodies)
    ]
    form = {"files": {"file": "\n".join(map(json.dumps, calls))}, "data": {"purpose": "batch"}}
    return call(server, key, "files", "POST", **form).json()["id"]


def start(server, key, file_id):
    fields = {"input_file_id": file_id, "endpoint": "/v1/completions"}
    return call(server, key, "batches", "POST", json=fields)


def finished(server, key, batch):
    wait_until(lambda: call(server, key, f"batches/{batch['id']}").json()["completed_at"])
    return call(server, key, f"batches/{batch['id']}").json()


def assert_reads_whole(server, key):
    assert len(FILES) == 11 and [each["status"] for each in FINISHED] == ["completed", "cancelled"]
    for file in FILES:
        assert call(server, key, f"files/{file['id']}").json() == file
        data = (FIXTURE / "files" / file["id"] / "data").read_bytes()
        assert call(server, key, f"files/{file['id']}/content").content == data
    for batch in FINISHED:
        assert call(server, key, f"batches/{batch['id']}").json() == batch


@pytest.mark.parametrize("key", CLIENT_KEYS)
@pytest.mark.slow
def test_everyone_reaches_format_1_by_id_and_the_first_key_lists_it(server, key):
    assert_reads_whole(server, key)
    old = {record["id"] for record in (*FILES, *FINISHED, *UNFINISHED.values())}
    assert old & listed(server, key) == (old if key == FIRST else set())


@pytest.mark.parametrize("keys", [(), (ApiKey(key=FIRST),)], ids=["no key", "one key"])
def test_everyone_lists_format_1_unless_there_are_several_keys(keys):
    for owner in (ANONYMOUS, owner_of(FIRST)):
        access = StorageView(BatchStorage(FIXTURE), owner, ServeConfig(api_keys=keys))
        assert (len(access.file_ids()), len(access.batch_ids())) == (12, 6)


@pytest.mark.parametrize(
    ("name", "answered", "unreadable"),
    [
        ("partial", "01234", []),
        ("utf-16", "01234", []),
        ("stray bytes", "0235", ["Line 2", "Line 5"]),
        ("queued utf-16", "01", []),
    ],
)
def test_a_batch_of_format_1_goes_on_from_its_journal(server, name, answered, unreadable):
    batch = finished(server, SECOND, UNFINISHED[name])
    output, errors = (rows(server, NO_KEY, batch[f"{end}_file_id"]) for end in ("output", "error"))
    assert [row["custom_id"] for row in output] == [f"é{n}" for n in answered]
    assert [row["error"]["message"][:6] for row in errors] == unreadable
    assert all("not UTF-8" in row["error"]["message"] for row in errors[1:])
    journal = (FIXTURE / "jobs" / batch["id"] / "journal").read_bytes().splitlines()
    assert all(json.loads(entry)[2] in output + errors for entry in journal)


def test_only_an_owned_record_changes_the_format(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "storage")
    storage, id_ = BatchStorage(folder), UNFINISHED["partial"]["id"]
    access = StorageView(storage, ANONYMOUS, ServeConfig())
    access.remove_file(FILES[0]["id"])
    access.cancel(id_)
    submitter = SimpleNamespace(max_body_bytes=1000)
    BatchWorker(storage, submitter, threading.Event()).run_job(storage.unowned, id_)
    assert (access.file(FILES[0]["id"]), access.batch(id_).status) == (None, "cancelled")
    assert (folder / "FORMAT").read_text() == "1\n"

    # A server of format 1 that is past its check of FORMAT still looks only in the old place.
    file = access.add_file("name", "batch", [b"x"], None)
    assert (folder / "FORMAT").read_text() == "2\n" and not (folder / "files" / file.id).exists()


@pytest.mark.slow
def test_a_read_only_folder_of_format_1(checkpoint):
    python = python_with_mount("--bind", "-o", "ro", FIXTURE, FIXTURE)
    with Server(checkpoint, f"serve.storage_dir={FIXTURE}", python=python) as server:
        assert_reads_whole(server.ready(), NO_KEY)
        assert len(listed(server, NO_KEY)) == 17
        reply = call(server, NO_KEY, f"files/{FILES[0]['id']}", "DELETE")
        assert reply.status_code == 503 and "Read-only" in reply.text


@pytest.mark.parametrize("owner", CLIENT_KEYS)
def test_anothers_record_is_as_one_that_does_not_exist(server, owner):
    input_id = upload(server, owner, {"prompt": "Hi", "max_tokens": 1}, {"n": 0})
    batch = start(server, owner, input_id).json()
    others = [key for key in CLIENT_KEYS if key != owner]

    def assert_hidden(id_, ask):
        missing = id_[:-16] + "0" * 16
        for key in others:
            reply = ask(key, id_)
            assert reply.status_code == 404
            assert reply.text == ask(key, missing).text.replace(missing, id_)

    assert_hidden(batch["id"], lambda key, id_: call(server, key, f"batches/{id_}/cancel", "POST"))
    batch = finished(server, owner, batch)
    assert_hidden(batch["id"], lambda key, id_: call(server, key, f"batches/{id_}"))
    files = [input_id, batch["output_file_id"], batch["error_file_id"]]
    for file_id in files:
        assert_hidden(file_id, lambda key, id_: call(server, key, f"files/{id_}"))
        assert_hidden(file_id, lambda key, id_: call(server, key, f"files/{id_}/content"))
        assert_hidden(file_id, lambda key, id_: call(server, key, f"files/{id_}", "DELETE"))
        assert_hidden(file_id, lambda key, id_: start(server, key, id_))
    ids = {batch["id"], *files}
    assert ids <= listed(server, owner)
    assert not any(ids & listed(server, key) for key in others)


def test_no_key_is_stored_and_no_owner_is_shown(server):
    batch = start(server, SECOND, upload(server, SECOND, {"prompt": "Hi", "max_tokens": 1})).json()
    output = rows(server, SECOND, finished(server, SECOND, batch)["output_file_id"])
    shown = [output, *(call(server, SECOND, route).text for route in ("files", "batches"))]
    assert owner_of(SECOND) not in str(shown)
    wait_until(lambda: not list(server.storage.rglob("journal")))
    for path in server.storage.rglob("*"):
        assert SECOND not in str(path)
        assert not path.is_file() or SECOND.encode() not in path.read_bytes()


def test_a_batch_of_an_unowned_file_is_its_makers(server):
    batch = start(server, SECOND, UNFINISHED["partial"]["input_file_id"]).json()
    output_id = finished(server, SECOND, batch)["output_file_id"]
    assert len(rows(server, SECOND, output_id)) == 5
    for route in (f"batches/{batch['id']}", f"files/{output_id}"):
        assert call(server, FIRST, route).status_code == 404


def test_lines_use_their_owners_prefix_cache(server):
    body = {"prompt": [11] * 100, "max_tokens": 1}
    assert call(server, FIRST, "completions", "POST", json=body).status_code == 200
    hits = []
    for key in CLIENT_KEYS:
        batch = finished(server, key, start(server, key, upload(server, key, body)).json())
        [row] = rows(server, key, batch["output_file_id"])
        hits.append(row["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0)
    assert hits == [True, False, False]
