"""chitu run-batch, as a process of its own."""

import json
import subprocess
import sys

import pytest

from chitu.cli.run_batch import run_batch
from chitu.errors import ChituError
from support.checkpoints import save_checkpoint
from support.server import wait_until

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=8192)


@pytest.fixture
def words(checkpoint, tmp_path):
    return [str(checkpoint), "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]


def line(name, url="/v1/completions", **body):
    body = body or {"prompt": "Hi", "max_tokens": 2}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}) + "\n"


def results(folder):
    return [json.loads(text) for text in (folder / "out").read_text().splitlines()]


def test_every_line_gets_a_result_and_mended_ones_run_again(words, tmp_path, capfd):
    lines = [line("chat", "/v1/chat/completions", **HI), line("claude", "/v1/messages", **HI)]
    (tmp_path / "in").write_text("".join([*lines, line("bad", prompt="Hi", n=0), "{oops\n"]))
    run_batch(words)
    chat, claude, bad, broken = results(tmp_path)
    assert chat["response"]["body"]["object"] == "chat.completion"
    assert claude["response"]["body"]["type"] == "message"
    assert (bad["custom_id"], bad["response"]["status_code"]) == ("bad", 400)
    assert broken["error"]["message"].startswith("Line 4")
    said = capfd.readouterr().err
    assert "4/4" in said and "2 answered and 2 failed" in said

    (tmp_path / "in").write_text("".join([line("bad"), *lines]))
    run_batch(words)
    mended, *kept = results(tmp_path)
    assert mended["response"]["status_code"] == 200 and kept == [chat, claude]

    before = (tmp_path / "out").read_bytes()
    (tmp_path / "in").write_text("".join([line("bad", prompt="Edited"), *lines]))
    with pytest.raises(ChituError, match=r"line 1 of .* is no answer"):
        run_batch(words)
    assert (tmp_path / "out").read_bytes() == before


@pytest.mark.slow
def test_a_killed_run_resumes(words, tmp_path):
    slow = line("slow", prompt="Hi", max_tokens=8000, ignore_eos=True)
    (tmp_path / "in").write_text(slow + line("quick"))
    out = tmp_path / "out"
    with subprocess.Popen([sys.executable, "-m", "chitu", "run-batch", *words]) as process:
        wait_until(lambda: out.exists() and out.read_text().endswith("\n"))
        with pytest.raises(ChituError, match="another run"):
            run_batch(words)
        process.kill()
    [quick] = results(tmp_path)
    out.write_text(out.read_text() + '{"id":"batch_req_12')
    (tmp_path / "in").write_text(line("slow") + line("quick"))
    run_batch(words)
    assert [each["custom_id"] for each in results(tmp_path)] == ["slow", "quick"]
    assert results(tmp_path)[1] == quick


@pytest.mark.parametrize(
    ("given", "existing", "message"),
    [
        (None, None, "no file"),
        (b"", None, "no requests"),
        (b'[{"custom_id": "a"}]', None, "JSON array"),
        (line("a").encode("utf-16"), None, "not UTF-8"),
        (line("a").encode(), "my notes", "no answer"),
        (line("a").encode(), line("a"), "no answer"),
    ],
)
def test_unfit_files_are_refused_and_left_alone(words, tmp_path, given, existing, message):
    if given is not None:
        (tmp_path / "in").write_bytes(given)
    if existing:
        (tmp_path / "out").write_text(existing)
    with pytest.raises(ChituError, match=message):
        run_batch(words)
    assert (
        (tmp_path / "out").read_text() == existing if existing else not (tmp_path / "out").exists()
    )
