import hashlib
import json
import math
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from chitu.checkpoint import architecture_at_hand, open_checkpoint
from chitu.checkpoint.hf import read_json, weight_files
from chitu.config.schema import Config, ModelConfig
from chitu.errors import ChituError
from support.server import free_port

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
    "org/twice": [*METADATA, *SHARDS, "model.safetensors"],
    "org/stale": [*METADATA, *SHARDS, "model-3.safetensors", "tokenizers/large.json"],
    "org/named": [*METADATA, "model.safetensors", "best/[1].safetensors"],
    "org/loose": [*METADATA, *SHARDS[:2], "consolidated.safetensors"],
    "org/adapted": [*METADATA, *SHARDS, "adapter_config.json", "adapter_model.safetensors"],
    "org/unknown": [*METADATA, *SHARDS],
    "org/large": [*METADATA, *SHARDS, *CLUTTER],
    "org/both": [*METADATA, "tekken.json"],
    "org/tekken": ["config.json", "tekken.json", *SHARDS],
    "org/kimi": ["config.json", "tiktoken.model", "tokenization_kimi.py", *SHARDS],
    "org/older": ["config.json", "tokenizer.model", "vocab.json", "merges.txt"],
    "org/adapter": ["adapter_config.json", "adapter_model.safetensors"],
}
JSON = {
    "config.json": {},
    "model.safetensors.index.json": {"weight_map": dict(enumerate(SHARDS[:2]))},
}
FETCH = """
import sys
from chitu.checkpoint import open_checkpoint
from chitu.errors import ChituError
try:
    print(open_checkpoint(sys.argv[2]).hf_folder(weights=sys.argv[1] == "weights"))
except ChituError as error:
    print(error)
"""
AT_HAND = """
import sys
from chitu.checkpoint import weight_files_at_hand
from chitu.config.schema import Config, ModelConfig
config = Config(models=ModelConfig(name="m", source=sys.argv[1]))
print(*(file.name for file in weight_files_at_hand(config)))
"""


def text_of(repo, name):
    if repo == "org/large" and name.endswith((".safetensors", "tokenizer.json")):
        return name.ljust(3_000_000)
    if (repo, name) == ("org/unknown", "config.json"):
        return json.dumps({"model_type": "gemma3n", "quantization_config": {"quant_method": "hqq"}})
    if (repo, name) == ("org/unknown", "tokenizer.json"):
        return Tokenizer(models.WordLevel({"a": 0}, "a")).to_str()
    if (repo, name) == ("org/named", "config.json"):
        return json.dumps({"transformers_weights": REPOS[repo][-1]})
    return json.dumps(JSON.get(name, name))


