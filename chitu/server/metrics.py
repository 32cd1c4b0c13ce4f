"""The metrics behind /metrics, and the optional Prometheus server that scrapes them.

That server is a child process. Its failures are only warnings, and serving goes on.
"""

import hashlib
import logging
import shutil
import socket
import subprocess
import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from chitu.config.schema import Config
from chitu.frontend.client import Client
from chitu.server.errors import ErrorLog
from chitu.server.preflight import local_url
from chitu.utils.paths import expand_home

logger = logging.getLogger(__name__)

# From a step on a GPU to a long queue on a CPU, in seconds.
_BUCKETS = [
    *(0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75),
    *(1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0),
]

_EXIT_SECONDS = 5.0

# The shell becomes Prometheus, and leaves a watcher on its standard input. That pipe closes when
# this process ends, however it does; the watcher then removes the key and stops the pair.
_WATCHDOG = """
exec 3<&0
(read -r _ <&3; rm -f "$1"; kill 0) 2>/dev/null &
shift
exec "$@"
"""


class ServerMetrics(Collector):
    """Where there are several models, each one's samples have its name as the label `model`."""

    def __init__(self, clients: Sequence[Client], error_log: ErrorLog) -> None:
        self._models = {client.model: _ModelMetrics(client) for client in clients}
        self._error_log = error_log

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, model in self._models.items():
            label = {"model": name} if len(self._models) > 1 else {}
            for metric in model.collect():
                own = [each._replace(labels=each.labels | label) for each in metric.samples]
                metric.samples = []
                families.setdefault(metric.name, metric).samples += own
        yield from families.values()
        refused = CounterMetricFamily(
            "chitu_refused_requests_total",
            "Requests that got an error.",
            labels=["route", "status"],
        )
        for (route, status), total in self._error_log.counts.items():
            refused.add_metric([route, str(status)], total)
        yield refused


class _ModelMetrics:
    """Records latencies as the client's observer. The engine's counters are read on a scrape."""

    def __init__(self, client: Client) -> None:
        self._client = client
        client.observers.append(self)
        self._queued = _Histogram("request_queue_time", "From submission to a first step.")
        self._first_token = _Histogram("time_to_first_token", "From submission to a first token.")
        self._between_tokens = _Histogram("time_between_tokens", "From one token to the next.")
        self._latency = _Histogram("request_latency", "From submission to a stop or the limit.")
        # A series that begins at 1 hides its first event from rate().
        self._finished = Counter(stop=0, length=0, tool_calls=0, abort=0, error=0)

    def queued(self, seconds: float) -> None:
        self._queued.observe(seconds)

    def first_token(self, seconds_since_submit: float) -> None:
        self._first_token.observe(seconds_since_submit)

    def next_tokens(self, seconds_since_last: float, count: int) -> None:
        self._between_tokens.observe(seconds_since_last, count)

    def finished(self, seconds_since_submit: float, reason: str) -> None:
        self._finished[reason] += 1
        if reason not in ("abort", "error"):  # or an outage would look like a speed-up
            self._latency.observe(seconds_since_submit)

    def collect(self) -> Iterator[Metric]:
        yield from _engine_metrics(self._client)
        finished = CounterMetricFamily(
            "chitu_finished_requests_total", "Requests that have ended.", labels=["reason"]
        )
        for reason, total in self._finished.items():
            finished.add_metric([reason], total)
        yield finished
        for histogram in (self._queued, self._first_token, self._between_tokens, self._latency):
            yield histogram.metric()


def _engine_metrics(client: Client) -> Iterator[Metric]:
    ready, load = client.ready, client.engine.load
    build = GaugeMetricFamily(
        "chitu_build_info", "What the engine runs on.", labels=["device", "isa", "attention"]
    )
    build.add_metric([ready.device, ready.isa, ready.attention], 1)
    yield build
    for name, description, level in (
        ("running_requests", "Requests that the engine is working on.", load.running),
        ("waiting_requests", "Requests in the engine's queue.", load.waiting),
        ("kv_cache_usage_ratio", "Share of the cache that requests hold.", load.cache_usage),
        ("engine_silence_seconds", "How long an answer has been due.", client.engine.probe()),
    ):
        yield GaugeMetricFamily(f"chitu_{name}", description, level)
    for name, description, total in (
        ("total_task_evictions", "Times a request had to give up its pages.", load.preemptions),
        ("prompt_tokens", "Prompt tokens taken in.", load.prompt_tokens),
        ("cached_tokens", "Prompt tokens that were found in the cache.", load.cached_tokens),
        ("generated_tokens", "Tokens generated.", load.generated_tokens),
        ("mtp_proposed_tokens", "Draft tokens put to the model.", load.proposed_drafts),
        ("mtp_accepted_tokens", "Draft tokens that the model agreed with.", load.accepted_drafts),
        (
            "kv_transfer_bytes",
            "Cache fetched from prefill workers, or from disk.",
            load.fetched_bytes,
        ),
    ):
        yield CounterMetricFamily(f"chitu_{name}_total", description, total)


