"""The FastAPI app: the routes of every API, their shared state, and the chat page."""

import asyncio
import base64
import hashlib
import re
import time
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.server import adapters, admin, anthropic, native, openai, pooling
from chitu.server.batches import routes as batches
from chitu.server.batches.storage import BatchStorage
from chitu.server.body import BodyPool
from chitu.server.errors import ErrorLog, handle_exception
from chitu.server.responses import routes as responses
from chitu.server.responses.store import ResponseStore
from chitu.server.serving import WarnOnce


def create_app(config: Config) -> FastAPI:
    """Routes that need the model answer 503 until `state.models` is set."""
    app = FastAPI(
        title="chitu",
        docs_url=None,  # it loads its scripts from a CDN
        redoc_url=None,  # so does this
        responses={"default": {"description": "An error object, whose message names the cause."}},
    )
    app.state.config = config
    app.state.models = None
    app.state.bodies = BodyPool(config.serve.max_body_bytes)
    app.state.unknown_fields = WarnOnce("The request field %r is unknown, and is ignored.")
    app.state.hosted_tools = WarnOnce(
        "Hosted tools of the type %r can't run here, and are left out."
    )
    app.state.created = int(time.time())
    app.state.storage = BatchStorage(Path(config.serve.storage_dir).expanduser())
    app.state.responses = ResponseStore(config.serve.response_store_bytes)
    app.state.large_histories = asyncio.Semaphore(responses.LARGE_HISTORIES)
    apis = (openai, responses, anthropic, native, pooling, batches, adapters, admin)
    routers = [module.router for module in apis]
    for router in routers:
        app.include_router(router)
    app.add_api_route("/", _chat_page, include_in_schema=False)
    routes = (route for router in routers for route in router.routes)
    app.state.error_log = ErrorLog([route.path for route in routes if isinstance(route, APIRoute)])
    for kind in (ChituError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, handle_exception)
    return app


async def _chat_page() -> HTMLResponse:
    """One file, with its style and script inside. It is served while the model loads, too."""
    html = files("chitu.server").joinpath("page.html").read_text("utf-8")
    return HTMLResponse(html, headers={"Content-Security-Policy": _content_security_policy(html)})


def _content_security_policy(html: str) -> str:
    """Only the page's own script and style run, and they reach only this server."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)\b[^>]*>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)