class HubHandler(BaseHTTPRequestHandler):
    """The Hub's routes for a repo's commit, its listing and its files."""

    def do_GET(self):
        self.server.requests.append(self.path)
        route = unquote(self.path.partition("?")[0]).removeprefix("/api/models").split("/")
        repo, action, name = "/".join(route[1:3]), route[3:4], "/".join(route[5:])
        if repo not in REPOS:
            self.reply(404, "", "RepoNotFound")
        elif action == ["revision"]:
            self.reply(200, json.dumps({"id": repo, "sha": LATER if "mirror" in repo else COMMIT}))
        elif LATER in route or (repo, action) == ("org/unlisted", ["tree"]):
            self.reply(404, "")
        elif action == ["tree"]:
            files = [
                {"type": "file", "path": n, "size": len(text_of(repo, n)), "oid": COMMIT}
                for n in REPOS[repo]
            ]
            self.reply(200, json.dumps(files))
        elif repo == "org/gated":
            self.reply(401, "", "GatedRepo")
        elif name not in REPOS[repo]:
            self.reply(404, "", "EntryNotFound")
        else:
            self.reply(200, text_of(repo, name))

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
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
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
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def test_a_checkpoint_gives_each_of_its_parts(tmp_path):
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(tmp_path / "tokenizer.json"))
    save_file({"w": np.arange(6, dtype=np.uint8).reshape(2, 3)}, tmp_path / "model.safetensors")
    files = {
        "config.json": {"text_config": {"hidden_size": 8}, "model_type": "deepseek_v4"},
        "generation_config.json": {"top_k": 5},
        "special_tokens_map.json": {"eos_token": "<end>"},
        "tokenizer_config.json": {
            "added_tokens_decoder": {"1": {"content": "<end>"}},
            "chat_template": [{"name": "default", "template": "{{ messages }}"}],
        },
        "encoding/encoding_dsv4.py": {},
    }
    for folder in ("encoding", "copy"):
        (tmp_path / folder).mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))

    original = open_checkpoint(str(tmp_path))
    [(name, raw)] = original.tensors(unpickle=pytest.fail).items()
    assert (name, raw.shape, raw.dtype, list(raw.data())) == ("w", (2, 3), "U8", [*range(6)])
    original.save_metadata(tmp_path / "copy")
    for checkpoint in (original, open_checkpoint(str(tmp_path / "copy"))):
        assert checkpoint.config() == {"hidden_size": 8, "model_type": "deepseek_v4"}
        assert checkpoint.generation_config() == {"top_k": 5}
        assert checkpoint.tokenizer().token_to_id(checkpoint.tokenizer_config()["eos_token"]) == 1
        assert checkpoint.chat_template() == "{{ messages }}"
        assert len(checkpoint.extra_files("encoding/*.py")) == 1


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    folder = fetch("metadata", "org/sharded")
    assert contents(folder) == {*METADATA}
    assert fetch("weights", "org/sharded") == folder
    assert contents(folder) == {*METADATA, *SHARDS}
    hub.requests.clear()
    assert fetch("weights", "org/sharded") == folder
    assert hub.requests == []


@pytest.mark.slow
def test_the_files_at_hand_are_found_without_the_network(hub):
    def at_hand(location):
        hub.requests.clear()
        names = subprocess.check_output([sys.executable, "-c", AT_HAND, location], text=True)
        assert hub.requests == []
        return names.split()

    assert at_hand("org/sharded") == at_hand("org/gguf:Q4_K_M") == []
    fetch("metadata", "org/sharded")
    assert at_hand("org/sharded") == []
    fetch("weights", "org/sharded")
    assert at_hand("org/sharded") == SHARDS[:2]


@pytest.mark.slow
def test_a_download_says_how_much_the_cache_lacks(hub, tmp_path):
    def said():
        logs = "import logging; logging.basicConfig(); logging.getLogger('chitu').setLevel('INFO')"
        command = [sys.executable, "-c", logs + FETCH, "weights", "org/large"]
        output = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
        assert len(output.splitlines()) == 1, output  # no bars, and no word of the tokenizer
        return re.findall(r"downloading (.*) of org/large to (.*)", output)

    assert said() == [("6 MB", str(tmp_path / "hub"))]
    [shard] = tmp_path.rglob(SHARDS[0])
    shard.resolve().unlink()
    shard.unlink()
    assert said() == [("3 MB", str(tmp_path / "hub"))]


@pytest.mark.slow
def test_two_processes_finish_an_interrupted_download(hub):
    folder = fetch("weights", "org/sharded")
    for name in ("model-2.safetensors", "tokenizer.json"):
        Path(folder, name).resolve().unlink()
        Path(folder, name).unlink()
    both = [start("weights", "org/sharded"), start("metadata", "org/sharded")]
    assert [result(process) for process in both] == [folder, folder]
    assert contents(folder) == {*METADATA, *SHARDS}


@pytest.mark.slow
def test_a_mirror_that_names_a_commit_which_it_lacks(hub):
    folder = fetch("weights", "org/mirrored")
    assert contents(folder) == {*METADATA, *SHARDS}
    hub.requests.clear()
    assert (fetch("weights", "org/mirrored"), hub.requests) == (folder, [])