class _Histogram:
    """Runs for each token. prometheus_client's takes four times as long, with its locks and its
    linear search, and can't record several tokens in one call."""

    def __init__(self, name: str, description: str) -> None:
        self._name = f"chitu_{name}_seconds"
        self._description = description
        self._counts = [0] * (len(_BUCKETS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, count: int = 1) -> None:
        """Records `count` events that took `seconds` in total."""
        self._counts[bisect_left(_BUCKETS, seconds / count)] += count
        self._sum += seconds

    def metric(self) -> Metric:
        buckets = zip([*map(str, _BUCKETS), "+Inf"], accumulate(self._counts), strict=True)
        return HistogramMetricFamily(self._name, self._description, list(buckets), self._sum)


@contextmanager
def run_prometheus(config: Config, url: str) -> Generator[None, None, None]:
    """Has the server at `url` scraped while the block lasts, if the config gives a port."""
    with ExitStack() as stack:
        if (port := config.metrics.prometheus_listening_port) is not None:
            try:
                stack.enter_context(closing(_start_prometheus(config, port, url)))
            except OSError as error:
                logger.warning("Prometheus was not started: %s. GET /metrics still works.", error)
        yield


def _start_prometheus(config: Config, port: int, url: str) -> "_PrometheusProcess":
    serve, metrics = config.serve, config.metrics
    program = shutil.which("prometheus")
    if not program:
        raise FileNotFoundError("there is no `prometheus` on PATH (apt install prometheus)")
    key = serve.api_keys[0].key if serve.requires_key else None
    # Prometheus asks for no key, so it must not show the network what the server keeps behind one.
    address, own_url = _free_address("127.0.0.1" if key else serve.host, port)

    data = expand_home(metrics.prometheus_data_dir).absolute()
    data.mkdir(parents=True, exist_ok=True)
    key_file = data / f"api_key_{urlsplit(url).port}"
    config_file = expand_home(metrics.prometheus_config_file)
    text = _scrape_config(url, metrics.prometheus_scrape_interval, key_file if key else None)
    if not write_unless_edited(config_file, text):
        logger.info("Prometheus takes %s as it is, since chitu did not write it.", config_file)
    if key:
        _write_secret(key_file, key)

    options = {
        "config.file": config_file,
        "storage.tsdb.path": data,
        "web.listen-address": address,
        "log.level": "error",
    }
    logger.info("Starting Prometheus at %s", own_url)
    return _PrometheusProcess(
        [program, *(f"--{name}={value}" for name, value in options.items())], key_file
    )


def _free_address(host: str, port: int) -> tuple[str, str]:
    """Where to listen, and its URL. Trying it here finds a clash at once, and resolves port 0."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as trial:
        host, port = trial.getsockname()[:2]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}", local_url(trial)


class _PrometheusProcess:
    def __init__(self, command: list[str], key_file: Path) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "prometheus-guard", key_file, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # bounds `kill 0`, and lets it go on scraping after a Ctrl-C
        )
        threading.Thread(target=self._report_early_exit, daemon=True).start()

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()

    def _report_early_exit(self) -> None:
        assert self._process.stdin and self._process.stderr
        with self._process.stderr as lines:
            last_lines = "".join(deque(lines, maxlen=3)).strip()
        status = self._process.wait()
        if not self._process.stdin.closed:
            logger.warning("Prometheus ended with status %d. %s", status, last_lines)


def _scrape_config(url: str, interval: float, key_file: Path | None) -> str:
    parts = urlsplit(url)
    job: dict[str, Any] = {
        "job_name": "chitu",
        "scrape_interval": f"{max(1, round(interval * 1000))}ms",
        "scheme": parts.scheme,
        "static_configs": [{"targets": [parts.netloc]}],
    }
    if parts.scheme == "https":
        # The target is this very machine, by an address that a certificate seldom names.
        job["tls_config"] = {"insecure_skip_verify": True}
    if key_file:
        job["authorization"] = {"credentials_file": str(key_file)}
    return yaml.safe_dump({"scrape_configs": [job]}, sort_keys=False)


def write_unless_edited(path: Path, text: str) -> bool:
    """Returns False if the user wrote or edited the file, as a checksum in its first line shows."""
    if path.exists():
        heading, _, body = path.read_bytes().partition(b"\n")
        if heading != _heading(body):
            return False
    body = text.encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_heading(body) + b"\n" + body)
    return True


def _write_secret(path: Path, secret: str) -> None:
    """Creates a new file, so that it is never readable by others."""
    path.unlink(missing_ok=True)
    path.touch(0o600, exist_ok=False)
    path.write_text(secret, "utf-8")


def _heading(body: bytes) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:12]
    return f"# chitu rewrites this file at each start, until you edit it. ({checksum})".encode()
