"""Images through the three APIs and the LLM class, their limits, and fetching them."""

import shutil
import struct
import threading
import time
import zlib
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import anthropic
import numpy as np
import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from chitu import LLM, SamplingParams
from chitu.compat.translation import config_for
from chitu.config.schema import ServeConfig
from chitu.errors import ChituError
from chitu.frontend import backend, images
from chitu.frontend.admission import Admission, Metadata
from chitu.frontend.errors import OverloadedError, RequestError, checked
from chitu.frontend.image_urls import read_url
from chitu.frontend.request import Chat
from chitu.protocol import messages as protocol
from chitu.protocol.messages import ImageSpec, Ready
from support.images import VisionModel, data_url, picture, png, user
from support.server import Server

pytestmark = pytest.mark.slow

PICTURE = picture(0)
FILE = png(PICTURE)
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        elsewhere = f"http://localhost:{self.server.server_port}/unlisted"
        target = {"/moved": "/image", "/away": elsewhere, "/loop": "/loop"}.get(self.path)
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        with suppress(OSError):
            while self.path in ("/slow", "/endless"):
                self.wfile.write(b"x" * (1 if self.path == "/slow" else 1 << 16))
                time.sleep(0.01)
            self.wfile.write(FILE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.paths, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return VisionModel(tmp_path_factory.mktemp("images"), "qwen3_vl")


@pytest.fixture(scope="module")
def server(model, host):
    settings = ["infer.max_images=3", "infer.max_image_tokens=40", "dtype=float32"]
    with Server(model.folder, *settings, f"serve.image_hosts=['{host.name}']") as started:
        started.ready()
        yield started


def at(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def chat(server, messages):
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "logprobs": True}
    return server.http.post("/v1/chat/completions", json=body)


def test_the_three_apis_agree_with_transformers(server, model):
    inputs = model.inputs(PICTURE, "What?")
    length = inputs["input_ids"].shape[1]
    reply = chat(server, [user(PICTURE, "What?")]).json()
    [choice] = reply["choices"]
    assert reply["usage"]["prompt_tokens"] == length
    expected = model.logprobs(inputs, [0])[-2].max().item()
    assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(expected, abs=1e-4)

    parts = [
        {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"},
        {"type": "input_text", "text": "What?"},
    ]
    options = {"model": "any", "max_output_tokens": 8, "temperature": 0}
    response = server.openai.responses.create(input=[{"role": "user", "content": parts}], **options)
    assert response.output_text == choice["message"]["content"]
    assert response.usage.input_tokens_details.cached_tokens == (length - 1) // 16 * 16
    later = server.openai.responses.create(
        input="And?", previous_response_id=response.id, **options
    )
    assert later.usage.input_tokens_details.cached_tokens >= (length - 1) // 16 * 16

    source = {"type": "base64", "media_type": "image/png", "data": b64encode(FILE).decode()}
    image = {"type": "image", "source": source}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    message = client.create(
        model="any", messages=messages, max_tokens=8, extra_body={"temperature": 0}
    )
    assert message.content[0].text == choice["message"]["content"]
    assert client.count_tokens(model="any", messages=messages).input_tokens == length
    front = psutil.Process(server.process.pid)
    assert not any("libtorch" in each.path for each in front.memory_maps())


def test_a_tools_result_may_hold_an_image(server):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    result = user("It shows", PICTURE, "here") | {"role": "tool", "tool_call_id": "1"}
    messages = [user("Look."), {"role": "assistant", "tool_calls": [call]}, result]
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens.count(256) == 30 and b"left out" not in bytes(t for t in tokens if t < 256)


def test_results_that_come_out_of_order_keep_their_images(server):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    results = [
        user(name, picture(seed)) | {"role": "tool", "tool_call_id": name}
        for seed, name in enumerate("ab")
    ]
    start = [user("Look."), {"role": "assistant", "tool_calls": calls}]
    first, second = (chat(server, start + each).json() for each in (results, results[::-1]))
    assert first["choices"] == second["choices"]


def test_a_large_image_is_scaled_down(server):
    body = {"messages": [user(picture(0, 600, 400))]}
    assert server.http.post("/tokenize", json=body).json()["tokens"].count(256) == 7 * 5


def claiming(width, height):
    """A PNG file whose header has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (at("data:image/png;base64,?"), "not a valid data URL"),
        (at("data:image/png;base64,AAAA"), "not a PNG"),
        (at(f"data:;base64,{b64encode(FILE[:200]).decode()}"), "truncated"),
        (at(f"data:;base64,{b64encode(claiming(50000, 50000)).decode()}"), "max_image_pixels"),
        (at("picture.png"), "needs a data URL"),
        (at(None), "needs a URL"),
        ([user(picture(0, 1000, 1))], "aspect ratio"),
        ([user(*[PICTURE] * 4)], "4 images, and infer.max_images is 3"),
        ([user(PICTURE) | {"role": "system"}], "Only users and tools"),
    ],
)
def test_a_bad_image_gets_a_400(server, messages, cause):
    reply = chat(server, messages)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]
    assert chat(server, [user(PICTURE)]).status_code == 200


def test_a_listed_host_is_fetched(server, host):
    fetched = chat(server, at(f"http://{host.name}/moved")).json()["choices"]
    assert fetched == chat(server, [user(PICTURE)]).json()["choices"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/away", "redirects to 'localhost.*does not list"),
        ("/loop", "redirects more than"),
        ("/missing", "status 404"),
        ("/slow", "serve.image_timeout"),
        ("/endless", "serve.max_image_bytes"),
    ],
)
def test_fetching_has_limits(host, path, cause):
    seconds = 0.2 if path == "/slow" else 60
    serve = ServeConfig(image_hosts=(host.name,), image_timeout=seconds, max_image_bytes=1 << 17)
    with pytest.raises(ChituError, match=cause):
        read_url(f"http://{host.name}{path}", serve)
    assert "/unlisted" not in host.paths


@pytest.mark.parametrize("hosts", [(), ("127.0.0.1",)])
def test_no_other_host_or_port_is_asked(host, hosts):
    with pytest.raises(ChituError, match="does not list"):
        read_url(f"http://{host.name}/unlisted", ServeConfig(image_hosts=hosts))
    assert "/unlisted" not in host.paths


@pytest.mark.parametrize("has_tower", [False, True])
def test_without_a_tower_or_the_extra_it_serves_text(model, monkeypatch, has_tower):
    monkeypatch.setattr(images, "find_spec", lambda _: None)
    spec = ImageSpec(processor="qwen2_vl", token=256, cell=8, max_tokens=40) if has_tower else None
    ready = Ready(max_seq_len=512, vocab_size=288, device="", isa="", attention="", images=spec)
    config = config_for(str(model.folder))
    admission = Admission(
        Metadata.load(config.models), ready, 0, images=images.Images(config, ready)
    )

    def admit(*messages):
        conversation = checked({"messages": list(messages)}, Chat).conversation()
        return admission.admit(conversation, SamplingParams())

    assert "left out" in admit(user("Hi"), user(PICTURE) | {"role": "tool"}).text
    with pytest.raises(RequestError, match="install pillow" if has_tower else "reads only text"):
        admit(user(PICTURE))


def test_without_the_processors_file_it_serves_text(model, tmp_path):
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").unlink()
    spec = ImageSpec(processor="qwen2_vl", token=256, cell=8, max_tokens=40)
    ready = Ready(max_seq_len=512, vocab_size=288, device="", isa="", attention="", images=spec)
    config = config_for(str(tmp_path))
    admission = Admission(Metadata.load(config.models), ready, 0, images.Images(config, ready))

    def admit(*messages):
        conversation = checked({"messages": list(messages)}, Chat).conversation()
        return admission.admit(conversation, SamplingParams())

    assert "left out" in admit(user("Hi"), user(PICTURE) | {"role": "tool"}).text
    with pytest.raises(RequestError, match=r"no preprocessor_config\.json"):
        admit(user(PICTURE))


def test_grey_of_16_bits_is_read_as_that_of_8(server):
    grey = PICTURE.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    first, second = (chat(server, [user(each, "?")]).json()["choices"] for each in (grey, deep))
    assert first == second


def test_counting_an_images_tokens_holds_up_no_text(server, host, monkeypatch):
    asked, go_on, answer = threading.Semaphore(0), threading.Event(), Host.do_GET

    def held(handler):
        asked.release()
        go_on.wait()
        answer(handler)

    monkeypatch.setattr(Host, "do_GET", held)
    body = {"messages": at(f"http://{host.name}/held")}
    with ThreadPoolExecutor() as pool:
        try:
            counts = [pool.submit(server.http.post, "/tokenize", json=body) for _ in range(2)]
            assert all(asked.acquire(timeout=30) for _ in counts)
            assert chat(server, [user("Hi")]).status_code == 200
        finally:
            go_on.set()
        assert not any("image_timeout" in each.result().text for each in counts)


def test_a_server_holds_only_so_many_pixels(monkeypatch):
    monkeypatch.setattr(backend, "_MAX_PIXEL_BYTES", 5)
    methods = dict.fromkeys(backend.Backend.__abstractmethods__, Mock())
    engine = type("Idle", (backend.Backend,), methods | {"slots": 1})()
    engine.max_queue = 100
    image = protocol.Image(
        start=0, length=1, digest=b"", height=1, width=1, pixels=b"rgb", levels=b""
    )

    def submit(id_, *own):
        engine.submit([protocol.Request(id=id_, prompt=[0], max_tokens=1, images=own)], Mock())

    submit(1, image, image)
    submit(2)
    with pytest.raises(OverloadedError, match="resized images"):
        submit(3, image)
    engine.abort([1])
    submit(3, image)
    assert engine.outstanding == 2


def test_smolvlm_is_close_to_transformers(tmp_path):
    """In one tile, as its usual seventeen would take a minute."""
    source = snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.safetensors"])
    for file in Path(source).iterdir():
        if file.name == "preprocessor_config.json":
            whole = file.read_text().replace('splitting": true', 'splitting": false')
            (tmp_path / file.name).write_text(whole)
        else:
            (tmp_path / file.name).symlink_to(file)
    image, question = picture(0, 300, 200), "What color is the square?"
    image.paste("white", (0, 0, 300, 200))
    image.paste("red", (90, 40, 210, 160))
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=5)
    with LLM(str(tmp_path), max_model_len=256) as llm:
        [result] = llm.chat([user(image, question)], params)
    [output] = result.outputs
    assert "red" in output.text.lower()

    processor = AutoProcessor.from_pretrained(tmp_path)
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], return_tensors="pt")
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    ids = torch.tensor([[*result.prompt_token_ids, *output.token_ids[:-1]]])
    oracle = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        logits = oracle(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0]
    rows = logits[-len(output.token_ids) :].log_softmax(-1)
    errors = [
        abs(entry.logprob - row[token].item())
        for row, top in zip(rows, output.logprobs, strict=True)
        for token, entry in top.items()
    ]
    assert max(errors) < 0.1


def test_a_processors_options_are_refused_only_beside_an_image(server):
    for message, status in [(user("Hi"), 200), (user(PICTURE), 400)]:
        body = {"messages": [message], "max_tokens": 1, "mm_processor_kwargs": {"max_pixels": 9}}
        assert server.http.post("/v1/chat/completions", json=body).status_code == status


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        ({"limit_mm_per_prompt": {"video": 0, "image": 2}}, 2),
        ({"limit_mm_per_prompt": "image=0"}, 0),
        ({"limit_mm_per_prompt": {"video": 0}}, 64),
        ({"language_model_only": True}, 0),
    ],
)
def test_vllms_flags(model, flags, most):
    config = config_for(str(model.folder), allowed_media_domains=["a.test", "b.test:81"], **flags)
    assert config.infer.max_images == most
    assert config.serve.image_hosts == ("a.test", "b.test:81")
