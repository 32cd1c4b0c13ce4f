"""The routes put together, and what stands before them."""

import asyncio
import time
from pathlib import Path

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from chitu.config.schema import Config, ServeConfig
from chitu.errors import ChituError
from chitu.server import admin, dialects, errors, page, probes, request_ids
from chitu.server.auth import Auth
from chitu.server.batches import batch_routes, file_routes
from chitu.server.batches.storage import Storage
from chitu.server.bodies import Bodies
from chitu.server.fields import UnknownFields
from chitu.server.openai import models, responses, responses_stored
from chitu.server.openai.responses_store import ResponseStore
from chitu.server.origins import Origins, cors_origins
from chitu.server.refusals import NoteRefusals, Refusals


def create_app(config: Config) -> FastAPI:
    """Routes that need the model answer 503 until `state.client` is set."""
    app = FastAPI(
        title="chitu",
        docs_url=None,  # it loads its scripts from a CDN
        redoc_url=None,  # so does this
        responses={"default": {"description": "An error object, whose message names the cause."}},
    )
    app.state.config = config
    app.state.client = None
    app.state.bodies = Bodies(config.serve.max_body_bytes)
    app.state.unknown_fields = UnknownFields()
    app.state.created = int(time.time())
    app.state.storage = Storage(Path(config.serve.storage_dir).expanduser())
    app.state.responses = ResponseStore(config.serve.response_store_bytes)
    app.state.large_histories = asyncio.Semaphore(responses.LARGE_HISTORIES)
    ours = (models, responses_stored, file_routes, batch_routes, admin, probes, page)
    routers = [*dialects.ROUTERS, *(module.router for module in ours)]
    for router in routers:
        app.include_router(router)
    routes = (route for router in routers for route in router.routes)
    app.state.refusals = Refusals([route.path for route in routes if isinstance(route, APIRoute)])
    for kind in (ChituError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, errors.respond)
    return app


def guard(app: ASGIApp, config: ServeConfig, refusals: Refusals) -> ASGIApp:
    """What a request from the network passes first, innermost first. A batch's lines skip it.

    Add only pure ASGI middleware: Starlette's BaseHTTPMiddleware hides disconnects.
    """
    app = Auth(app, config)
    if config.cors_origins:  # outside Auth, since a browser's preflight request carries no key
        app = CORSMiddleware(
            app,
            allow_origins=cors_origins(config),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[request_ids.HEADER, "retry-after"],
        )
    return request_ids.RequestIds(NoteRefusals(Origins(app, config), refusals))
