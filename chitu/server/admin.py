"""Routes for operators and load balancers: health probes, metrics, and flushing the cache."""

import math

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from chitu.frontend.errors import UnavailableError
from chitu.server.serving import ready_models

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> dict[str, str]:
    for client in ready_models(request).clients:
        client.engine.probe()  # so that the watchdog notices one that hangs while idle
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    ready_models(request)
    return Response(generate_latest(request.app.state.metrics), media_type=CONTENT_TYPE_LATEST)


@router.post("/flush_cache")
async def flush_cache(request: Request) -> dict[str, str]:
    """Empties this key's prefix cache, for every request that is sent after this one."""
    for client in ready_models(request).clients:
        client.engine.flush(request.state.owner)
    return {"status": "ok"}


@router.head("/", include_in_schema=False)
@router.head("/api/hello", include_in_schema=False)
@router.get("/api/hello", include_in_schema=False)
async def hello() -> Response:
    """Claude Code opens its connection ahead of time, with a request for `/api/hello`."""
    return Response()


# The three below answer as existing gateways expect: to either method, and only in strings.


@router.get("/ping")
@router.post("/ping")
async def ping() -> dict[str, str]:
    return {"message": "Connection succeeded"}


@router.get("/status")
@router.post("/status")
async def status(request: Request) -> dict[str, str]:
    try:
        ready_models(request)
    except UnavailableError:
        return {"message": "False"}
    return {"message": "True"}


@router.get("/load_status")
@router.post("/load_status")
async def load_status(request: Request) -> dict[str, str]:
    """`load_score` is the unfinished requests as a percentage of those that can run at once."""
    engines = [client.engine for client in ready_models(request).clients]
    unfinished, slots = sum(e.outstanding for e in engines), sum(e.slots for e in engines)
    return {
        "load_score": str(math.ceil(100 * unfinished / slots)),
        "handle_reqs": str(unfinished),
        "max_reqs": str(slots),
    }
