"""`python -m chitu.worker`, as a server and through the local modes of RunPod's SDK."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import httpx
import psutil
import pytest

from support.cluster import workers
from support.server import Server, free_port, has_ended, wait_until

pytestmark = pytest.mark.slow

needs_sdk = pytest.mark.skipif(not find_spec("runpod"), reason="runpod is not installed")
SHORT = {"max_tokens": 5, "ignore_eos": True, "temperature": 0}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], **SHORT}


def worker(tiny, *arguments, **environment):
    variables = {"MODEL_NAME": str(tiny), "HOST": "127.0.0.1", "API_KEY": "1e5"} | environment
    return Server(None, *arguments, command=("chitu.worker",), env=variables, key="1e5")


def test_replicas_from_the_environment(tiny):
    ports = [free_port() for _ in range(4)]
    variables = {"DATA_PARALLEL_SIZE": "2", "ADDITIONAL_PORTS": " ".join(map(str, ports))}
    with worker(tiny, "metrics.log_steps=4", **variables, SHOW_TIME_COST="true") as server:
        assert server.ready().complete([5], **SHORT).usage.completion_tokens == 5
        assert [each["address"] for each in workers(server)] == [
            f"127.0.0.1:{p}" for p in ports[2:]
        ]
        assert httpx.get(f"{server.url}/workers", trust_env=False).status_code == 401
        assert server.log.count("ms a step: plan") == 1


@pytest.fixture(scope="module")
def hosted(tiny):
    """A client of the SDK's own stand-in for RunPod."""
    port = free_port()
    options = ("--runpod", "--rp_serve_api", "--rp_api_host=127.0.0.1", "--rp_api_port", str(port))
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    with worker(tiny, *options) as server, client:
        wait_until(lambda: "Uvicorn running" in server.log or server.process.poll())
        yield client
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, family)))


def run(client, job):
    return client.post("/runsync", json={"input": job}).json()


@needs_sdk
def test_the_three_forms_of_job(hosted):
    [models] = run(hosted, {"openai_route": "/v1/models"})["output"]
    [routed] = run(hosted, {"openai_route": "/v1/chat/completions", "openai_input": CHAT})["output"]
    [bare] = run(hosted, CHAT)["output"]
    assert models["object"] == "list" and routed["choices"] == bare["choices"]
    params = {"max_new_tokens": 3, "ignore_eos": True}
    for prompt in ({"text": "Hi"}, {"input_ids": [5, 6]}):
        [reply] = run(hosted, prompt | {"sampling_params": params})["output"]
        assert reply["meta_info"]["completion_tokens"] == 3


@needs_sdk
def test_streams_are_events_and_jobs_run_together(hosted):
    def events(length):
        asked = (
            {"prompt": [5], "stream": True, "return_token_ids": True}
            | SHORT
            | {"max_tokens": length}
        )
        return run(hosted, {"openai_route": "/v1/completions", "openai_input": asked})["output"]

    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(events, 8000)
        wait_until(
            lambda: run(hosted, {"openai_route": "/load_status"})["output"][0]["handle_reqs"] == "1"
        )
        *chunks, last = events(4)
        assert not long.done()
    assert last == "data: [DONE]\n\n"
    assert sum(len(json.loads(each[6:])["choices"][0]["token_ids"]) for each in chunks) == 4


@needs_sdk
@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"prompt": "Hi"}, "needs openai_route, messages, text or input_ids"),
        ({"openai_route": "v1/completions"}, "takes a path"),
        ({"messages": []}, "400"),
    ],
)
def test_a_bad_job_says_why(hosted, job, message):
    assert message in json.dumps(run(hosted, job))


@needs_sdk
def test_one_test_job(tiny):
    with worker(tiny, "--runpod", "--test_input", json.dumps({"input": CHAT})) as server:
        assert server.exit_status() == 0 and "'completion_tokens': 5" in server.log