def test_a_repo_with_only_a_tokenizer(hub):
    assert contents(fetch("metadata", "org/tokenizer")) == {"tokenizer.json"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "weights"),
    [
        ("org/old", ["pytorch_model.bin"]),
        ("org/twice", ["model.safetensors"]),
        ("org/stale", SHARDS),
        ("org/named", ["best/[1].safetensors"]),
        ("org/loose", SHARDS[:2]),
    ],
)
def test_only_the_weights_that_will_be_loaded_are_downloaded(hub, repo, weights):
    folder = Path(fetch("weights", repo))
    assert contents(folder) == {*METADATA, *weights}
    assert weight_files(folder) == [folder / name for name in weights if name not in JSON]


@pytest.mark.slow
@pytest.mark.parametrize("repo", ["org/adapted", "org/adapter"])
def test_an_adapter_is_refused_before_any_weights_are_downloaded(hub, repo):
    assert "holds an adapter (adapter_config.json)" in fetch("weights", repo)
    assert not [path for path in hub.requests if "safetensors" in path]


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["serve", "plan", "LLM"])
def test_an_unknown_family_is_refused_before_any_weights_are_downloaded(hub, entry):
    arguments = {
        "serve": ["-m", "chitu", "serve", "org/unknown", f"serve.port={free_port()}"],
        "plan": ["-m", "chitu", "plan", "org/unknown"],
        "LLM": ["-c", "from chitu import LLM; LLM('org/unknown')"],
    }[entry]
    ended = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 1 and "the model type gemma3n is not one of" in ended.stderr
    assert "family is gemma3. To add a family, see docs/architecture.md#adding-a" in ended.stderr
    assert any("config.json" in path for path in hub.requests)
    assert not [path for path in hub.requests if "safetensors" in path]


TOKENIZERS = """
import sys
from chitu.checkpoint import open_checkpoint
from chitu.errors import ChituError
for repo in sys.argv[1:]:
    try:
        open_checkpoint(repo).tokenizer()
    except ChituError as error:
        print(error)
"""


@pytest.mark.slow
def test_other_tokenizer_files_are_downloaded_only_where_they_are_needed(hub, tmp_path):
    read = {"both": "tokenizer.json", "tekken": "tekken.json", "kimi": "tiktoken.model"}
    command = [sys.executable, "-c", TOKENIZERS, *(f"org/{repo}" for repo in read)]
    errors = subprocess.check_output(command, text=True, timeout=120).splitlines()
    for (repo, name), error in zip(read.items(), errors, strict=True):  # the files are nonsense
        folder = tmp_path / "hub" / f"models--org--{repo}" / "snapshots" / COMMIT
        assert error.startswith(str(folder / name))
        assert contents(folder) - {"config.json", "chat_template.jinja"} == {name}
    assert contents(fetch("metadata", "org/older")) == {*REPOS["org/older"]}


def configured(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "copy").mkdir(exist_ok=True)
    return open_checkpoint(str(folder))


@pytest.mark.parametrize("key", ["tie_word_embeddings", "quantization_config"])
@pytest.mark.parametrize(("outer", "inner"), [(True, None), (None, True), (False, True)])
def test_a_wrappers_key_may_be_on_either_level(tmp_path, key, outer, inner):
    text = {"model_type": "gemma4_text", key: inner}
    checkpoint = configured(tmp_path, model_type="gemma4", text_config=text, **{key: outer})
    expected = {"model_type": "gemma4", key: outer is not False}
    assert checkpoint.config() == checkpoint.settled_config() == expected


def test_a_wrapper_tells_which_language_model_it_holds(tmp_path):
    checkpoint = configured(tmp_path, model_type="mistral3", text_config={"model_type": "mistral"})
    assert checkpoint.config() == {"model_type": "mistral3", "text_model_type": "mistral"}


