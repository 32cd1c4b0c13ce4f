import json
import re
import subprocess
import sys

import psutil
import pytest

from chitu.cli.plan import plan
from chitu.compat.translation import config_for
from chitu.engine.memory import check_fit
from chitu.errors import ChituError
from chitu.models.base import Decoder
from chitu.utils.machine import ResourceLimit
from support.checkpoints import random_model, save_checkpoint
from support.server import Server
from support.tools import GRANITE, downloaded_or_skip, repeats


@pytest.fixture
def planned(capsys):
    def run(*words):
        plan(["--json", *words])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.slow
def test_deepseek_r1(planned):
    # `auto` would add the MTP layer, which the published 671 billion leave out.
    result = planned("DeepSeek-R1", "infer.tp_size=8", "infer.mtp_size=1", "--memory", "141GB")
    assert round(result["parameters"] / 1e9) == 671 and result["kv_bytes_per_token"] == 70272
    assert len(result["ranks"]) == 8 and result["largest_batch"] > 0
    assert 671e9 < sum(rank["weight_bytes"] for rank in result["ranks"]) < 1.06 * 671e9
    assert min(option["devices"] for option in result["layouts"]) == 8


@pytest.mark.slow
def test_a_bare_config_json(tmp_path):
    file = save_checkpoint(tmp_path, "mixtral") / "config.json"
    (tmp_path / "model.safetensors").unlink()
    command = [sys.executable, "-m", "chitu.plan", "models=auto", f"models.ckpt_dir={file}"]
    result = json.loads(subprocess.check_output([*command, "--json"]))
    assert result["parameters"] == random_model("mixtral").num_parameters()


def test_the_table_says_what_does_not_fit_and_what_would(capsys):
    plan(["models=Llama-3.1-8B", "--memory", "12GiB"])
    before, after = capsys.readouterr().out.split("layouts that fit")
    assert "one rank: does not fit" in before and "14.96 GiB" in before
    assert "infer.tp_size=2" in after and "infer.pp_size=2" in after


@pytest.mark.parametrize(
    ("setting", "verdict"),
    [
        ("infer.num_blocks=100000", "one rank: does not fit"),
        ("infer.max_seq_len=32768", "one rank: fits only shorter requests, of up to"),
        ("infer.dp_size=2", "infer.dp_size=2: does not fit"),  # they share the machine
    ],
)
def test_the_verdict_is_the_servers(capsys, monkeypatch, setting, verdict):
    monkeypatch.setattr("chitu.cli.plan.memory_budget", lambda: ResourceLimit(20 << 30, "the test"))
    plan(["models=Qwen3-8B", "infer.compress_weights=false", setting])
    assert verdict in capsys.readouterr().out


def resident(*settings):
    """Each rank's memory of its own, once it has loaded."""
    with Server(None, *settings) as server:
        children = psutil.Process(server.ready().process.pid).children()
        sizes = [child.memory_info() for child in sorted(children, key=psutil.Process.create_time)]
    return [size.rss - size.shared for size in sizes]


@pytest.mark.parametrize("layout", ["infer.dp_size=2 infer.ep_size=2", *repeats("infer.pp_size=2")])
@pytest.mark.slow
def test_the_plan_is_near_measured_memory(planned, layout):
    downloaded_or_skip(GRANITE)
    settings = ["models=granite-3.1-1b-a400m-instruct", *layout.split()]
    runtime, measured = resident(*settings, "debug.miniature=true"), resident(*settings)
    for number, rank in enumerate(planned(*settings)["ranks"]):
        assert 0.95 < (measured[number] - runtime[number]) / rank["weight_bytes"] < 1.05


@pytest.mark.slow
def test_a_model_too_large_for_its_gpu_is_told_of_experts_on_the_cpu(planned, capsys):
    words = ["Qwen3-30B-A3B", "infer.device=cuda", "--memory", "24GiB"]
    whole = planned(*words)
    layers = int(re.search(r"fits with infer.cpu_experts=(\d+)", whole["advice"])[1])
    [before], [after] = whole["ranks"], planned(*words, f"infer.cpu_experts={layers}")["ranks"]
    moved = layers * 128 * 3 * 768 * 2048 * 2
    assert after["fits"] and not before["fits"] and not before["host_weight_bytes"]
    assert before["weight_bytes"] - after["weight_bytes"] == moved
    assert 0.75 * moved < after["host_weight_bytes"] <= moved  # if it is held in 12 bits
    plan(["Qwen3-30B-A3B", "infer.cpu_experts=all", "--memory", "24GiB"])
    assert "host memory" in capsys.readouterr().out


def test_the_server_names_the_memory_that_is_short_of_experts(monkeypatch):
    def check(cpu_experts, gpu):
        config = config_for("granite-3.1-1b-a400m-instruct", device="cuda", cpu_experts=cpu_experts)
        check_fit(config, config.models.architecture, ResourceLimit(gpu, "the GPU"), range(1))

    monkeypatch.setattr("chitu.engine.memory.memory_budget", lambda: ResourceLimit(1 << 30, "RAM"))
    with pytest.raises(ChituError, match=r"It fits with infer.cpu_experts=\d+, which keeps"):
        check(0, 3 << 30)
    with pytest.raises(
        ChituError, match=r"cpu_experts=all needs [\d.]+ GiB of host memory, but only 1.00"
    ):
        check("all", 3 << 30)


@pytest.mark.parametrize("cache_type", ["paged", "skew"])
def test_windows_leave_the_memory_to_a_long_context(planned, cache_type):
    settings = ["infer.max_seq_len=131072", f"infer.cache_type={cache_type}"]
    result = planned("gemma-3-12b-it", "infer.device=cuda", *settings, "--memory", "48GiB")
    per_layer = 2 * 8 * 256 * 2  # keys and values, heads, channels and bytes
    assert result["kv_bytes_per_token"] == 8 * per_layer
    assert result["kv_bytes_per_request"] == 40 * per_layer * (1024 + 16)
    [rank] = result["ranks"]
    assert rank["cache_bytes"] < 131072 * 48 * per_layer / 2
    assert (rank["max_seq_len"], result["largest_batch"]) == (131072, 1)


def test_a_stage_with_no_state_limits_nothing(planned, capsys, monkeypatch):
    words = ["gemma-3-1b-it", "infer.pp_size=2", "infer.mtp_size=1", "--memory", "8GiB"]
    last, states = planned(*words)["ranks"][1], Decoder.states.fget
    monkeypatch.setattr(Decoder, "states", property(lambda m: states(m) if m.head else []))
    result = planned(*words)
    assert [rank["largest_batch"] for rank in result["ranks"]] == [None, result["largest_batch"]]
    assert result["ranks"][0]["fits"] and result["ranks"][1] == last
    plan(words)
    assert " any" in capsys.readouterr().out
