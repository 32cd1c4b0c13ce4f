"""One server with a chat model and its adapters, an embedding model and a reranker."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file

from support.server import SMOLLM, Server, wait_until

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["The spare key is in the drawer.", "Ünïcode, 漢字 and CAPITALS", "", "a bird " * 90]
ADMIN = {"Authorization": "Bearer root"}


def save_adapter(folder, seed, width=576):
    random, tensors = np.random.default_rng(seed), {}
    for layer in range(4):
        for part, shape in (("A", (4, width)), ("B", (width, 4))):
            name = f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{part}.weight"
            tensors[name] = random.normal(0, 0.2, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))
    return folder


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def server(adapters, tmp_path_factory):
    named = save_adapter(tmp_path_factory.mktemp("elsewhere") / "named", seed=0)
    settings = [f"serve.lora_dir={adapters}", "serve.api_keys=[{key:none},{key:root,admin:true}]"]
    flags = ["--enable-lora", "--lora-modules", f"tuned={named}", "infer.mtp_size=1"]
    with Server(None, SMOLLM, EMBEDDER, RERANKER, *settings, *flags) as server:
        server.named = named
        yield server.ready()
        assert "Traceback" not in server.log


def embed(server, inputs, **fields):
    reply = server.openai.embeddings.create(model=EMBEDDER, input=inputs, extra_body=fields)
    return np.array([each.embedding for each in reply.data])


def logprobs(server, model):
    reply = server.openai.completions.create(
        model=model, prompt="The sky is", max_tokens=3, temperature=0, logprobs=0
    )
    assert reply.model == model
    return reply.choices[0].logprobs.token_logprobs


def error(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == f"chitu_{name}"]
    [value] = [sample.value for sample in samples if sample.labels == labels]
    return value


def test_a_name_chooses_the_model(server):
    cards = [(each.id, each.task, each.parent) for each in server.openai.models.list()]
    assert cards == [
        (SMOLLM, "generate", None),
        (EMBEDDER, "embed", None),
        (RERANKER, "score", None),
        ("tuned", "generate", SMOLLM),
    ]
    body = {"prompt": "Hi", "input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
    post = server.http.post
    for route, field in [
        ("/v1/chat/completions", "messages"),
        ("/v1/completions", "prompt"),
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
    ]:
        own = {field: body[field], "max_tokens": 1}
        assert post(route, json=own).json()["model"] == SMOLLM
        assert post(route, json=own | {"model": "tuned"}).json()["model"] == "tuned"
        assert "tuned" in error(post(route, json=own | {"model": "tunde"}), 404)
        assert "/v1/embeddings" in error(post(route, json=own | {"model": EMBEDDER}), 400)
    counted = {"model": EMBEDDER, "messages": body["messages"]}
    assert "/v1/embeddings" in error(post("/v1/messages/count_tokens", json=counted), 400)
    assert post("/v1/embeddings", json={"input": "Hi"}).json()["model"] == EMBEDDER
    wrong = post("/v1/embeddings", json={"input": "Hi", "model": RERANKER})
    assert "/v1/rerank" in error(wrong, 400)
    tokens = post("/tokenize", json={"prompt": "Hi", "model": EMBEDDER}).json()["tokens"]
    assert tokens == [101, 7632, 102]


def test_vectors_and_scores_match_sentence_transformers(server):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = [*TEXTS, "a long text about a dog " * 100]
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(texts)
    assert (embed(server, texts, truncate=True) * expected).sum(-1).min() > 0.9995
    query = "Where is the key?"
    texts = [text for text in texts if text]
    scores = CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in texts])
    body = {"query": query, "documents": [{"text": texts[0]}, *texts[1:]], "truncate": True}
    results = server.http.post("/v1/rerank", json=body).json()["results"]
    ours = [each["relevance_score"] for each in results]
    assert ours == sorted(ours, reverse=True) and results[0]["document"] == {"text": texts[0]}
    assert ours == pytest.approx([scores[each["index"]] for each in results], abs=0.1)
    assert server.http.post("/v1/rerank", json=body | {"top_n": 1}).json()["results"] == results[:1]


def test_every_form_of_a_request_gives_the_same_bits(server):
    whole = embed(server, TEXTS)
    assert whole.shape == (4, 384)
    assert np.array_equal(whole, [embed(server, text)[0] for text in TEXTS])
    ids = server.http.post("/tokenize", json={"prompt": TEXTS[0], "model": EMBEDDER}).json()[
        "tokens"
    ]
    reply = server.openai.embeddings.create(model=EMBEDDER, input=ids, encoding_format="float")
    assert reply.data[0].embedding == whole[0].tolist() and reply.usage.total_tokens == len(ids)
    short = whole[:, :32] / np.linalg.norm(whole[:, :32], axis=-1, keepdims=True)
    assert np.allclose(embed(server, TEXTS, dimensions=32), short, atol=1e-7)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input": ["a", "b " * 300]}, "has 302.*index 1"),
        ({"input": ["a", "b " * 2_000_000]}, "has over 256.*index 1"),
        ({"input": [[1], [30522]]}, "30522 is not one.*index 1"),
        ({"input": [[]]}, "no tokens"),
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": "a", "dimensions": 385}, "have 384"),
        ({"input": "a", "prompt_name": "nothing"}, "prompt_name"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "leaves no text"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
    ],
)
def test_a_bad_request_names_its_cause(server, fields, message):
    assert re.search(message, error(server.http.post("/v1/embeddings", json=fields), 400))


def test_a_client_that_leaves_frees_the_engine(server):
    body = json.dumps({"input": ["a bird " * 120] * 2048})
    head = "POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer none\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: metric(server, "waiting_requests", model=EMBEDDER))
        assert metric(server, "waiting_requests", model=RERANKER) == 0
    wait_until(lambda: not metric(server, "waiting_requests", model=EMBEDDER))
    assert metric(server, "finished_requests_total", model=EMBEDDER, reason="abort") > 0


def test_busy_engines_take_turns_and_change_no_bits(server):
    texts = TEXTS * 8
    calls = [
        lambda: logprobs(server, SMOLLM),
        lambda: logprobs(server, "tuned"),
        lambda: embed(server, texts).tolist(),
    ]
    alone = [call() for call in calls]
    assert alone[0] != alone[1]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda call: call(), calls * 2)) == alone * 2
    engines = psutil.Process(server.process.pid).children()
    wait_until(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in engines))


def test_a_batch_embeds(server):
    bodies = [{"model": EMBEDDER, "input": TEXTS[0]}, {"model": "nothing", "input": "a"}]
    line = {"method": "POST", "url": "/v1/embeddings"}
    lines = [json.dumps(line | {"custom_id": each["model"], "body": each}) for each in bodies]
    batch = server.finished_batch(server.start_batch("\n".join(lines).encode(), "/v1/embeddings"))
    done, failed = (
        json.loads(server.openai.files.content(id_).text)["response"]
        for id_ in (batch.output_file_id, batch.error_file_id)
    )
    assert done["body"]["data"][0]["embedding"] == embed(server, TEXTS[0])[0].tolist()
    assert failed["status_code"] == 404


def test_an_admin_loads_and_unloads_adapters_from_the_folder(server, adapters):
    def load(path, name="new", headers=ADMIN, **fields):
        body = {"lora_name": name, "lora_path": str(path), **fields}
        return server.http.post("/v1/load_lora_adapter", json=body, headers=headers)

    shutil.copytree(server.named, adapters / "copy")
    save_adapter(adapters / "other", seed=1)
    save_adapter(adapters / "narrow", seed=1, width=64)
    (adapters / "link").symlink_to(server.named)
    shutil.copytree(server.named, adapters / "links", copy_function=os.symlink)
    outside = [server.named, os.path.relpath(server.named, adapters), "link", "links", "a/b", "\0"]
    for path in outside:
        assert "within serve.lora_dir" in error(load(path), 400)
    assert "admin" in error(load("copy", headers={}), 403)
    assert "does not suit" in error(load("narrow"), 400)
    assert "taken" in error(load("copy", name=EMBEDDER, load_inplace=True), 400)

    assert load("copy").status_code == 200
    assert logprobs(server, "new") == logprobs(server, "tuned")
    assert "taken" in error(load("other"), 400)
    assert load(adapters / "other", load_inplace=True).status_code == 200
    assert logprobs(server, "new") not in (logprobs(server, "tuned"), logprobs(server, SMOLLM))

    for name, headers, status in [
        ("new", {}, 403),
        (SMOLLM, ADMIN, 400),
        ("new", ADMIN, 200),
        ("new", ADMIN, 404),
    ]:
        reply = server.http.post(
            "/v1/unload_lora_adapter", json={"lora_name": name}, headers=headers
        )
        assert reply.status_code == status
    with pytest.raises(openai.NotFoundError):
        logprobs(server, "new")


@pytest.mark.skipif(not find_spec("langchain_cohere"), reason="needs .ci/requirements.txt")
def test_the_manuals_rag_script(server):
    page = (Path(__file__).parents[2] / "docs/embeddings.md").read_text()
    script = re.search(r"## A RAG script.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert f"chitu serve {SMOLLM} {EMBEDDER} {RERANKER}\n" in page
    tracing = ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2")
    output = subprocess.check_output(
        [sys.executable, "-c", script.replace("http://127.0.0.1:21002", server.url)],
        env=os.environ | dict.fromkeys(tracing, "false") | {"NO_PROXY": "127.0.0.1"},
        text=True,
    )
    source, answer = output.split("Answer:")
    assert source == "Source: The spare key is kept in the blue drawer.\n" and "drawer" in answer
