import re
import subprocess
import time
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.server import wait_until
from support.tools import find_or_skip

ENDLESS = {"max_tokens": 10000, "ignore_eos": True}


def totals(server):
    """Every series of an idle server, as `name` or `name:label`."""
    wait_until(server.is_idle)
    found = Counter()
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            found[":".join([name.removeprefix("chitu_"), *labels.values()])] = value
    return found


def test_every_choice_and_token_is_counted_once(tiny):
    before = totals(tiny)
    tiny.complete([3, 4, 5], n=2, max_tokens=7, ignore_eos=True)
    tiny.complete([3, 4, 5], logit_bias={"1": 100})  # EOS at once
    gained = totals(tiny) - before

    assert gained["prompt_tokens_total"] == 9
    assert gained["generated_tokens_total"] == 15
    assert gained["finished_requests_total:length"] == 2
    assert gained["finished_requests_total:stop"] == 1
    counts = {"time_to_first_token": 3, "time_between_tokens": 12, "request_latency": 3}
    counts["request_queue_time"] = 3
    for name, count in counts.items():
        assert gained[f"{name}_seconds_count"] == gained[f"{name}_seconds_bucket:+Inf"] == count
    waits = gained["time_to_first_token_seconds_sum"] + gained["time_between_tokens_seconds_sum"]
    assert 0 < waits <= gained["request_latency_seconds_sum"]


def test_prefix_hits_agree_with_usage(tiny):
    prompt = list(range(200, 100, -1))
    tiny.complete(prompt, max_tokens=1)
    before = totals(tiny)
    cached = tiny.complete(prompt, max_tokens=1).usage.prompt_tokens_details.cached_tokens
    assert (totals(tiny) - before)["cached_tokens_total"] == cached > 0


def test_a_hang_up_is_counted_but_has_no_latency(tiny):
    before = totals(tiny)
    with tiny.complete("Hi", stream=True, **ENDLESS) as stream:
        next(stream)
    gained = totals(tiny) - before
    assert gained["finished_requests_total:abort"] == 1
    assert gained["request_latency_seconds_count"] == 0


def test_time_in_the_queue_is_told_from_time_in_steps(tiny):
    before = totals(tiny)
    with tiny.complete("Hi", n=4, stream=True, **ENDLESS) as filling:
        next(filling)
        waiting = tiny.complete("Hi", max_tokens=1, stream=True)
        wait_until(lambda: tiny.metric("waiting_requests"))
        began = time.monotonic()
        wait_until(
            lambda: tiny.metric("generated_tokens_total") > before["generated_tokens_total"] + 400
        )
        waited = time.monotonic() - began
    list(waiting)
    gained = totals(tiny) - before
    queued = gained["request_queue_time_seconds_sum"]
    assert waited < queued < gained["time_to_first_token_seconds_sum"]


def test_a_refusal_is_logged_and_counted(tiny):
    before = totals(tiny)
    tiny.http.post("/v1/messages", json={"messages": []}, headers={"X-Request-Id": "mine"})
    tiny.http.get("/v1/files/file-0")
    tiny.http.get("/a%0Aforged line")
    tiny.http.post("/flush_cache", headers={"Origin": "https://other.example"})
    tiny.http.get("/v1/models", headers={"A": "x" * 40_000})
    refused = {k.partition(":")[2]: n for k, n in (totals(tiny) - before).items() if "refused" in k}
    expected = ["/v1/messages:400", "/v1/files/{file_id}:404", "other:404", "/flush_cache:403"]
    assert refused == dict.fromkeys([*expected, "/v1/models:431"], 1)
    assert re.search(r"Refused request mine to '/v1/messages' with 400: .messages: ", tiny.log)
    assert "\nforged" not in tiny.log


def test_promtool_has_no_complaint(tiny):
    command = [find_or_skip("promtool"), "check", "metrics"]
    tiny.complete("Hi", max_tokens=3)
    result = subprocess.run(command, input=tiny.http.get("/metrics").content, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_probes(tiny, method):
    def probe(path):
        return tiny.http.request(method, path).raise_for_status().json()

    assert probe("/ping") == {"message": "Connection succeeded"}
    assert probe("/status") == {"message": "True"}
    with tiny.complete("Hi", n=6, stream=True, **ENDLESS) as stream:
        next(stream)
        assert probe("/load_status") == {"load_score": "150", "handle_reqs": "6", "max_reqs": "4"}
    wait_until(lambda: probe("/load_status")["load_score"] == "0")
