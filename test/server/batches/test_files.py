import shutil

import openai
import pytest

from support.server import wait_until


def test_a_files_life(tiny):
    content = bytes(range(256)) * 5000
    file = tiny.openai.files.create(file=("../数据.jsonl", content), purpose="batch")
    assert (file.object, file.filename, file.bytes) == ("file", "../数据.jsonl", len(content))
    assert tiny.openai.files.retrieve(file.id) == file
    assert tiny.openai.files.content(file.id).read() == content
    assert tiny.storage.stat().st_mode & 0o777 == 0o700

    assert tiny.openai.files.delete(file.id).deleted
    for route in ("retrieve", "content", "delete"):
        with pytest.raises(openai.NotFoundError, match=file.id):
            getattr(tiny.openai.files, route)(file.id)
    assert not list(tiny.storage.rglob(file.id))


def test_listing_in_pages(tiny):
    files = tiny.openai.files
    ids = [files.create(file=b"x", purpose="evals").id for _ in range(5)]
    files.create(file=b"x", purpose="batch")
    assert [file.id for file in files.list(purpose="evals", limit=2, order="asc")] == ids
    assert [files.delete(file.id).id for file in files.list(purpose="evals", limit=2)] == ids[::-1]
    with pytest.raises(openai.BadRequestError, match="limit"):
        files.list(limit=0)


def test_a_file_expires(tiny):
    lifetime = {"anchor": "created_at", "seconds": 1}
    file = tiny.openai.files.create(file=b"x", purpose="batch", expires_after=lifetime)
    assert file.expires_at == file.created_at + 1
    wait_until(lambda: file.id not in [each.id for each in tiny.openai.files.list()])
    assert not list(tiny.storage.rglob(file.id))


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"json": {"purpose": "batch"}}, "multipart"),
        ({"files": {"file": b"x"}}, "purpose"),
        ({"files": {"file": b"x"}, "data": {"purpose": "lunch"}}, "purpose"),
        ({"files": {"other": b"x"}, "data": {"purpose": "batch"}}, "file"),
        ({"files": {"file": (None, b"x")}, "data": {"purpose": "batch"}}, "file"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, "boundary"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data; boundary=b"}}, "read"),
    ],
)
def test_a_bad_upload(tiny, request_, cause):
    reply = tiny.http.post("/v1/files", **request_)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("id_", ["%2e%2e", ".drafts", "%00", "x" * 5000], ids=lambda id_: id_[:9])
def test_an_id_names_no_other_path(tiny, id_):
    for method, route in [("DELETE", "files"), ("GET", "files"), ("GET", "batches")]:
        assert tiny.http.request(method, f"/v1/{route}/{id_}").status_code == 404


def test_a_damaged_record_is_named_by_its_id(tiny):
    file = tiny.openai.files.create(file=b"x", purpose="batch")
    [folder] = tiny.storage.rglob(file.id)
    (folder / "record.json").write_text("{")
    reply = tiny.http.get(f"/v1/files/{file.id}")
    shutil.rmtree(folder)
    assert reply.status_code == 503 and f"{file.id} is damaged" in reply.text
    assert "owners" not in reply.text


def test_a_newer_format_is_refused_and_the_rest_still_works(tiny):
    tiny.openai.files.create(file=b"x", purpose="batch")
    marker = tiny.storage / "FORMAT"
    assert marker.read_text() == "2\n"
    marker.write_text("3\n")
    try:
        with pytest.raises(openai.InternalServerError, match=r"format 3.*Upgrade"):
            tiny.openai.files.create(file=b"x", purpose="batch")
        wait_until(lambda: "storage format 3" in tiny.log)
        assert tiny.complete("Hi", max_tokens=1).choices
    finally:
        marker.write_text("2\n")
