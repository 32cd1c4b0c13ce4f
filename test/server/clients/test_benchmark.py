"""The benchmarks' clients against a real server."""

import json
import subprocess
import sys
from pathlib import Path

from benchmark_serving import main
from harness import results

SCRIPT = Path(__file__).parents[3] / "benchmarks/benchmark_serving.py"


def test_a_sweep_counts_what_the_server_counts(tiny, tmp_path):
    def totals():
        return [tiny.metric(f"{name}_tokens_total") for name in ("prompt", "generated")]

    options = "--concurrency 1 3 --requests 6 --warmups 0 --input-len 24 --output-len 9 --name a b"
    command = [sys.executable, SCRIPT, "--url", tiny.url, f"{tiny.url}/v1", *options.split()]
    before = totals()
    shown = subprocess.check_output([*command, "--json", tmp_path / "out.json"], text=True)
    assert "b, 3 at once: 6 requests completed and 0 failed" in shown
    points = [point for series in results.load(tmp_path / "out.json") for point in series.points]
    assert [(each.concurrency, each.output_tokens) for each in points] == [(1, 54), (3, 54)] * 2
    prompt_tokens = sum(each.prompt_tokens for each in points)
    assert totals() == [before[0] + prompt_tokens, before[1] + 4 * 54]


def test_conversations_at_a_rate(tiny, tmp_path):
    def talk(*texts):
        turns = zip(("human", "gpt"), texts, strict=True)
        return {"conversations": [{"from": who, "value": text} for who, text in turns]}

    talks = [talk("Short?", "x" * 12), talk("Long?", "x" * 400), talk("Wordy? " * 50, "x")]
    (file := tmp_path / "chats.json").write_text(json.dumps(talks))
    options = "--api chat --rate 100 --requests 4 --input-len 20 --output-len 10"
    main(f"--url {tiny.url} {options} --dataset {file} --json {tmp_path}/out.json".split())
    [point] = results.load(tmp_path / "out.json")[0].points
    assert (point.rate, point.completed, point.output_tokens) == (100, 4, 2 * (3 + 10))
