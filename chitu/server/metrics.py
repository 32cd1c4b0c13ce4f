"""What /metrics shows: the engine's load, and the times that requests see."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from chitu.frontend.client import Client
from chitu.server.refusals import Refusals

# From a step on a GPU to a long queue on a CPU, in seconds.
_BOUNDS = [
    *(0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75),
    *(1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0),
]


class Metrics(Collector):
    """An observer of the client. All that the engine counts is read only when scraped."""

    def __init__(self, client: Client, refusals: Refusals) -> None:
        self._client, self._refusals = client, refusals
        self._queued = _Histogram("request_queue_time", "From submission to a first step.")
        self._first_token = _Histogram("time_to_first_token", "From submission to a first token.")
        self._between_tokens = _Histogram("time_between_tokens", "From one token to the next.")
        self._latency = _Histogram("request_latency", "From submission to a stop or the limit.")
        # A series that begins at 1 hides its first event from rate().
        self._finished = Counter(stop=0, length=0, tool_calls=0, abort=0, error=0)

    def queued(self, seconds: float) -> None:
        self._queued.add(seconds)

    def first_token(self, seconds_since_submit: float) -> None:
        self._first_token.add(seconds_since_submit)

    def next_tokens(self, seconds_since_last: float, count: int) -> None:
        self._between_tokens.add(seconds_since_last, count)

    def finished(self, seconds_since_submit: float, reason: str) -> None:
        self._finished[reason] += 1
        if reason not in ("abort", "error"):  # or an outage would look like a speed-up
            self._latency.add(seconds_since_submit)

    def collect(self) -> Iterator[Metric]:
        yield from _engine_metrics(self._client)
        finished = CounterMetricFamily(
            "chitu_finished_requests_total", "Requests that have ended.", labels=["reason"]
        )
        for reason, total in self._finished.items():
            finished.add_metric([reason], total)
        yield finished
        refused = CounterMetricFamily(
            "chitu_refused_requests_total",
            "Requests that got an error.",
            labels=["route", "status"],
        )
        for (route, status), total in self._refusals.counts.items():
            refused.add_metric([route, str(status)], total)
        yield refused
        for histogram in (self._queued, self._first_token, self._between_tokens, self._latency):
            yield histogram.metric()


def _engine_metrics(client: Client) -> Iterator[Metric]:
    ready, load = client.ready, client.engine.load
    build = GaugeMetricFamily(
        "chitu_build_info", "What the engine runs on.", labels=["device", "isa", "attention"]
    )
    build.add_metric([ready.device, ready.isa, ready.attention], 1)
    yield build
    for name, meaning, level in (
        ("running_requests", "Requests that the engine is working on.", load.running),
        ("waiting_requests", "Requests in the engine's queue.", load.waiting),
        ("kv_cache_usage_ratio", "Share of the cache that requests hold.", load.cache_usage),
    ):
        yield GaugeMetricFamily(f"chitu_{name}", meaning, level)
    for name, meaning, total in (
        ("total_task_evictions", "Times a request had to give up its pages.", load.preemptions),
        ("prompt_tokens", "Prompt tokens taken in.", load.prompt_tokens),
        ("cached_tokens", "Prompt tokens that were found in the cache.", load.cached_tokens),
        ("generated_tokens", "Tokens generated.", load.generated_tokens),
        ("mtp_proposed_tokens", "Draft tokens put to the model.", load.proposed_drafts),
        ("mtp_accepted_tokens", "Draft tokens that the model agreed with.", load.accepted_drafts),
        ("kv_transfer_bytes", "Cache that decode workers have fetched.", load.fetched_bytes),
    ):
        yield CounterMetricFamily(f"chitu_{name}_total", meaning, total)


class _Histogram:
    """prometheus_client's own takes locks and scans its buckets, and this runs for each token."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name = f"chitu_{name}_seconds"
        self._meaning = meaning
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """`count` events that took `seconds` between them."""
        self._counts[bisect_left(_BOUNDS, seconds / count)] += count
        self._sum += seconds

    def metric(self) -> Metric:
        buckets = zip([*map(str, _BOUNDS), "+Inf"], accumulate(self._counts), strict=True)
        return HistogramMetricFamily(self._name, self._meaning, list(buckets), self._sum)
