"""The two single-request scripts, run as a user runs them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from chitu.errors import ChituError
from support import single_req
from support.checkpoints import save_checkpoint

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("model"), "qwen2")
    model = ["models=auto", f"models.ckpt_dir={folder}", "request.max_new_tokens=12"]

    def run(name, *overrides):
        command = [sys.executable, HERE / f"single_req_{name}.py", *model, *overrides]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


def test_a_saved_run_is_matched_exactly_under_other_settings(script, tmp_path):
    path = tmp_path / "runs" / "a.json"
    made = script("test", f"request.save_path={path}", "request.prompt_tokens_len=33")
    assert "(33 random tokens)" in made.stdout, made.stderr
    [sample] = single_req.load(path).samples
    assert (len(sample.prompt), len(sample.tokens)) == (33, 12)

    compare = ["compare", f"request.compare_path={path}", "request.tolerance=0"]
    same = script(*compare, "infer.cache_type=skew", "infer.prefill_chunk_size=5")
    assert (same.returncode, "passed" in same.stdout) == (0, True), same.stderr
    other = script(*compare, "dtype=float32")
    assert (other.returncode, "FAILED: 12 positions" in other.stderr) == (1, True), other.stderr


def test_transformers_is_the_default_oracle(script):
    result = script("compare", "dtype=float32", "request.frequency_penalty=1")
    assert result.returncode == 0, result.stderr
    assert "prompt 2: " in result.stdout and "within 0.001 of transformers" in result.stdout


RUN = {"version": 1, "model": "m", "precision": "bfloat16"}
SAMPLE = {"prompt": [5], "tokens": [7], "logprobs": [{"7": -0.5}]}


def test_format_version_1_opens(tmp_path):
    (tmp_path / "run").write_text(json.dumps(RUN | {"samples": [SAMPLE]}), "utf-8-sig")
    assert single_req.load(tmp_path / "run").samples == [single_req.Sample([5], [7], [{7: -0.5}])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RUN | {"version": 2}, "format version 2"),
        (RUN | {"samples": []}, "no samples"),
        (RUN | {"samples": [SAMPLE | {"tokens": [7, 8]}]}, "differ in length"),
    ],
)
def test_a_bad_saved_run_is_refused(tmp_path, content, message):
    (tmp_path / "run").write_text(json.dumps(content))
    with pytest.raises(ChituError, match=message):
        single_req.load(tmp_path / "run")
