"""The chat page in headless Chromium, against a server with a key and a model that recites."""

import re
from contextlib import contextmanager
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
import torch
from tokenizers import Tokenizer

from support.checkpoints import random_model, save_byte_tokenizer
from support.server import PATIENCE, Server, wait_until
from support.tools import find_or_skip

pytestmark = pytest.mark.slow

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=PATIENCE * 1000)

KEY = "open-sesame"
THOUGHT = "<i>Hmm.</i>"
MARKUP = "<img/src=x/onerror=document.title='owned'><b>bold</b>"
PIECES = ["<think>", THOUGHT, "</think>", MARKUP, "la"]
# What follows what. A prompt that ends in "?" gets an answer, and one in "!" an endless song.
SCRIPTS = [["?", "<think>", THOUGHT, "</think>", MARKUP, "</s>"], ["!", "la", "la"]]


def save_reciter(folder):
    """With its layers silenced, a model is a table from each token to the next."""
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(PIECES)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages | join('\\n', 'content') }}")

    size = tokenizer.get_vocab_size()
    model = random_model("llama", vocab_size=size, max_position_embeddings=65536)
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.fill_(tensor.dim() == 1)
        pairs = [
            pair for script in SCRIPTS for pair in pairwise(map(tokenizer.token_to_id, script))
        ]
        for axis, (token, successor) in enumerate(pairs):
            model.model.embed_tokens.weight[token, axis] = 1
            model.lm_head.weight[successor, axis] = 10
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def browser():
    program = find_or_skip("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with Server(
        save_reciter(tmp_path_factory.mktemp("reciter")),
        "infer.max_seq_len=65536",
        "models.reasoning_parser=qwen3",
        "serve.served_model_name=reciter",
        f"serve.api_keys=[{{key: {KEY}}}]",
        "serve.validate_api_key=true",
        key=KEY,
    ) as server:
        yield server.ready()


@contextmanager
def visit(browser, url):
    """Also checks that no script fails, and that nothing is fetched from elsewhere."""
    with browser.new_context() as context:
        page, crashes, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: crashes.append(error))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.goto(url)
        expect(page.locator("#state")).to_have_text("ready")
        yield page
        assert not crashes
        assert hosts == {"127.0.0.1"}


@pytest.fixture
def page(browser, server):
    with visit(browser, f"http://anyone:{KEY}@127.0.0.1:{server.port}/") as page:
        yield page


def send(page, text):
    """Returns the messages that went to the server."""
    page.locator("#prompt").fill(text)
    with page.expect_request("**/v1/chat/completions") as request:
        page.locator("#prompt").press("Enter")
    return [(each["role"], each["content"]) for each in request.value.post_data_json["messages"]]


def finished_reply(page):
    reply = page.locator(".reply").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def test_a_reply_is_text_with_its_reasoning_folded(page):
    expect(page.locator("#model")).to_have_text("reciter")
    send(page, "<b>Why</b>?")
    reply = finished_reply(page)
    expect(page.locator(".question")).to_have_text("<b>Why</b>?")
    expect(reply.locator(".answer")).to_have_text(MARKUP)
    expect(reply.locator(".speed")).to_have_text(re.compile(r"^5 tokens · "))

    expect(reply.locator(".thought")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.locator(".thought")).to_be_visible()
    expect(reply.locator(".thought")).to_have_text(THOUGHT)
    assert page.locator("#log :is(img, b, i)").count() == 0
    assert page.title() == "chitu"


def test_the_history_is_sent_until_a_new_chat(page):
    send(page, "One?")
    finished_reply(page)
    assert send(page, "Two?") == [("user", "One?"), ("assistant", MARKUP), ("user", "Two?")]
    finished_reply(page)
    page.get_by_text("New chat").click()
    assert send(page, "Three?") == [("user", "Three?")]
    expect(page.locator(".question")).to_have_count(1)


def test_a_running_reply_shows_its_speed_and_load_and_can_be_stopped(page, server):
    send(page, "Sing" * 4000 + "!")
    expect(page.locator(".speed")).to_contain_text(re.compile(r"[\d.]+ tokens/s"))
    server.engine.suspend()  # so that the song is sure to be unfinished
    expect(page.locator(".answer")).to_contain_text("lala")
    expect(page.locator("#running")).to_have_text("1")
    expect(page.locator("#waiting")).to_have_text("0")
    expect(page.locator("#cache")).to_have_text(re.compile(r"^(?!0\.0%)[\d.]+%$"))

    page.get_by_role("button", name="Stop").click()
    server.engine.resume()
    expect(finished_reply(page).locator(".speed")).to_contain_text("stopped")
    wait_until(server.is_idle)
    assert 'chitu_finished_requests_total{reason="length"} 0' in server.http.get("/metrics").text
    expect(page.locator("#running")).to_have_text("0")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_refused_message_is_shown_and_forgotten(page):
    send(page, "x" * 70000)
    expect(finished_reply(page).get_by_role("alert")).to_contain_text("65536")
    assert send(page, "Why?") == [("user", "Why?")]


def test_the_page_asks_for_the_key(server):
    response = server.http.get("/", auth=("anyone", "wrong"))
    assert response.status_code == 401
    assert "Basic" in response.headers["WWW-Authenticate"]


def test_without_keys(browser, tiny):
    with visit(browser, tiny.url) as page:
        expect(page.locator("#running")).to_have_text("0")


def test_a_server_that_dies_in_mid_reply(page, server):
    """The last test here, as it ends the shared server."""
    send(page, "Sing!")
    expect(page.locator(".answer")).to_contain_text("lala")
    server.engine.kill()
    expect(finished_reply(page).get_by_role("alert")).to_contain_text("killed by signal 9")
    expect(page.locator("#state")).to_have_text("The server can't be reached.")
