"""`chitu cluster`, and routers and workers that are started by hand."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import psutil
import pytest

from chitu.utils.sockets import KEY_VARIABLE
from support.cluster import PD, body, cluster, expected, stream, wait_for_health, workers
from support.network import inside, two_hosts
from support.server import SMOLLM, Server, free_port, has_ended, wait_until
from support.tools import repeats

pytestmark = pytest.mark.slow

BODIES = [body(range(500 + i % 2, 540 + 9 * i), 10, seed=i) for i in range(6)]


@cache
def one_server():
    return expected(SMOLLM, BODIES)


@pytest.mark.parametrize(
    ("transport", "per_role"), [("zmq", 1), ("mooncake", 2), *repeats(("zmq", 2), ("mooncake", 1))]
)
def test_disaggregation_gives_the_bits_of_one_server(transport, per_role):
    truth, sizes = one_server(), (f"--prefill={per_role}", f"--decode={per_role}")
    settings = [
        f"{PD}.transport={transport}",
        "dp_config.router.load_balancer_algorithm=round_robin",
    ]
    with ExitStack() as stack:
        if transport == "mooncake":  # it listens on every interface, so it gets none
            probe = subprocess.run(
                [sys.executable, "-c", "import mooncake.engine"], capture_output=True
            )
            if probe.returncode:
                pytest.skip("Mooncake is not installed: see .ci/tools")
            stack.enter_context(inside(stack.enter_context(two_hosts())[0]))
            settings.append(f"{PD}.mooncake_protocol=tcp")
        router = stack.enter_context(cluster(SMOLLM, *sizes, *settings, f"{PD}.log_verbose=true"))
        with ThreadPoolExecutor(len(BODIES)) as pool:
            assert list(pool.map(partial(stream, router.ready()), BODIES)) == truth
        roles = [worker["role"] for worker in workers(router)]
        assert roles == ["prefill"] * per_role + ["decode"] * per_role
        wait_until(lambda: router.is_idle() and router.metric("generated_tokens_total") == 60)
        assert router.metric("prompt_tokens_total") == sum(len(each["prompt"]) for each in BODIES)
        assert router.metric("kv_transfer_bytes_total") > 0
        assert router.log.count("tokens go from") == len(BODIES) and "Traceback" not in router.log


@pytest.fixture(scope="module")
def replicas(tiny):
    with cluster(tiny, "--replicas", "2", "infer.max_reqs=3", "serve.max_queue=2") as router:
        yield router.ready()


def test_a_stream_outlives_its_worker_which_comes_back(replicas, tiny):
    asked, killed = body(range(30, 60), 3000, seed=5), []

    def kill_once(tokens):
        if tokens > 20 and not killed:
            [busy] = [worker for worker in workers(replicas) if worker["running"]]
            killed.append(psutil.Process(busy["pid"]))
            killed.extend(killed[0].children())
            killed[0].kill()

    assert stream(replicas, asked, kill_once) == expected(tiny, [asked])[0]
    assert "resumes from token" in replicas.log
    wait_for_health(replicas, 1, 1)
    assert killed[0].pid not in [worker["pid"] for worker in workers(replicas)]
    assert all(map(has_ended, killed))


def test_a_salt_reaches_the_workers(replicas):
    def cached(salt):
        usage = replicas.complete([21] * 40, max_tokens=1, cache_salt=salt).usage
        return usage.prompt_tokens_details.cached_tokens

    assert max(cached("same") for _ in range(3)) == 32  # one of the two workers gets it twice
    assert not any(cached(f"other {number}") for number in range(3))


def test_the_whole_api_is_there(replicas):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    reply = replicas.chat("Hi", n=2, structured_outputs={"json": schema}, max_tokens=200)
    assert [choice.message.content[0] for choice in reply.choices] == ["{", "{"]
    scored = replicas.complete([5, 6, 7], max_tokens=0, echo=True, logprobs=1).choices[0]
    assert len(scored.logprobs.token_logprobs) == 3
    assert replicas.http.post("/flush_cache").status_code == 200
    assert replicas.http.get("/load_status").json()["max_reqs"] == "6"
    assert replicas.http.post("/v1/completions", json={"prompt": [5], "n": 9}).status_code == 400
    line = (
        b'{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": [5]}}'
    )
    assert replicas.finished_batch(replicas.start_batch(line)).request_counts.completed == 1


def test_a_client_that_leaves_frees_its_worker(replicas):
    with replicas.complete([5], max_tokens=8000, ignore_eos=True, stream=True) as chunks:
        next(chunks)
    wait_until(lambda: replicas.is_idle() and not any(w["running"] for w in workers(replicas)))


def test_killing_the_router_leaves_nothing(replicas):
    descendants = psutil.Process(replicas.process.pid).children(recursive=True)
    os.kill(replicas.process.pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, descendants)))


def test_a_worker_that_cannot_start_ends_the_cluster(tiny):
    with cluster(tiny, "--prefill=1", "--decode=1", "decode.infer.tp_size=3") as router:
        assert router.exit_status() == 1
        assert "can't divide" in router.log and "Traceback" not in router.log


def test_a_router_takes_only_workers_with_its_key_and_model(tiny):
    port = free_port()
    worker = (
        "dp_config.enabled=true",
        f"dp_config.scheduler_base_port={port - 2}",
        "dp_config.dp_id=2",
    )
    router = (
        *("dp_config.router.is_router=true", "dp_config.router.token_port=0"),
        *(
            "dp_config.router.stats_port=0",
            f"dp_config.router.dp_addresses=[{{host:0.0.0.0,port:{port}}}]",
        ),
    )
    with Server(tiny, *worker) as replica:
        with Server(tiny, *router, env={KEY_VARIABLE: "another"}) as stranger:
            wait_until(lambda: "waiting for a router" in replica.log)
            wait_until(lambda: "has another key" in stranger.log)
            assert stranger.health() == 503
        with Server(SMOLLM, *router) as other:
            assert other.exit_status() == 1 and "does not belong here: config.json's" in other.log
        with Server(tiny, *router, "dp_config.router.patience=0.5") as front:
            asked = body([5], 8000, seed=0)
            error = stream(front.ready(), asked, lambda _: replica.kill())
            assert "No replica worker could take the request for 0.5 s" in error
            assert front.health() == 503
