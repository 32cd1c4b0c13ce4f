"""Ranks as real processes: launching them, on one node or two, and losing them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest

from chitu.protocol.messages import Vocabulary
from chitu.text.loading import byte_tokenizer
from support.checkpoints import edit_tensors, save_checkpoint
from support.engine import LocalEngine, request
from support.network import two_hosts
from support.server import PYTHON, Server, free_port, has_ended, wait_until
from support.tools import repeats

pytestmark = pytest.mark.slow

ENDLESS = {"max_tokens": 10000, "ignore_eos": True}
PROMPT = list(range(40, 90))
ASKED = {
    "max_tokens": 12,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": 0,
    "return_token_ids": True,
}
DP_EP = ("infer.dp_size=2", "infer.ep_size=2", "dtype=float32")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_checkpoint(folder, "qwen3_moe", max_position_embeddings=16384)


def assert_as_one_rank(choice, model, **overrides):
    [expected] = LocalEngine(model, dtype="float32", **overrides).run(
        request(PROMPT, 12, logprobs=0)
    )
    assert choice["token_ids"] == expected.tokens
    values = [entry.value for entry in expected.logprobs]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(values, abs=1e-4)


def ask(server):
    return server.complete(PROMPT, **ASKED).choices[0].model_dump()


def ranks(server, count):
    launcher = psutil.Process(server.process.pid)
    wait_until(lambda: len(launcher.children()) == count)
    return sorted(launcher.children(), key=lambda child: (child.create_time(), child.pid))


def error_line(server):
    assert server.exit_status() == 1 and "Traceback" not in server.log
    [line] = [line for line in server.log.splitlines() if line.startswith("error: ")]
    return line


def test_deepseek_r1_on_eight_processes():
    settings = ("models=DeepSeek-R1", "infer.tp_size=8", "debug.miniature=true", "dtype=float32")
    with Server(None, *settings) as server:
        children = ranks(server.ready(), 8)
        assert_as_one_rank(
            ask(server), "DeepSeek-R1", vocabulary=Vocabulary(byte_tokenizer().size), miniature=True
        )
        listening = [c for p in children for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        server.process.terminate()
        assert server.exit_status() == 0 and all(map(has_ended, children))


def test_full_size_r1_is_refused_before_the_other_ranks_start():
    if psutil.virtual_memory().total > 600 << 30:
        pytest.skip("it may fit here")
    with Server(None, "models=DeepSeek-R1", "infer.tp_size=8") as server:
        line = error_line(server)
    assert all(words in line for words in ("needs 8", "is usable", "debug.miniature=true"))


def test_one_request_aborted_midway_and_then_sigterm_to_all(checkpoint):
    with Server(checkpoint, *DP_EP) as server:
        stream = server.ready().complete("Hi", stream=True, **ENDLESS)
        next(stream)
        stream.close()
        wait_until(server.is_idle)
        assert_as_one_rank(ask(server), checkpoint)

        stream = server.complete("Hi", stream=True, max_tokens=300, ignore_eos=True)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.exit_status() == 0


@pytest.mark.parametrize(
    ("rank", "fault", "cause"),
    [
        (1, signal.SIGKILL, r"Rank 1 .* killed by signal 9"),
        (1, signal.SIGSTOP, "Rank 1 is dead, frozen"),
        (0, signal.SIGSTOP, "Rank 0 is dead, frozen"),
    ],
)
def test_a_lost_rank_is_named_and_ends_the_job(checkpoint, rank, fault, cause):
    with Server(checkpoint, "infer.tp_size=2", "infer.watchdog_timeout=6") as server:
        children = ranks(server.ready(), 2)
        stream = server.complete("Hi", stream=True, **ENDLESS)
        next(stream)
        children[rank].send_signal(fault)
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert server.health() == 503
        assert f"Rank {rank} " in error_line(server)
        assert all(map(has_ended, children))


@pytest.mark.parametrize("moment", ["loading", "decoding", *repeats("idle")])
def test_killing_the_launcher_leaves_nothing_behind(checkpoint, moment):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
        Server(checkpoint, *DP_EP, env={"TMPDIR": scratch}) as server,
    ):
        children = ranks(server, 2)
        if moment != "loading":
            maps = [area.path for area in ranks(server.ready(), 2)[1].memory_maps()]
            assert any("memfd:chitu" in path for path in maps)
            assert not any(path.startswith("/dev/shm") for path in maps)
        if moment == "decoding":
            stream = server.complete("Hi", stream=True, **ENDLESS)
            next(stream)
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)))
        assert server.health() is None and not list(Path(scratch).glob("chitu-*"))


def test_ctrl_c_as_a_rank_starts_is_no_fault(checkpoint):
    with Server(checkpoint, *DP_EP) as server:
        children = ranks(server, 2)
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.exit_status() == 0 and "Traceback" not in server.log
        assert all(map(has_ended, children))


def test_a_tensor_that_only_another_rank_misses(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    lost = "model.layers.1.mlp.experts.7.up_proj.weight"
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k != lost})
    with Server(tmp_path, *DP_EP) as server:
        assert f"rank 1: the checkpoint lacks {lost}" in error_line(server)


def test_a_limit_on_addresses_is_named(checkpoint):
    limited = ("bash", "-c", f'ulimit -v {30 << 20}; exec "$@"', "bash", *PYTHON)
    with Server(checkpoint, *DP_EP, python=limited) as server:
        assert "ulimit -v" in error_line(server)


@pytest.mark.parametrize("ending", [signal.SIGKILL, *repeats(signal.SIGTERM)])
def test_under_torchrun(checkpoint, ending):
    torchrun = (*PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2")
    place = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    with Server(checkpoint, "infer.pp_size=2", "dtype=float32", python=torchrun + place) as server:
        try:
            assert_as_one_rank(ask(server.ready()), checkpoint)
        finally:  # torchrun gives its workers process groups of their own
            everyone = psutil.Process(server.process.pid).children(recursive=True)
            server.process.send_signal(ending)
            wait_until(lambda: all(map(has_ended, everyone)))


@contextmanager
def two_nodes(checkpoint, *settings, second=()):
    common = ("infer.num_nodes=2", f"infer.rendezvous=127.0.0.1:{free_port()}", *settings)
    with (
        Server(checkpoint, *common) as head,
        Server(checkpoint, *common, "infer.node_rank=1", *second) as other,
    ):
        yield head, other


def test_a_rank_that_dies_on_another_node(checkpoint):
    with two_nodes(checkpoint, *DP_EP, "infer.watchdog_timeout=6") as (head, other):
        assert_as_one_rank(ask(head.ready()), checkpoint)
        stream = head.complete("Hi", stream=True, **ENDLESS)
        other.engine.kill()
        with pytest.raises(openai.APIError, match="Rank 1 "):
            list(stream)
        assert "Rank 1 " in error_line(head) and "Rank 1 " in error_line(other)


def test_nodes_with_different_settings(checkpoint):
    """The second starts ranks 2 and 3, which the first does not wait for."""
    with two_nodes(checkpoint, *DP_EP, second=["infer.tp_size=2"]) as nodes:
        for node in nodes:
            assert "infer.tp_size is " in error_line(node)


def test_a_job_that_is_refused_leaves_no_node_waiting(checkpoint):
    with two_nodes(checkpoint, *DP_EP, "infer.memory_utilization=0.00001") as nodes:
        for node in nodes:
            assert "is usable" in error_line(node)


def test_a_node_that_never_comes(checkpoint):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and nothing listens on it
        at = f"infer.rendezvous=127.0.0.1:{ours.getsockname()[1]}"
        settings = (*DP_EP, "infer.num_nodes=2", "infer.rendezvous_timeout=0.5")
        with (
            Server(checkpoint, *settings, f"infer.rendezvous=127.0.0.1:{free_port()}") as head,
            Server(checkpoint, *settings, at, "infer.node_rank=1") as other,
        ):
            assert "ranks [1] did not join" in error_line(head)
            assert "rank 0 did not answer" in error_line(other)


@pytest.fixture
def namespaces():
    """Each host's Python."""
    with two_hosts() as names:
        yield [("ip", "netns", "exec", name, sys.executable) for name in names]


CLIENT = """
import sys, httpx
print(httpx.post(sys.argv[1], content=sys.argv[2], timeout=120, trust_env=False).text)
"""


def test_two_nodes_in_two_network_namespaces(checkpoint, namespaces):
    settings = (*DP_EP, "infer.tp_size=2", "infer.num_nodes=2", "infer.rendezvous=10.77.0.1:29500")
    settings += ("infer.moe.prefill_token_dispatcher=deepep-nl", "infer.p2p_check=true")
    with (
        Server(checkpoint, *settings, python=namespaces[0]) as head,
        Server(checkpoint, *settings, "infer.node_rank=1", python=namespaces[1]) as other,
    ):
        wait_until(lambda: "Serving" in head.log or head.process.poll() is not None)
        body = json.dumps({"prompt": PROMPT} | ASKED)
        command = [*namespaces[0], "-c", CLIENT, f"{head.url}/v1/completions", body]
        assert_as_one_rank(json.loads(subprocess.check_output(command))["choices"][0], checkpoint)
        head.process.terminate()
        assert (head.exit_status(), other.exit_status()) == (0, 0)
