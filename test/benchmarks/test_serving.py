"""The serving benchmark against a mock, whose delays and faults are known."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from statistics import fmean, stdev

import pytest
from msgspec.structs import astuple

from benchmark_serving import main
from chitu.errors import ChituError
from harness import display, results
from harness.load import poisson
from harness.timing import Timing
from harness.wire import Endpoint
from support.server import PATIENCE, free_port

FIRST, GAP = 0.1, 0.04
USAGE = {"prompt_tokens": 50, "completion_tokens": 7}


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


# A number is a pause. The chunks hold one token, three and three.
REPLY = [delta(role="assistant", content=""), FIRST, delta(content="a"), GAP, delta(content="bcd")]
REPLY += [GAP, delta(reasoning_content="efg"), delta("length"), {"choices": [], "usage": USAGE}]


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        allowed = self.headers["Authorization"] == self.server.authorization
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "mock"}]}' if allowed else b"Who are you?")

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply = self.server.replies.pop(0) if self.server.replies else REPLY
        self.server.together.wait(PATIENCE)
        self.send_response(reply if isinstance(reply, int) else 200)
        self.end_headers()
        if isinstance(reply, int):
            self.wfile.write(b'{"error": {"message": "Too busy."}}')
            return
        for part in reply:
            if isinstance(part, float):
                time.sleep(part)
            elif part is None:
                self.rfile.read()  # until the client hangs up
            else:
                line = f"data: {json.dumps(part)}\r\n\r\n".encode()
                self.wfile.write(line[:9])
                self.wfile.write(line[9:])

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.bodies, server.replies, server.authorization = [], [], None
        server.together, server.url = threading.Barrier(1), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "results.json"


def measure(mock, saved, options):
    main(["--url", mock.url, "--json", str(saved), "--warmups", "0", *options.split()])
    return results.load(saved)[0]


def test_the_times_of_known_delays(mock, saved):
    [point] = measure(mock, saved, "--api chat --requests 1").points
    assert (point.prompt_tokens, point.output_tokens) == (50, 7)
    # A busy machine only makes things later, and then the parts still add up.
    first, pace, gap = point.ttft_ms.mean, point.tpot_ms.mean, point.between_tokens_ms.mean
    assert first >= 1000 * FIRST
    assert 6 * pace == pytest.approx(2 * gap)
    assert 1000 * (FIRST + 2 * GAP) <= first + 6 * pace <= point.latency_ms.mean + 1e-6
    assert point.latency_ms.mean < 1000 * point.seconds
    assert point.output_tokens_per_s == 7 / point.seconds


def test_the_statistics_of_known_times():
    timings = [
        Timing([n / 1000, n / 1000 + 0.01, n / 1000 + 0.04], 1, 10, 2, 5) for n in range(101)
    ]
    point = results.summarise([*timings, Timing([0.05], 1, 10, 0, 5), "lost"], 2.0, 4, None)
    assert (point.completed, point.failed, point.errors) == (102, 1, {"lost": 1})
    assert (point.output_tokens_per_s, point.total_tokens_per_s) == (255, 765)
    assert astuple(point.ttft_ms) == pytest.approx((50, 50, 89.9, 98.99, 100))
    assert astuple(point.tpot_ms) == pytest.approx((10,) * 5)
    assert astuple(point.between_tokens_ms) == pytest.approx((20, 20, 30, 30, 30))
    assert point.tokens_per_s_per_user == pytest.approx(100)


def test_arrivals_are_poisson():
    gaps = [later - earlier for earlier, later in pairwise(poisson(10_000, rate=4, seed=0))]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)


@pytest.mark.parametrize("load", ["--concurrency 3", "--rate 50"])
def test_requests_do_not_wait_for_each_other(mock, saved, load):
    mock.together = threading.Barrier(3)
    [point] = measure(mock, saved, f"{load} --requests 3").points
    assert point.completed == 3
    assert not point.rate or point.seconds > max(poisson(3, point.rate, seed=0))


def test_failures_are_counted_and_shown(mock, saved, capsys):
    mock.replies = [429, 429, REPLY[:3], REPLY[:-1], [{"error": {"message": "It died."}}], ["?"]]
    with pytest.raises(ChituError, match="6 of the requests failed"):
        measure(mock, saved, "--requests 7")
    [point] = results.load(saved)[0].points
    assert (point.completed, point.failed, point.output_tokens) == (1, 6, 7)
    shown = capsys.readouterr().out
    for words in ("2 × HTTP 429: Too busy.", "no finish_reason", "no usage", "It died.", "form"):
        assert words in shown


def test_a_silent_server_is_given_up_on(mock, saved, capsys):
    mock.replies = [[None]]
    with pytest.raises(ChituError, match="1 of the requests failed"):
        measure(mock, saved, "--requests 1 --timeout 0.1 --model any")
    assert "no whole reply in 0.1 s" in capsys.readouterr().out


def test_a_key_is_sent_and_not_saved(mock, saved):
    mock.authorization = "Bearer secret"
    with pytest.raises(ChituError, match="HTTP 401: Who are you"):
        measure(mock, saved, "--requests 1")
    assert measure(mock, saved, "--requests 1 --api-key secret").model == "mock"
    assert "secret" not in saved.read_text()


def test_each_load_has_the_same_prompts_after_fresh_words(mock, saved):
    mock.replies = [[delta("stop", content="a"), {"usage": USAGE}]] * 8
    lengths = "--input-len 40 --output-len 20 --shortest 0.5"
    measure(mock, saved, f'--concurrency 1 1 --requests 4 {lengths} --extra-body {{"top_k":3}}')
    prompts = [body["prompt"].split() for body in mock.bodies]
    assert [each[4:] for each in prompts[:4]] == [each[4:] for each in prompts[4:]]
    assert len({tuple(each[:4]) for each in prompts}) == 8
    assert 20 <= min(map(len, prompts)) < max(map(len, prompts)) <= 40
    assert all(10 <= body["max_tokens"] <= 20 and body["top_k"] == 3 for body in mock.bodies)


def test_saved_files_share_a_plot(mock, tmp_path):
    files = [tmp_path / "ours.json", tmp_path / "theirs.json"]
    for file, devices in zip(files, (1, 4), strict=True):
        series = measure(mock, file, f"--requests 1 --name {file.stem} --devices {devices}")
    [(per_user, per_device, point)] = display.curve(series)
    assert (per_user, per_device) == (1000 / point.tpot_ms.mean, 57 / point.seconds / 4)
    for name in ("plot.svg", "plot.png"):
        main(["--load", *map(str, files), "--plot", str(tmp_path / name)])
    assert {"ours", "theirs"} <= set(re.findall(r">(\w+)<", (tmp_path / "plot.svg").read_text()))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--url 127.0.0.1:{port}", "cannot reach"),
        ("--url ftp://127.0.0.1", "not of the form"),
        ("--load {folder}/new.json", "format version 2"),
        ("--load {folder}/new.json --plot {folder}/plot.gif", "is neither"),
        ("--load {folder}/new.json --plot {folder}/plot.png", "pip install matplotlib"),
        ("--url 127.0.0.1:{port} --json {folder}/absent/results.json", "cannot write"),
    ],
)
def test_what_would_fail_is_refused_first(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(display, "find_spec", lambda _: None)
    (tmp_path / "new.json").write_text('{"version": 2}')
    with pytest.raises(ChituError, match=message):
        main(options.format(port=free_port(), folder=tmp_path).split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--load saved.json --devices 4", "--devices needs a --url"),
        ("--url 127.0.0.1:{port} --dataset=", "--dataset needs a file"),
        ("--url 127.0.0.1:{port} --rate fast", "not a finite number"),
        ("--url 127.0.0.1:{port} --extra-body top_k=3", "takes a JSON object"),
        ("--url 127.0.0.1:{port} --json ~no-such-user/results.json", "home folder"),
        ("--url 127.0.0.1:{port} --model caf\udce9", "--model is not UTF-8"),
        ("--url 127.0.0.1:{port} --name caf\udce9", "--name is not UTF-8"),
        ("--url 127.0.0.1:{port} --api-key caf\udce9", "--api-key is not UTF-8"),
        ("--url 127.0.0.1:{port}/caf\udce9", "--url is not UTF-8"),
    ],
)
def test_a_bad_option_is_explained(capsys, options, message):
    with pytest.raises(SystemExit):
        main(options.format(port=free_port()).split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_may_have_its_path_or_not(path):
    assert Endpoint(f"http://127.0.0.1:8{path}").url == "http://127.0.0.1:8/v1"
