"""The chat page in headless Chromium, against one server that has a key, two models and an adapter.

Most tests reach it as another host would: on plain http, through a proxy with a path prefix.
"""

import json
import re
from contextlib import contextmanager
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from support.checkpoints import random_model, save_byte_tokenizer
from support.images import VisionModel, data_url, picture, png
from support.proxy import PREFIX, Proxy
from support.server import PATIENCE, Server, wait_until
from support.tools import find_or_skip

pytestmark = pytest.mark.slow

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=PATIENCE * 1000)

KEY, HOST, CONTEXT = "open-sésame", "chitu.test", 1024
THOUGHT = "<i>Hmm.</i>"
CODE = "def f():\n    return '<b>'"
ANSWER = [
    "Some **bold** words",
    " and more.\n\n| a | b |\n|--:|---|\n| 1<br>2 | x |\n\n3. three\n\n",
    f"```python\n{CODE}\n```\n\nThe end.",
]
HOSTILE = """\
<img src=/stolen onerror="document.title='owned'"><script>document.title='owned'</script>

<style>@import "/stolen";</style><link rel=stylesheet href=/stolen><iframe src=/stolen></iframe>

<form action=/stolen><input autofocus></form> <svg><image href="/stolen"/></svg> <code><img src=x>

<meta http-equiv=refresh content="0;/stolen"><p style="background:url(/stolen)" id=send>

![a <img src=/stolen>](http://chitu.test/stolen) [run](javascript:alert(1)) [own](/flush_cache)
[data](data:text/html,x) [far](//chitu.test/stolen) [fine](http://chitu.test/ "a\\" onclick=x")

```"><img/src=/stolen>
x
```"""
# What follows what: a prompt's last character chooses the reply. The song never ends.
SCRIPTS = [
    ["?", "<think>", THOUGHT, "</think>", *ANSWER, "</s>"],
    ["!", "la\n\n", "la\n\n"],
    ["#", HOSTILE, "</s>"],
    ["=", *"ABCDEFGH", "</s>"],
]
TEMPLATE = "{{ messages | join('\\n', 'content') }}{{ '</think>' if enable_thinking is false }}"


