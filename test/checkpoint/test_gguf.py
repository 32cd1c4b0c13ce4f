"""Finding a GGUF model's files, reading their headers, and refusing bad ones."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import gguf
import numpy as np
import pytest

from chitu.checkpoint import open_checkpoint
from chitu.checkpoint.gguf.files import _tagged
from chitu.compat.translation import config_for
from chitu.errors import ChituError
from support.gguf_files import finish

COMMIT = "c" * 40
TENSORS = {
    "token_embd.weight": np.arange(12, dtype=np.float32).reshape(3, 4),
    "blk.0.attn_q.weight": np.ones((4, 4), np.float16),
    "blk.0.ffn_up_exps.weight": np.arange(16, dtype=np.float32).reshape(2, 2, 4),
}


def write(path, change=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_embedding_length(4)
    writer.add_block_count(1)
    writer.add_context_length(64)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(["a", "<|im_end|>", "</s>"])
    writer.add_token_types([1, 3, 3])
    writer.add_eos_token_id(2)
    writer.add_chat_template("{{ messages }}")
    writer.add_sampling_temp(0.6)
    change(writer)
    for name, tensor in TENSORS.items():
        writer.add_tensor(name, tensor)
    return finish(writer)


def contents(location):
    tensors = open_checkpoint(str(location)).tensors(unpickle=pytest.fail)
    return {name: (raw.shape, raw.dtype, bytes(raw.data())) for name, raw in tensors.items()}


def test_a_file_gives_each_of_its_parts(tmp_path):
    file = write(tmp_path / "a.gguf", lambda writer: writer.add_custom_alignment(128))
    checkpoint = open_checkpoint(str(file))
    expected = {
        "vocab_size": 3,
        "hidden_size": 4,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    assert expected.items() <= checkpoint.config().items()
    assert checkpoint.generation_config() == {"temperature": 0.6, "eos_token_id": [1, 2]}
    assert checkpoint.tokenizer_config() == {"eos_token": "</s>"}
    assert checkpoint.chat_template() == "{{ messages }}"
    table, query, experts = TENSORS.values()
    assert contents(file) == {
        "model.embed_tokens.weight": ((3, 4), "F32", table.tobytes()),
        "model.layers.0.self_attn.q_proj.weight": ((4, 4), "F16", query.tobytes()),
        "model.layers.0.mlp.experts.0.up_proj.weight": ((2, 4), "F32", experts[0].tobytes()),
        "model.layers.0.mlp.experts.1.up_proj.weight": ((2, 4), "F32", experts[1].tobytes()),
    }


def test_any_part_of_a_split_model_stands_for_all(tmp_path):
    write(tmp_path / "a.gguf", split_max_tensors=1, small_first_shard=True)
    first, second, *_, last = sorted(tmp_path.iterdir())
    assert contents(first) == contents(last) == contents(write(tmp_path / "whole.gguf"))
    second.unlink()
    with pytest.raises(ChituError, match=r"cannot read .*a-00002-of-00004\.gguf"):
        contents(first)
    with pytest.raises(ChituError, match="is one of 4 parts"):
        contents(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = write(tmp_path / "whole.gguf").read_bytes()
    for size in range(0, len(whole), 7):
        (file := tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(ChituError, match=rf"{size}\.gguf is cut short"):
            open_checkpoint(str(file))


def with_type(number):
    """A tensor's type follows its name, its number of dimensions and those two."""
    pattern = re.compile(rb"(?<=token_embd\.weight.{20}).", re.DOTALL)
    return lambda data: pattern.sub(bytes([number]), data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_type(144), r"stores token_embd\.weight as type 144"),
        (with_type(43), "as F8_E4M3"),
        (with_type(12), "damaged header, at the tensor token_embd"),
        (lambda data: b"<html>" + data, "is not a GGUF file"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "of version 1"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "ends within its header"),
        (lambda data: data.replace(b"block_count", b"block_xxxxx"), r"lacks llama\.block_count"),
    ],
)
def test_damage_is_refused_by_name(tmp_path, damage, message):
    (file := tmp_path / "b.gguf").write_bytes(damage(write(tmp_path / "a.gguf").read_bytes()))
    with pytest.raises(ChituError, match=message):
        open_checkpoint(str(file)).config()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda writer: writer.add_type("mmproj"), "not a language model"),
        (lambda writer: writer.add_causal_attention(False), "for embeddings"),
        (lambda writer: writer.add_uint32("prism.hadamard.version", 1), "activations rotated"),
    ],
)
def test_other_kinds_of_model_are_refused(tmp_path, change, message):
    with pytest.raises(ChituError, match=message):
        open_checkpoint(str(write(tmp_path / "a.gguf", change))).config()


def test_a_path_that_names_no_file(tmp_path):
    with pytest.raises(ChituError, match="there is no file"):
        open_checkpoint(str(tmp_path / "a.gguf"))
    write(tmp_path / "a.gguf")
    with pytest.raises(ChituError, match="For a GGUF model, give its file"):
        open_checkpoint(str(tmp_path)).config()


