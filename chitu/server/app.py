"""The routes, put together."""

import time

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from chitu.errors import ChituError
from chitu.server import errors, probes
from chitu.server.openai import chat, completions, models


def create_app() -> FastAPI:
    """Every route answers 503 until `state.client` is set.

    Add only pure ASGI middleware: Starlette's BaseHTTPMiddleware hides disconnects.
    """
    app = FastAPI(title="chitu", openapi_url=None)
    app.state.client = None
    app.state.created = int(time.time())
    for module in (chat, completions, models, probes):
        app.include_router(module.router)
    for kind in (ChituError, HTTPException, Exception):
        app.add_exception_handler(kind, errors.respond)
    return app
