import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from chitu.config.checkpoint import fetch_metadata, fetch_weights, read_json
from chitu.errors import ChituError

COMMIT, LATER = "c" * 40, "d" * 40
METADATA = ["config.json", "tokenizer.json", "chat_template.jinja"]
SHARDS = ["model-1.safetensors", "model-2.safetensors", "model.safetensors.index.json"]
CLUTTER = ["pytorch_model.bin", "consolidated.safetensors", "original/a.safetensors", "code.py"]
REPOS = {
    "org/sharded": [*METADATA, *SHARDS, *CLUTTER],
    "org/old": [*METADATA, "pytorch_model.bin", "training_args.bin"],
    "org/gguf": [*METADATA, "model.gguf"],
    "org/gated": METADATA,
    "org/mirrored": [*METADATA, *SHARDS],
    "org/unlisted": METADATA,
    "org/tokenizer": ["tokenizer.json"],
}
FETCH = """
import sys
from chitu.config import checkpoint
try:
    print(getattr(checkpoint, sys.argv[1])(sys.argv[2]))
except checkpoint.ChituError as error:
    print(error)
"""


class HubHandler(BaseHTTPRequestHandler):
    """The Hub's routes for a repo's commit, its listing and its files, each holding its name."""

    def do_GET(self):
        self.server.requests.append(self.path)
        route = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        repo, action, name = "/".join(route[1:3]), route[3:4], "/".join(route[5:])
        if repo not in REPOS:
            self.reply(404, "", "RepoNotFound")
        elif action == ["revision"]:
            self.reply(200, json.dumps({"id": repo, "sha": LATER if "mirror" in repo else COMMIT}))
        elif LATER in route or (repo, action) == ("org/unlisted", ["tree"]):
            self.reply(404, "")
        elif action == ["tree"]:
            files = [
                {"type": "file", "path": n, "size": len(n), "oid": COMMIT} for n in REPOS[repo]
            ]
            self.reply(200, json.dumps(files))
        elif repo == "org/gated":
            self.reply(401, "", "GatedRepo")
        elif name not in REPOS[repo]:
            self.reply(404, "", "EntryNotFound")
        else:
            self.reply(200, name)

    do_HEAD = do_GET

    def reply(self, status, text, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(text))
        self.send_header("ETag", hashlib.sha1(text.encode()).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests = []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def start(function, repo):
    """In a process of its own, because the Hub's client reads the environment on import."""
    command = [sys.executable, "-c", FETCH, function, repo]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def result(process):
    return process.communicate(timeout=120)[0].strip()


def fetch(function, repo):
    return result(start(function, repo))


def contents(folder):
    return {path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    folder = fetch("fetch_metadata", "org/sharded")
    assert contents(folder) == {*METADATA}
    assert fetch("fetch_weights", "org/sharded") == folder
    assert contents(folder) == {*METADATA, *SHARDS}
    hub.requests.clear()
    assert fetch("fetch_weights", "org/sharded") == folder
    assert hub.requests == []


def test_two_processes_finish_an_interrupted_download(hub):
    folder = fetch("fetch_weights", "org/sharded")
    for name in ("model-2.safetensors", "tokenizer.json"):
        Path(folder, name).resolve().unlink()
        Path(folder, name).unlink()
    both = [start("fetch_weights", "org/sharded"), start("fetch_metadata", "org/sharded")]
    assert [result(process) for process in both] == [folder, folder]
    assert contents(folder) == {*METADATA, *SHARDS}


def test_a_mirror_that_names_a_commit_which_it_lacks(hub):
    folder = fetch("fetch_weights", "org/mirrored")
    assert contents(folder) == {*METADATA, *SHARDS}
    hub.requests.clear()
    assert (fetch("fetch_weights", "org/mirrored"), hub.requests) == (folder, [])


def test_a_repo_with_only_a_tokenizer(hub):
    assert contents(fetch("fetch_metadata", "org/tokenizer")) == {"tokenizer.json"}


def test_bin_files_are_the_fallback(hub):
    assert contents(fetch("fetch_weights", "org/old")) == {*METADATA, "pytorch_model.bin"}


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        ("org/gguf", "has no weights that chitu reads"),
        ("org/gated", "is gated: accept its terms"),
        ("org/unlisted", "cannot download org/unlisted ("),
        ("org/typo", "neither a folder nor a model on the Hub"),
    ],
)
def test_a_repo_that_cannot_be_used(hub, repo, message):
    assert message in fetch("fetch_weights", repo)


def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    assert fetch("fetch_metadata", "org/old").startswith("cannot download org/old (")


def test_a_folder_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert fetch_metadata("~") == fetch_weights(str(tmp_path)) == tmp_path


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(ChituError, match="neither a folder nor a Hub id"):
        fetch_metadata(str(tmp_path / "missing"))
    with pytest.raises(ChituError, match="is a file"):
        fetch_weights(__file__)


def test_json_with_a_bom(tmp_path):
    (tmp_path / "a.json").write_text('{"a": "龜"}\r\n', encoding="utf-8-sig")
    assert read_json(tmp_path / "a.json") == {"a": "龜"}


@pytest.mark.parametrize(
    ("text", "message"), [(None, "cannot read"), ("{", "not valid JSON"), ("[]", "a JSON object")]
)
def test_broken_json(tmp_path, text, message):
    if text:
        (tmp_path / "a.json").write_text(text)
    with pytest.raises(ChituError, match=message):
        read_json(tmp_path / "a.json")