@pytest.mark.parametrize(
    ("tensor", "tied"), [("language_model.lm_head.weight", False), ("w", True)]
)
def test_the_tensors_settle_a_tie_that_only_the_wrapper_claims(tmp_path, tensor, tied):
    save_file({tensor: np.ones(1)}, tmp_path / "model.safetensors")
    text = {"tie_word_embeddings": False}
    checkpoint = configured(tmp_path, tie_word_embeddings=True, text_config=text)
    checkpoint.save_metadata(tmp_path / "copy")
    copy = open_checkpoint(str(tmp_path / "copy"))
    assert checkpoint.settled_config() == copy.config() == {"tie_word_embeddings": tied}


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
def test_an_infinity_is_read_and_saved(tmp_path, infinity):
    checkpoint = configured(tmp_path, text_config={"time_step_limit": [0.0, infinity]})
    checkpoint.save_metadata(tmp_path / "copy")
    copy = open_checkpoint(str(tmp_path / "copy"))
    assert checkpoint.config() == copy.config() == {"time_step_limit": [0.0, math.inf]}


def test_a_presets_infinity_reaches_another_process():
    model = ModelConfig(source="org/a", architecture={"limit": [{"__float__": "Infinity"}]})
    sent = msgspec.json.decode(msgspec.json.encode(Config(models=model)), type=Config)
    assert architecture_at_hand(sent) == {"limit": [math.inf]}


def test_the_order_among_a_folders_files(tmp_path):
    order = ["model.safetensors", "model.safetensors.index.json"]
    order += ["pytorch_model.bin", "pytorch_model.bin.index.json", "other.safetensors"]
    for name in [*order, "consolidated.safetensors.index.json", "._other.safetensors"]:
        (tmp_path / name).write_text(json.dumps({"weight_map": {"w": f"in {name}"}}))
    for name in order:
        assert weight_files(tmp_path) == [tmp_path / (f"in {name}" if "index" in name else name)]
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.safetensors", "lacks absent.safetensors"),
        ("../model.safetensors", "in the checkpoint's folder"),
        ("pytorch_model.bin", "must name a safetensors file or index"),
    ],
)
def test_no_file_stands_in_for_the_one_that_the_config_names(tmp_path, name, message):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": name}))
    with pytest.raises(ChituError, match=message):
        weight_files(tmp_path)


@pytest.mark.slow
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
    assert message in fetch("weights", repo)


@pytest.mark.slow
def test_no_network(hub):
    hub.shutdown()
    hub.server_close()
    assert fetch("metadata", "org/old").startswith("cannot download org/old (")


def test_a_folder_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_checkpoint("~").hf_folder() == tmp_path
    assert open_checkpoint(str(tmp_path)).hf_folder(weights=True) == tmp_path


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(ChituError, match="neither a folder nor a Hub id"):
        open_checkpoint(str(tmp_path / "missing"))
    with pytest.raises(ChituError, match="is a file"):
        open_checkpoint(__file__)
    with pytest.raises(ChituError, match="~models/tiny names a home folder that does not exist"):
        open_checkpoint("~models/tiny")


def test_json_with_a_bom(tmp_path):
    (tmp_path / "a.json").write_text('{"a": "龜"}\r\n', encoding="utf-8-sig")
    assert read_json(tmp_path / "a.json") == {"a": "龜"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"{", "not valid JSON"),
        (b"[]", "a JSON object"),
        (b"\r\n", "is empty"),
        ("{}".encode("utf-16"), "line 1: not UTF-8"),
        ("{}".encode("utf-16-le"), "not UTF-8"),
        ('{\n"a": "é"}'.encode("cp1252"), "line 2: not UTF-8"),
    ],
)
def test_broken_json(tmp_path, content, message):
    if content:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ChituError, match=message):
        read_json(tmp_path / "a.json")
