"""Turns on the metrics, and the Prometheus server if one is asked for."""

from collections.abc import Generator
from contextlib import contextmanager

from fastapi import FastAPI

from chitu.config.schema import Config
from chitu.frontend.client import Client
from chitu.server.metrics import Metrics
from chitu.server.prometheus import run_prometheus


@contextmanager
def monitor(app: FastAPI, config: Config, client: Client, url: str) -> Generator[None, None, None]:
    """`url` is where this machine finds the server."""
    app.state.metrics = metrics = Metrics(client, app.state.refusals)
    client.observers.append(metrics)
    with run_prometheus(config, url):
        yield
