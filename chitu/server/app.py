"""The FastAPI app: the routes of every API, their shared state, and the chat page."""

import asyncio
import time

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.server import adapters, admin, anthropic, chat_page, native, openai, pooling
from chitu.server.batches import routes as batches
from chitu.server.batches.storage import BatchStorage
from chitu.server.body import BodyPool
from chitu.server.errors import ErrorLog, handle_exception
from chitu.server.responses import routes as responses
from chitu.server.responses.store import ResponseStore
from chitu.server.serving import WarnOnce
from chitu.utils.paths import expand_home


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
    app.state.storage = BatchStorage(expand_home(config.serve.storage_dir))
    app.state.responses = ResponseStore(config.serve.response_store_bytes)
    app.state.large_histories = asyncio.Semaphore(responses.LARGE_HISTORIES)
    apis = (openai, responses, anthropic, native, pooling, batches, adapters, admin)
    routers = [module.router for module in apis]
    for router in routers:
        app.include_router(router)
    app.include_router(chat_page.router)
    routes = (route for router in routers for route in router.routes)
    app.state.error_log = ErrorLog([route.path for route in routes if isinstance(route, APIRoute)])
    for kind in (ChituError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, handle_exception)
    return app