def test_a_model_in_ollamas_store(tmp_path, monkeypatch):
    def pull(name, *kinds):
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digit * 64}"}
            for digit, kind in zip("12", kinds, strict=False)
        ]
        (manifest := tmp_path / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"layers": layers}))

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    blob = write(tmp_path / "blobs" / f"sha256-{'1' * 64}")
    for name, manifest in {
        "tiny": "registry.ollama.ai/library/tiny/latest",
        "tiny:1b": "registry.ollama.ai/library/tiny/1b",
        "someone/tiny:1b": "registry.ollama.ai/someone/tiny/1b",
        "hf.co/org/tiny:Q4_K_M": "hf.co/org/tiny/Q4_K_M",
    }.items():
        pull(manifest, "model", "template")
        assert contents(config_for(name).models.location) == contents(blob)
    pull("registry.ollama.ai/library/tiny/tuned", "model", "adapter")
    with pytest.raises(ChituError, match="has an adapter"):
        contents("tiny:tuned")
    with pytest.raises(ChituError, match="tiny:2b is not in Ollama's store"):
        config_for("tiny:2b")


class HubHandler(BaseHTTPRequestHandler):
    """One repo, which is the files of a folder."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers["Range"]))
        route = unquote(self.path.partition("?")[0]).removeprefix("/api/models").split("/")
        folder, status = self.server.folder, 200
        if route[3] == "revision":
            body = json.dumps({"id": "org/repo", "sha": COMMIT}).encode()
        elif route[3] == "tree":
            files = [
                {"type": "file", "path": str(file.relative_to(folder)), "oid": COMMIT}
                | {"size": file.stat().st_size}
                for file in folder.rglob("*.gguf")
            ]
            body = json.dumps(files).encode()
        else:
            body = folder.joinpath(*route[5:]).read_bytes()
        tag = hashlib.sha1(body + self.path.encode()).hexdigest()
        if self.server.has_ranges and (asked := self.headers["Range"]):
            start, last = map(int, re.findall(r"\d+", asked))
            status, body = 206, body[start : last + 1]
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", tag)
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (folder := tmp_path / "repo" / "Q8_0").mkdir(parents=True)
    write(folder / "m-Q8_0.gguf", split_max_tensors=2)
    for name in (
        "m.Q4_K_M",
        "m-UD-Q4_K_M",
        "mmproj-Q4_K_M",
        "mtp-Q4_K_M",
        "a-F16",
        "b-F16",
        "m-BF16",
    ):
        write(folder.parent / f"{name}.gguf")
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requests, server.folder, server.has_ranges = [], folder.parent, True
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


FETCH = """
import sys
from chitu.checkpoint import open_checkpoint
from chitu.errors import ChituError
for tag in sys.argv[2:]:
    try:
        checkpoint = open_checkpoint(f"org/repo:{tag}")
        print(len(checkpoint.config()["gguf_tensors"] if sys.argv[1] == "config" else
                  checkpoint.tensors(None)))
    except ChituError as error:
        print(error)
"""


def fetch(part, *tags):
    """In a process of its own, because the Hub's client reads the environment on import."""
    command = [sys.executable, "-c", FETCH, part, *tags]
    return subprocess.check_output(command, text=True, timeout=120).splitlines()


def downloaded(folder):
    return {file.name for file in (folder / "hub").rglob("*.gguf")}


@pytest.mark.slow
def test_only_the_tagged_file_is_downloaded_and_only_for_its_tensors(hub, tmp_path):
    *counts, absent, several = fetch("config", "q4_k_m", "Q8_0", "a-F16", "Q2_K", "F16")
    assert counts == ["3"] * 3 and downloaded(tmp_path) == set()
    assert "no GGUF file for Q2_K" in absent and "m-UD-Q4_K_M.gguf" in absent
    assert "several GGUF files" in several and several.endswith("a-F16.gguf, b-F16.gguf")

    assert fetch("tensors", "Q4_K_M", "Q8_0") == ["4", "4"]
    parts = {f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)}
    assert downloaded(tmp_path) == {"m.Q4_K_M.gguf", *parts}
    hub.requests.clear()
    assert (fetch("tensors", "Q4_K_M", "Q8_0"), hub.requests) == (["4", "4"], [])


@pytest.mark.slow
def test_a_mirror_that_serves_only_whole_files(hub, tmp_path):
    hub.has_ranges = False
    assert fetch("config", "UD-Q4_K_M") == ["3"]
    assert downloaded(tmp_path) == {"m-UD-Q4_K_M.gguf"}


def test_a_tag_finds_a_model_that_is_also_split_or_that_names_its_imatrix():
    whole = "m-imatrix-q4_k_m.gguf"
    parts = [f"m-imatrix-q4_k_m-0000{i}-of-00002.gguf" for i in (1, 2)]
    assert _tagged([*parts, whole, "imatrix.gguf"], "Q4_K_M") == [whole]
    assert _tagged(parts, "Q4_K_M") == parts[:1]