def save_reciter(folder):
    """With its layers silenced, a model is a table from each token to the next."""
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([piece for script in SCRIPTS for piece in script[:-1] if len(piece) > 1])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    size = tokenizer.get_vocab_size()
    model = random_model("llama", vocab_size=size, max_position_embeddings=CONTEXT)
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

    (adapter := folder / "adapter").mkdir()
    rows, columns = model.model.layers[0].self_attn.q_proj.weight.shape
    name = "base_model.model.model.layers.0.self_attn.q_proj"
    pair = {"A": torch.zeros(8, columns), "B": torch.zeros(rows, 8)}
    tensors = {f"{name}.lora_{side}.weight": tensor for side, tensor in pair.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def browser():
    program = find_or_skip("chromium")
    hosts = f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with playwright.sync_playwright() as driver:
        arguments = ["--disable-quic", "--disable-gpu", "--no-proxy-server", hosts]
        yield driver.chromium.launch(executable_path=program, args=arguments)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    reciter = save_reciter(tmp_path_factory.mktemp("reciter"))
    seer = VisionModel(tmp_path_factory.mktemp("seer"), "idefics3").folder
    own = "models.reasoning_parser=qwen3,infer.drafter=ngram,infer.mtp_size=4"
    own = ",".join(f"'{setting}'" for setting in own.split(","))
    with Server(
        None,
        f"serve.models=[{{model:{reciter},name:reciter,settings:[{own}]}},"
        f"{{model:{seer},name:seer,settings:['infer.max_seq_len=160']}}]",
        f"serve.lora_modules={{tuned:{reciter}/adapter}}",
        f"serve.api_keys=[{{key:'{KEY}'}},{{key:tester}}]",
        key="tester",
    ) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def proxy(server):
    with Proxy(server.port) as proxy:
        proxy.url = f"http://{HOST}:{proxy.server_port}{PREFIX}/"
        yield proxy


@contextmanager
def profile(browser, **options):
    """Also checks that no script fails or breaks the policy, and that nothing else is fetched."""
    with browser.new_context(**options) as context:
        faults, urls = [], set()
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        context.on("request", lambda request: urls.add(request.url))
        yield context
        assert not faults
        own = rf"({PREFIX})?/(|page/[\w./]+|metrics|v1/models|v1/chat/completions)"
        for url in (urlsplit(url) for url in urls if not url.startswith("blob:")):
            assert url.hostname in (HOST, "127.0.0.1") and re.fullmatch(own, url.path), url
            assert not url.query


def enter_key(page, key=KEY):
    page.locator("#key").fill(key)
    page.locator("#key").press("Enter")


def visit(context, url, script=None):
    page = context.new_page()
    if script:
        page.add_init_script(script)
    page.goto(url)
    expect(page.locator("#state")).to_have_text("needs a key")
    enter_key(page)
    expect(page.locator("#state")).to_have_text("ready")
    return page


@pytest.fixture(scope="module")
def tab(browser, proxy):
    with profile(browser, viewport={"width": 900, "height": 600}) as context:
        yield visit(context, proxy.url)


@pytest.fixture
def page(tab):
    """A new chat in a shared tab, since a tab takes a second to open."""
    tab.locator("#new").click()
    expect(tab.locator("article")).to_have_count(0)
    return tab


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def posted(page, action):
    with page.expect_request("**/v1/chat/completions") as request:
        action()
    return request.value.post_data_json


def send(page, text):
    page.locator("#prompt").fill(text)
    return posted(page, lambda: page.locator("#prompt").press("Enter"))


def finished(page):
    expect(page.locator("#send")).to_have_text("Send")
    page.evaluate("new Promise(requestAnimationFrame)")  # in which it is drawn
    return page.locator(".reply").last


def ask(page, text):
    """Returns the contents of the messages that went to the server."""
    body = send(page, text)
    finished(page)
    return [message["content"] for message in body["messages"]]


def stored(page):
    """Waits for the tab's writes. Each may start the next when it ends."""
    page.evaluate("""async () => {
        const { readChat } = await import("./page/storage.js");
        for (let round = 0; round < 4; round += 1) await readChat("none");
    }""")


def notice(page, topic):
    return page.locator(f".notice[data-topic={topic}]")


def distance_from_end(page):
    return page.locator("#scroller").evaluate("""async (view) => {
        for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
        return view.scrollHeight - view.scrollTop - view.clientHeight;
    }""")


def test_markdown_and_copying_without_a_secure_context(page):
    assert not page.evaluate("isSecureContext")
    question = "    <b>Why</b>\n\t**so**?"
    assert ask(page, question) == [question]
    assert page.locator(".question").inner_text() == question
    reply = page.locator(".reply")
    expect(reply.locator("strong")).to_have_text("bold")
    assert reply.locator("td[align=right]").inner_text() == "1\n2"
    expect(reply.locator("ol")).to_have_attribute("start", "3")
    expect(reply.locator("figcaption span")).to_have_text("python")
    expect(page.locator("#announcer")).to_contain_text("Some bold words")
    expect(reply.locator(".thought")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    assert reply.locator(".thought").inner_text() == THOUGHT
    for where, text in ((".code", CODE), (".under", "".join(ANSWER))):
        reply.locator(f"{where} .copy").click()
        page.locator("#prompt").fill("")
        page.keyboard.press("ControlOrMeta+V")
        expect(page.locator("#prompt")).to_have_value(text)


def test_markdown_keeps_indentation_and_products(page):
    text = "Steps:\n  2*3*4 and 2**3 + 4**5\n    are *plain*"
    script = """async (text) => {
        const answer = Object.assign(document.createElement("div"), { className: "answer" });
        (await import("./page/markdown.js")).showMarkdown(document.body.appendChild(answer), text);
        const shown = answer.innerText;
        answer.remove();
        return shown;
    }"""
    assert page.evaluate(script, text) == text.replace("*plain*", "plain")


def test_a_models_output_runs_nothing_and_fetches_nothing(page):
    ask(page, "Attack #")
    answer = page.locator(".answer")
    expect(answer).to_contain_text("<script>document.title='owned'</script>")
    elements = answer.locator("*").evaluate_all(
        "all => all.map((each) => [each.localName, each.getAttributeNames()])"
    )
    tags = {"div", "p", "br", "a", "figure", "figcaption", "span", "button", "pre", "code"}
    assert {tag for tag, _ in elements} == tags
    attributes = {name for _, names in elements for name in names}
    assert attributes == {"dir", "class", "href", "target", "rel", "title"}
    links = answer.locator("a").evaluate_all("all => all.map((link) => link.href)")
    assert links == [f"http://{HOST}/stolen", f"http://{HOST}/"]
    assert page.title() == "Attack # · chitu"


def test_the_policy_stops_what_might_pass_the_sanitiser(browser, server):
    with browser.new_context() as context:
        (page := context.new_page()).goto(server.url)
        assert page.evaluate("""() => new Promise((resolve) => {
            document.onsecuritypolicyviolation = (event) => resolve(event.violatedDirective);
            new Image().src = "/health";
        })""").startswith("img-src")
        with pytest.raises(playwright.Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")


def test_the_figures_under_an_answer(page, server):
    def accepted():
        metrics = server.http.get("/metrics").text
        return int(float(re.search(r'mtp_accepted_tokens_total\S*"reciter"} (\S+)', metrics)[1]))

    before = accepted()
    ask(page, "Say it again, as you did before: =ABCDEFGH, before: =")
    drafts = accepted() - before
    assert drafts > 1
    figures = r"first\stoken\s[\d.]+\ss\s·\s([\d.]+\stokens/s\s·\s)?9\stokens\s·\s0\sof\s53\scached"
    expect(page.locator(".figures")).to_have_text(re.compile(rf"{figures}\s·\s{drafts}\sdrafts"))
    posted(page, button(page, "Retry").click)
    expect(finished(page).locator(".figures")).to_contain_text("48 of 53 cached")
    expect(page.locator("article")).to_have_count(1)


def test_conversations_and_drafts_survive_a_reload_and_a_deletion(page):
    ask(page, "Keep me?")
    stored(page)
    page.locator("#prompt").fill("half a thought")
    page.reload()
    expect(page.locator("#prompt")).to_have_value("half a thought")
    expect(page.locator(".answer")).to_contain_text("The end.")

    page.locator("#new").click()
    page.locator("#prompt").fill("Unsent")
    page.get_by_role("link", name="Keep me?").click()
    expect(page.locator("#prompt")).to_have_value("half a thought")
    for title in ("Keep me?", "Draft: Unsent"):
        button(page, f"Delete {title}").click()
        expect(notice(page, "deleted")).to_contain_text(title)
        expect(page.get_by_role("link", name=title)).to_have_count(0)
    page.keyboard.press("Enter")  # Undo has the focus
    expect(page.locator("#prompt")).to_have_value("Unsent")
    button(page, "Undo").click()
    button(page, "Delete Draft: Unsent").click()
    stored(page)
    page.reload()
    expect(page.locator("#prompt")).to_have_value("half a thought")
    assert ask(page, "More?") == ["Keep me?", "".join(ANSWER), "More?"]
    expect(page.get_by_role("link", name="Unsent")).to_have_count(0)


def test_settings_and_the_choice_of_an_adapter(page):
    def choose(system, temperature, seed, thinking):
        button(page, "Settings").click()
        page.get_by_label("System prompt").fill(system)
        page.get_by_label("Temperature").fill(temperature)
        page.get_by_label("Seed").fill(seed)
        page.get_by_label("Thinking").select_option(thinking)
        button(page, "Done").click()

    page.evaluate("location.hash = 'plain'")
    page.locator("#prompt").fill("Left as it is")
    page.locator("#new").click()
    model = page.get_by_label("Model")
    expect(model.locator("option")).to_have_text(["reciter", "seer", "tuned (adapter on reciter)"])
    model.select_option("tuned")
    choose("Be <b>brief</b>.", "0", "7", "Off")
    page.evaluate("location.hash = 'plain'")
    expect(page.locator("#system")).to_be_hidden()
    page.locator("#new").click()
    expect(page.locator("#system span")).to_have_text("Be <b>brief</b>.")
    body = send(page, "Why?")
    chosen = {"model": "tuned", "temperature": 0, "seed": 7, "enable_thinking": False}
    assert chosen.items() <= body.items()
    assert body["messages"][0] == {"role": "system", "content": "Be <b>brief</b>."}
    expect(finished(page).locator(".figures")).to_contain_text("tuned")
    expect(page.locator("details")).to_be_hidden()

    model.select_option("reciter")
    choose("", "", "", "Default")
    assert send(page, "Why?").keys() == {"model", "messages", "stream", "stream_options"}
    expect(finished(page).locator("details")).to_be_visible()


def test_images_where_the_model_takes_them(page):
    expect(button(page, "Add images")).to_be_hidden()
    page.get_by_label("Model").select_option("seer")
    with page.expect_file_chooser() as chooser:
        button(page, "Add images").click()
    expect(page.locator("#thinking")).to_have_attribute("hidden", "")
    large = png(picture(0, 4096, 20)) + bytes(2**21)
    files = {"large.png": large, "small.png": png(picture(1)), "notes.png": b"text"}
    chooser.value.set_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(notice(page, "images")).to_contain_text("notes.png is not an image")
    expect(page.locator("#attached img").first).to_have_js_property("naturalWidth", 2048)
    button(page, "Remove image 1").click()
    stored(page)
    page.reload()
    expect(page.locator("#attached img")).to_have_js_property("naturalWidth", 50)
    expect(button(page, "Add images")).to_be_visible()
    [[image, text]] = ask(page, "What?")
    assert (image["image_url"]["url"], text["text"]) == (data_url(picture(1)), "What?")
    expect(page.locator(".figures")).to_contain_text("cached")
    expect(page.locator("article img")).to_have_js_property("naturalWidth", 50)

    page.get_by_label("Model").select_option("reciter")
    ask(page, "And you?")
    expect(notice(page, "request")).to_contain_text("This model takes no images")
    expect(page.locator("#prompt")).to_have_value("And you?")


def test_pasted_and_dropped_images_go_with_a_message_sent_at_once(page):
    script = """(box, urls) => {
        const holding = (url, text) => {
            const data = new DataTransfer();
            const bytes = Uint8Array.from(atob(url.split(",")[1]), (each) => each.charCodeAt(0));
            data.items.add(new File([bytes], "image.png", { type: "image/png" }));
            if (text) data.setData("text/plain", text);
            return data;
        };
        const options = { bubbles: true, cancelable: true };
        return [
            new ClipboardEvent("paste", { ...options, clipboardData: holding(urls[0], "a cell") }),
            new ClipboardEvent("paste", { ...options, clipboardData: holding(urls[0]) }),
            new DragEvent("drop", { ...options, dataTransfer: holding(urls[1]) }),
            new KeyboardEvent("keydown", { ...options, key: "Enter" }),
        ].map((event) => box.dispatchEvent(event));
    }"""
    box, urls = page.locator("#prompt"), [data_url(picture(seed)) for seed in (1, 2)]
    page.get_by_label("Model").select_option("reciter")
    assert box.evaluate(script, urls) == [True, False, False, False]  # the browser pastes the cell
    expect(notice(page, "images")).to_contain_text("This model takes no images")
    page.get_by_label("Model").select_option("seer")
    box.fill("Both?")
    [message] = posted(page, lambda: box.evaluate(script, urls))["messages"]
    assert [part["image_url"]["url"] for part in message["content"][:-1]] == urls
    finished(page)
    page.get_by_label("Model").select_option("reciter")


def test_a_reload_keeps_the_chosen_model_and_the_answer_that_was_being_retried(page, proxy):
    page.get_by_label("Model").select_option("tuned")
    ask(page, "Twice?")
    with proxy.holding("data:"):
        posted(page, button(page, "Retry").click)
        stored(page)
        page.route("**/metrics", lambda _: None, times=1)  # the first poll never ends
        with page.expect_request("**/metrics"):
            page.reload()
    expect(page.locator(".answer")).to_contain_text("The end.")
    assert send(page, "Again?")["model"] == "tuned"
    finished(page)
    page.get_by_label("Model").select_option("reciter")


def test_a_failed_message_returns_to_the_box_and_a_broken_answer_stays(page, proxy):
    with proxy.holding("data:", cut=True):
        send(page, "First?")
        page.locator("#prompt").fill("Second?")
    expect(notice(page, "request")).to_contain_text("back in the box")
    expect(page.locator("#prompt")).to_have_value("First?\n\nSecond?")
    expect(page.locator("article")).to_have_count(0)

    with proxy.holding("and more", cut=True):
        posted(page, button(notice(page, "request"), "Retry").click)
        expect(page.locator(".answer")).to_have_text("Some bold words")
    expect(page.locator(".ending")).to_have_text("This answer broke off.")
    with proxy.holding("data:", cut=True):
        posted(page, button(page.locator(".reply"), "Retry").click)
        expect(page.locator(".answer")).to_be_empty()
    expect(finished(page).locator(".answer")).to_have_text("Some bold words")
    posted(page, button(notice(page, "request"), "Retry").click)
    expect(finished(page).locator(".answer")).to_contain_text("The end.")
    expect(notice(page, "request")).to_have_count(0)


def test_editing_loses_nothing(page):
    ask(page, "Alpha?")
    ask(page, "Beta?")
    button(page, "Edit").last.click()
    expect(page.locator("#prompt")).to_have_value("Beta?")
    button(notice(page, "edit"), "Undo").click()
    expect(page.locator(".question")).to_have_text(["Alpha?", "Beta?"])
    button(page, "Edit").last.click()
    assert ask(page, "Gamma?")[::2] == ["Alpha?", "Gamma?"]
    button(page, "Edit").first.click()
    expect(page.locator("#prompt")).to_have_value("Alpha?")
    assert ask(page, "Delta?") == ["Delta?"]
    page.get_by_role("link", name="Alpha?").click()
    expect(page.locator(".question")).to_have_text(["Alpha?", "Gamma?"])


def test_a_full_conversation_offers_a_new_one(page):
    ask(page, "x" * CONTEXT)
    expect(notice(page, "request")).to_contain_text(f"too long. The model reads at most {CONTEXT}")
    expect(page.locator("#prompt")).to_have_value("x" * CONTEXT)
    ask(page, "x" * (CONTEXT - 10) + "!")
    expect(notice(page, "request")).to_contain_text("This conversation is full")
    ask(page, "Go on?")
    button(page, "Start a new chat").click()
    expect(page.locator("article")).to_have_count(0)
    expect(page.locator("#prompt")).to_have_value("Go on?")


def test_double_clicks_and_a_question_stopped_before_its_answer(page, proxy):
    with proxy.holding("data:"):
        page.locator("#prompt").fill("Early?")
        posted(page, page.locator("#send").dblclick)
        expect(page.locator("#send")).to_have_text("Stop")
        page.locator("#prompt").fill("Not yet")
        page.locator("#prompt").press("Enter")
        with page.expect_event("requestfailed", lambda request: request.method == "POST"):
            page.locator("#send").dblclick()
        expect(page.locator(".ending")).to_contain_text("Stopped before any answer")
        expect(page.locator("#prompt")).to_have_value("Not yet")
    assert ask(page, "Late?") == ["Early?", "Late?"]


def test_a_selection_survives_the_rest_of_an_answer(page, proxy):
    with proxy.holding("and more"):
        send(page, "Why?")
        expect(page.locator(".answer")).to_have_text("Some bold words")
        page.locator(".answer p").click(click_count=3)
    expect(finished(page).locator(".figures")).to_contain_text("tokens/s")
    assert page.evaluate("getSelection().toString()").startswith("Some bold words")


def test_the_view_follows_the_text_unless_the_reader_scrolls_up(page):
    ask(page, "x" * (CONTEXT - 40) + "!")
    assert distance_from_end(page) <= 1 < page.locator("#scroller").evaluate("e => e.scrollTop")
    height = page.locator("#prompt").bounding_box()["height"]
    page.locator("#prompt").fill("line\n" * 3)
    assert page.locator("#prompt").bounding_box()["height"] > 2 * height
    assert distance_from_end(page) <= 1
    page.locator("#scroller").evaluate("view => view.scrollTop -= 200")
    distance_from_end(page)
    page.locator("#prompt").fill("line\n" * 5)
    assert distance_from_end(page) > 200


def test_the_keyboard_and_an_input_method(page, proxy):
    box = page.locator("#prompt")
    expect(box).to_be_focused()
    composition = {"text": "ni", "selectionStart": 2, "selectionEnd": 2}
    page.context.new_cdp_session(page).send("Input.imeSetComposition", composition)
    box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    page.keyboard.insert_text("你")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("?")
    with proxy.holding("and more"):
        body = posted(page, lambda: page.keyboard.press("Enter"))
        assert body["messages"] == [{"role": "user", "content": "你\n?"}]
        expect(page.locator(".answer")).to_have_text("Some bold words")
        page.keyboard.press("Escape")
        expect(page.locator(".ending")).to_have_text("Stopped.")
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Retry")).to_be_focused()
    assert not re.search(r"- (button|textbox|combobox|link)(?! \")", page.aria_snapshot())


def test_two_tabs_lose_nothing(page, proxy):
    ask(page, "Shared?")
    stored(page)
    with visit(page.context, page.url) as other:
        ask(other, "Theirs?")
        expect(page.locator(".question")).to_have_text(["Shared?", "Theirs?"])
        with proxy.holding("data:"):
            send(page, "Mine?")
            expect(other.locator(".question")).to_have_count(3)
            stored(page)
            send(other, "Also theirs?")
            stored(other)
        expect(notice(page, "fork")).to_be_visible()
        expect(page.locator(".answer").nth(2)).to_contain_text("The end.")
        expect(finished(other).locator(".answer")).to_contain_text("The end.")
        expect(other.locator(".question")).to_have_count(4)
        for each in (page, other):
            expect(each.get_by_role("link", name="Shared?")).to_have_count(2)
    button(notice(page, "fork"), "Dismiss").click()


def test_a_full_storage_is_reported_until_there_is_room(page):
    stored(page)
    page.evaluate("""() => {
        for (let size = 2 ** 23; size >= 1; size /= 2) {
            try { localStorage[`filler${size}`] = "x".repeat(size); } catch {}
        }
    }""")
    page.locator("#prompt").fill("No room for a draft as long as this one")
    expect(notice(page, "storage")).to_contain_text("storage is full")
    page.evaluate("for (let n = 2 ** 23; n >= 1; n /= 2) localStorage.removeItem(`filler${n}`)")
    page.locator("#prompt").fill("Room")
    expect(notice(page, "storage")).to_have_count(0)


def test_a_full_database_is_reported_and_the_chat_goes_on(page):
    origin = page.evaluate("location.origin").replace(HOST, "127.0.0.1")  # with a database unused
    session = page.context.new_cdp_session(page)
    session.send("Storage.overrideQuotaForOrigin", {"origin": origin, "quotaSize": 1})
    with visit(page.context, f"{origin}{PREFIX}/") as other:
        ask(other, "One?")
        expect(notice(other, "storage")).to_contain_text("storage is full")
        assert ask(other, "Two?")[::2] == ["One?", "Two?"]


def test_a_phone_whose_storage_is_blocked(browser, proxy):
    block = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
        const get = () => { throw new DOMException("", "SecurityError"); };
        Object.defineProperty(window, name, { get });
    }"""
    size = {"width": 360, "height": 640}
    with profile(browser, viewport=size, is_mobile=True, has_touch=True) as context:
        page = visit(context, proxy.url, block)
        expect(notice(page, "storage")).to_contain_text("blocks this page's storage")
        page.locator("#prompt").fill("Why?")
        posted(page, page.locator("#send").tap)
        finished(page)
        measure = """() => [...document.querySelectorAll("button, select, summary, nav a")]
            .map((each) => each.getBoundingClientRect()).filter(({ width }) => width)
            .map(({ width, height, right }) => right > 360 ? 0 : Math.min(width, height))"""
        assert min(page.evaluate(measure)) >= 44
        button(page, "Conversations").tap()
        assert min(page.evaluate(measure)) >= 44
        page.locator("#new").click()
        button(page, "Conversations").click()
        page.get_by_role("link", name="Why?").tap()
        expect(page.locator(".answer")).to_contain_text("The end.")


def test_the_key(browser, server):
    with profile(browser) as context:
        (page := context.new_page()).goto(server.url)
        expect(page.locator("#key-message")).to_have_text("This server needs an API key.")
        expect(page.locator("#key")).to_be_focused()
        enter_key(page, "wrong")
        expect(page.locator("#key-message")).to_contain_text("refused this API key")
        ask(page, "Why?")
        expect(page.locator("#prompt")).to_have_value("Why?")
        enter_key(page)
        expect(page.locator("#key-form")).to_be_hidden()
        posted(page, button(page, "Retry").click)
        expect(finished(page).locator(".answer")).to_contain_text("The end.")
        assert "sésame" not in page.evaluate("JSON.stringify(localStorage)")

        button(page, "API key").click()
        page.get_by_label("Remember").check()
        button(page, "Use key").click()
        page.evaluate("sessionStorage.clear()")
        page.reload()
        expect(page.locator("#state")).to_have_text("ready")


def test_a_server_that_hangs_and_dies(browser, server):
    """The last test here, as it ends the shared server."""
    with profile(browser) as context:
        context.clock.install()
        page = visit(context, server.url)
        front = server.engine.parent()
        front.suspend()
        state = page.locator("#state")
        wait_until(lambda: page.clock.fast_forward(6000) or state.inner_text() == "not responding")
        front.resume()
        expect(page.locator("#state")).to_have_text("ready")

        for engine in (engines := front.children()):
            engine.suspend()
        expect(notice(page, "server")).to_contain_text("engine is not responding")
        send(page, "Anyone?")
        expect(page.locator("#state")).to_have_text("busy")
        page.clock.fast_forward(30000)
        expect(page.locator("#state")).to_have_text("stalled")
        with page.expect_response("**/v1/models"):
            button(page, "Stop").click()
        with page.expect_request("**/metrics"):  # the poll that saw the Stop is over
            pass
        assert state.inner_text() == "stalled"
        send(page, "Anyone?")
        for engine in engines:
            engine.kill()
        expect(notice(page, "request")).to_contain_text("killed by signal 9")
        expect(page.locator("#prompt")).to_have_value("Anyone?")
        expect(page.locator("#state")).to_have_text("offline")
