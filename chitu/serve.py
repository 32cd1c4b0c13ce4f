"""Serve a model over HTTP: `python -m chitu.serve [overrides]`, or `chitu serve`."""

import os
import sys
from contextlib import closing

from chitu.command import run_command
from chitu.config.cli import parse_command_line
from chitu.config.place import places
from chitu.config.schema import Config
from chitu.logs import setup_logging
from chitu.server.address import listen
from chitu.server.preflight import check_keys, tls_context


def serve(argv: list[str]) -> None:
    serve_config(parse_command_line(argv, "chitu serve", "Serve a model with OpenAI's API."))


def serve_config(config: Config) -> None:
    # Starting takes as long as the engine does, so each import waits until it is needed:
    # the slow ones then run while the engine is already loading.
    if config.dp_config.router.is_router:
        from chitu.cluster.launch import run_router

        run_router(config)
    elif config.dp_config.enabled:
        from chitu.cluster.replica import run_worker

        run_worker(config)
    elif places(config.infer, os.environ)[0].rank:
        from chitu.client.follower import follow

        setup_logging("server", config.serve.log_level)
        follow(config)
    else:
        _serve_alone(config)


def _serve_alone(config: Config) -> None:
    setup_logging("server", config.serve.log_level)
    check_keys(config.serve)
    tls_context(config.serve)
    from chitu.client.process import EngineProcess

    with (
        listen(config.serve.host, config.serve.port) as listener,
        closing(EngineProcess(config)) as process,
    ):
        from chitu.client.engine import Engine
        from chitu.server.run import run

        run(config, listener, lambda _: Engine(process, config.infer))


if __name__ == "__main__":
    run_command(serve, sys.argv[1:], serves=True)
