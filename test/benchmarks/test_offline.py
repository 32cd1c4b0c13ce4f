import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmark_offline import Figures, dialogue_prompts, figures, main
from chitu.errors import ChituError
from chitu.text.loading import byte_tokenizer
from harness.sharegpt import Dialogue
from support.checkpoints import save_checkpoint

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "benchmarks/benchmark_offline.sh"


def run(*overrides):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command, environment = [SCRIPT, *overrides], os.environ | {"PATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if re.match(r" +\d", line)]
    return result, rows


def spans(path):
    return [each for each in json.loads(path.read_bytes())["traceEvents"] if each["ph"] == "X"]


def test_random_batches_on_two_ranks_as_their_traces_show_them(tmp_path):
    result, rows = run(
        *("models=Qwen3-0.6B", "debug.miniature=true", "infer.pp_size=2"),
        *("benchmark.num_reqs_list=[1,3]", "benchmark.iters=2"),
        *("benchmark.input_len=40", "benchmark.output_len=6"),
        *(f"debug.trace_dir={tmp_path}", "metrics.log_phases=true", "metrics.log_steps=5"),
    )
    assert [row[:2] for row in rows] == [["1", "6"], ["3", "18"]]
    assert all(float(figure) > 0 for row in rows for figure in row)
    assert re.search(r"ms a step: plan [\d.]+, start [\d.]+, wait [\d.]+, update", result.stderr)
    assert "no effect" not in result.stderr and "request 0" not in result.stdout

    # Each run computes every prompt whole: a warm-up of 4 tokens, and two of 6.
    first, second = map(spans, sorted(tmp_path.glob("rank-*.json")))
    for rank in (first, second):
        computed = sum(each["args"]["rows"] for each in rank if each["name"] == "forward")
        assert computed == (1 + 3) * (43 + 45 + 45)
    assert {"plan", "start", "wait", "update"} <= {each["name"] for each in first}
    assert "sampling" in {each["name"] for each in second} - {each["name"] for each in first}


def test_conversations_may_stop_early_and_be_printed(tmp_path):
    folder = save_checkpoint(tmp_path, "llama")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(256))}))
    turns = [{"from": "human", "value": "Tell me more."}, {"from": "gpt", "value": "Gladly."}]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": turns}]))
    result, [row] = run(
        *("models=auto", f"models.ckpt_dir={folder}", "benchmark.input_len=20"),
        *("benchmark.dataset=sharegpt", f"benchmark.dataset_path={tmp_path}/chats.json"),
        *("benchmark.stop_with_eos=true", "benchmark.debug_print=true"),
        *("serve.port=8123", "serve.api_keys=[{key:hush}]", "serve.stream_interval=2"),
    )
    assert re.findall(r"(\S+) has no effect", result.stderr) == ["serve.port", "serve.api_keys"]
    assert "hush" not in result.stderr
    assert (row[1], row[3], row[6]) == ("1", "-", "-")  # one token has no pace
    assert result.stdout.count("request 0: ") == 3


def test_figures_of_known_arrivals():
    early, late = [(1.0, 1), (2.0, 1), (3.0, 2)], [(2.0, 1), (3.0, 1), (4.0, 1)]
    assert figures([early, late], prompt_tokens=100) == pytest.approx(
        Figures(7, 100 / 2, 4 / 2, 7 / 4, 1500, 1000 * (2 / 3 + 1) / 2)
    )


def test_conversations_are_cut_to_length_and_short_ones_passed_over():
    tokenizer = byte_tokenizer()
    dialogues = [Dialogue(["a", "b"], "b"), Dialogue(["abc", "defghij"], "defghij")]
    whole = tokenizer.encode("abc\n\ndefghij", add_special_tokens=True)
    assert dialogue_prompts(dialogues, tokenizer, 1, 8) == [whole[:8]]
    with pytest.raises(ChituError, match="1 of the file's 2 have that many"):
        dialogue_prompts(dialogues, tokenizer, 2, 8)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("infer.max_seq_len=255", "add up to 256, and infer.max_seq_len is 255"),
        ("benchmark.num_reqs_list=[1,33]", "add infer.max_reqs=33"),
        ("benchmark.dataset=sharegpt benchmark.dataset_path=absent.json", "cannot read absent"),
    ],
)
def test_a_bad_workload_is_refused_before_loading(overrides, message):
    with pytest.raises(ChituError, match=message):
        main(["debug.miniature=true", *overrides.split()])
