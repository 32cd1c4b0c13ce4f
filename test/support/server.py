"""A real server in a process of its own, and ways to look at it from outside."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHON = (sys.executable,)
PATIENCE = 120  # seconds; only a hang comes near it


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def has_ended(process):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """`with Server(...)` gives one that has been started; `.ready()` waits for its model.

    Its clients send `key`. Its storage folder is its own, unless an override names another.
    """

    def __init__(
        self,
        checkpoint,
        *overrides,
        port=None,
        cwd=None,
        env=None,
        key="none",
        python=PYTHON,
        command=("chitu.serve",),
    ):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=PATIENCE,
            trust_env=False,
        )
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE
        )
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115 (closed on exit)
        self._scratch = tempfile.TemporaryDirectory()
        self.storage = Path(self._scratch.name) / "storage"
        settings = [
            *(["models=auto", f"models.ckpt_dir={checkpoint}"] if checkpoint else []),
            f"serve.port={self.port}",
            f"serve.storage_dir={self.storage}",
        ]
        self.process = subprocess.Popen(
            [*python, "-m", *command, *settings, *overrides],
            stdout=self._log,
            stderr=self._log,
            cwd=cwd,
            env=os.environ | (env or {}),
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.openai.close()
        self.http.close()
        self._log.close()
        self._scratch.cleanup()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ready(self):
        wait_until(lambda: self.health() == 200 or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def health(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code
        return None

    def exit_status(self):
        return self.process.wait(PATIENCE)

    @property
    def log(self):
        return Path(self._log.name).read_text("utf-8")

    @property
    def engine(self):
        return wait_until(psutil.Process(self.process.pid).children)[0]

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {sample.name: sample for family in families for sample in family.samples}

    def metric(self, name):
        return self.samples()[f"chitu_{name}"].value

    def is_idle(self):
        gauges = ("running_requests", "waiting_requests", "kv_cache_usage_ratio")
        samples = self.samples()
        return not any(samples[f"chitu_{name}"].value for name in gauges)

    def complete(self, prompt, **fields):
        """Through the official SDK, which sends the fields that it lacks as `extra_body`."""
        stream = fields.pop("stream", False)
        return self.openai.completions.create(
            model="any", prompt=prompt, stream=stream, extra_body=fields
        )

    def start_batch(self, content, endpoint="/v1/completions", window="24h", **fields):
        file = self.openai.files.create(file=content, purpose="batch")
        return self.openai.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=window, **fields
        )

    def finished_batch(self, batch):
        ends = ("completed", "failed", "expired", "cancelled")
        wait_until(lambda: self.openai.batches.retrieve(batch.id).status in ends)
        return self.openai.batches.retrieve(batch.id)

    def chat(self, messages, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        stream = fields.pop("stream", False)
        return self.openai.chat.completions.create(
            model="any", messages=messages, stream=stream, extra_body=fields
        )
