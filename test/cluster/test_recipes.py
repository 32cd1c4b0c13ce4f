"""`chitu recipe`."""

import json
import re
from pathlib import Path

import pytest

from chitu.cli.cluster import recipe
from chitu.cluster import recipes
from chitu.cluster.recipes import INPUTS
from chitu.errors import ChituError
from chitu.protocol.messages import Vocabulary
from chitu.text.loading import byte_tokenizer
from support.cluster import body, expected, stream, workers
from support.server import Server, wait_until

FILE = Path(__file__).with_name("recipes.yaml")


@pytest.fixture
def dry_run(capsys, monkeypatch):
    def run(model, *arguments, file=FILE, **environment):
        for name in INPUTS:
            monkeypatch.setenv(name, str(environment.get(name, "")))
        recipe([str(file), model, "--dry-run", *arguments])
        return json.loads(capsys.readouterr().out)

    return run


def sizes(role):
    return [role["infer"][f"{axis}_size"] for axis in ("tp", "dp", "ep")]


def test_the_defaults(dry_run):
    result = dry_run("DeepSeek-R1")
    prefill, decode = (result[role]["infer"] for role in ("prefill", "decode"))
    assert sizes(result["prefill"]) == sizes(result["decode"]) == [1, 8, 8]
    assert (prefill["prefill_chunk_size"], decode["prefill_chunk_size"]) == (65536, 513 * 8 // 3)
    assert (prefill["cuda_graph_bs"], decode["cuda_graph_bs"]) == ([1, 2, 5], "1-48")
    assert (prefill["prefix_cache"], decode["prefix_cache"]) == (False, True)
    assert prefill["max_seq_len"] == decode["max_seq_len"] == 7000
    balances = [result[role]["scheduler"]["dp_balance"] for role in ("prefill", "decode")]
    assert balances == ["round_robin", "shortest_queue"]
    assert result["decode"]["serve"]["port"] == 30000
    assert "--attention-backend aiter is translated: the best at hand" in result["translated"]


@pytest.mark.parametrize(
    ("dp", "ep", "drafts", "layout", "slots", "last_flags"),
    [
        (1, 1, 2, [1, 4, 4], (40, 50), 5),
        (1, 0, 0, [1, 4, 1], (40, 50), 5),
        (0, 1, 2, [4, 1, 4], (41, 51), 4),
        (0, 1, 0, [4, 1, 4], (41, 51), 3),
        (0, 0, 0, [4, 1, 1], (41, 52), 2),
    ],
)
def test_branches(dry_run, dp, ep, drafts, layout, slots, last_flags):
    own = {"TP_SIZE": 4, "ENABLE_DP": dp, "ENABLE_EP": bool(ep)}
    inputs = {f"{role}_{name}": v for role in ("PREFILL", "DECODE") for name, v in own.items()}
    result = dry_run("DeepSeek-R1", **inputs, DECODE_MTP_SIZE=drafts)
    for role, count in zip((result["prefill"], result["decode"]), slots, strict=True):
        assert (sizes(role), role["infer"]["max_reqs"]) == (layout, count)
        assert (role["infer"]["mtp_size"], role["serve"]["stream_interval"]) == (
            drafts + 1,
            last_flags,
        )


def test_routers_are_overruled_only_when_asked(dry_run):
    for option, forced in [([], False), (["--fake-routing"], True)]:
        result = dry_run("DeepSeek-R1", *option)
        assert result["decode"]["debug"]["force_moe_balance"] is forced
        assert any("--ep-dispatch-algorithm fake" in note for note in result["translated"])


def test_suffixes_and_a_folder(dry_run):
    plain = dry_run("Custom", MODEL_DIR="/my models (v2)")["decode"]
    assert (plain["infer"]["max_reqs"], plain["infer"]["load_threads"]) == (60, 6)
    assert plain["models"]["ckpt_dir"] == "/my models (v2)/Custom"
    agentic = dry_run("Custom", "--is-agentic", "1")["decode"]
    router = agentic["dp_config"]["router"]
    assert agentic["infer"]["max_reqs"] == 61
    assert (router["load_balancer_algorithm"], router["decode_algorithm"]) == (
        "cache_aware",
        "round_robin",
    )


def test_overrides_win_and_a_miniature_shrinks(dry_run):
    result = dry_run(
        "DeepSeek-R1", "prefill.infer.max_reqs=7", "infer.max_reqs=99", "debug.miniature=true"
    )
    assert [result[role]["infer"]["max_reqs"] for role in ("prefill", "decode")] == [7, 99]
    assert (
        sizes(result["decode"]) == [1, 2, 2] and result["prefill"]["infer"]["max_seq_len"] == 4096
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n\n" + text.replace("\n  prefill:", "\n\n\n  prefill:") + "\n\n",
        str.rstrip,
    ],
)
def test_a_file_from_another_editor(dry_run, tmp_path, change):
    (file := tmp_path / "模型 #1.yaml").write_bytes(change(FILE.read_text()).encode())
    assert dry_run("DeepSeek-R1", file=file) == dry_run("DeepSeek-R1")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("base_flags: --enable-lora", "--enable-lora is not supported"),
        ("base_flags: --page-size", "--page-size needs a value"),
        ("base_flags: --page-size 4 5", "5 is not a flag"),
        ("base_flags: --page-size many", "(infer.page_size is --page-size)"),
        ("base_flags: --kv-cache-dtype fp4", "fp4 is not supported: use auto or fp8"),
        ("base_flags: --speculative-eagle-topk 4", "is not supported: use 1"),
        ("base_flags: --data-parallel-size 2", "--data-parallel-size can't be used here"),
        ("base_flags: --chat-template 'open", "No closing quotation"),
        ("flags: --page-size 4", "has flags, which is not a field"),
        ("decode: {dp: {max_reqs: 4}}", "max_reqs is not a flag"),
        ("decode: {dp: {context_length: \"__import__('os')\"}}", "is not arithmetic"),
        ("decode: {dp: {context_length: 9**9**9}}", "is not arithmetic"),
        ("decode: 5", "decode must hold lines"),
    ],
)
def test_what_it_cannot_take_is_named(dry_run, tmp_path, entry, message):
    (file := tmp_path / "models.yaml").write_text(f"DeepSeek-R1:\n  {entry}\n")
    with pytest.raises(ChituError, match=re.escape(message)):
        dry_run("DeepSeek-R1", file=file)


