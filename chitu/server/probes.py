"""What operators poll: /health and /metrics."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chitu.client.client import Client
from chitu.server.incoming import ready_client

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    ready_client(request)
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    registry = CollectorRegistry()
    registry.register(_EngineMetrics(ready_client(request)))
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _EngineMetrics(Collector):
    """Reads the engine's last report when scraped, so metrics cost nothing per token."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def collect(self) -> Iterator[Metric]:
        ready, load = self._client.ready, self._client.engine.load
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
        ):
            yield CounterMetricFamily(f"chitu_{name}_total", meaning, total)