@pytest.mark.parametrize(
    ("node", "port", "nodes_and_rank", "rendezvous"),
    [(0, 29610, (2, 0), "head:29710"), (1, 29610, (2, 1), "head:29710"), (3, 29612, (1, 0), None)],
)
def test_each_node_runs_its_part(monkeypatch, node, port, nodes_and_rank, rendezvous):
    started = []
    monkeypatch.setattr(recipes, "run_router", lambda *both: started.extend(both))
    monkeypatch.setattr(recipes, "run_workers", lambda own: started.extend([None, own]))
    options = "--prefill-tp-size 16 --yD 2 --ipaddrs a,b,c,d --node0-addr head --node-rank"
    recipe([str(FILE), "DeepSeek-R1", *options.split(), str(node)])
    router, [worker] = started
    infer = worker.infer
    assert (worker.dp_config.scheduler_base_port, infer.rendezvous) == (port, rendezvous)
    assert (infer.num_nodes, infer.node_rank) == nodes_and_rank and bool(router) == (node == 0)
    if router:
        listed = router.dp_config.router
        hosts = [each.host for each in (*listed.prefill_schedulers, *listed.decode_schedulers)]
        assert (hosts, router.serve.port) == (["head", "c", "d"], 30000)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--ipaddrs=a,b,c", "need 2 nodes, and IPADDRS lists 3"),
        ("--node-rank=1", "NODE_RANK is 1"),
        ("infer.device_ids=[0,1,2,3,4,5,6,7]", "share one machine"),
    ],
)
def test_a_dry_run_checks_the_nodes(dry_run, argument, message):
    with pytest.raises(ChituError, match=message):
        dry_run("DeepSeek-R1", argument)


@pytest.mark.slow
def test_deepseek_r1_in_miniature_agrees_with_one_rank():
    """Prefill is TP 2, and decode DP 2 × EP 2, with MTP.

    The cache is not FP8: the last bit that layouts differ in can tip an entry to its neighbour.
    """
    inputs = {"PREFILL_ENABLE_DP": "false", "PREFILL_ENABLE_EP": "false", "DECODE_MTP_SIZE": "2"}
    command, settings = (
        ("chitu.recipe", FILE, "DeepSeek-R1"),
        ("debug.miniature=true", "dtype=float32", "infer.kv_cache_dtype=auto"),
    )
    bodies = [body(range(40, 60 + 20 * n), 8, seed=n) for n in range(2)]
    same = {"miniature": True, "dtype": "float32"}
    with Server(None, *settings, command=command, env=inputs) as router:
        truth = expected("DeepSeek-R1", bodies, Vocabulary(byte_tokenizer().size), **same)
        for asked, (tokens, logprobs) in zip(bodies, truth, strict=True):
            assert stream(router.ready(), asked) == (tokens, pytest.approx(logprobs, abs=1e-4))
        assert [worker["role"] for worker in workers(router)] == ["prefill", "decode"]
        wait_until(lambda: router.metric("mtp_proposed_tokens_total"))
        router.process.terminate()
        assert router.exit_status() == 0 and "Traceback" not in router.log
