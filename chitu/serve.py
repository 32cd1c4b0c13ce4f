"""Serve a model over HTTP: `chitu serve MODEL`, or `python -m chitu.serve` with a default model."""

import os
import sys
from contextlib import closing
from functools import partial

from chitu.config.command_line import compose_arguments, parse_arguments, require_model
from chitu.config.layout import places
from chitu.config.schema import Config
from chitu.server.preflight import check_keys, listen, tls_context
from chitu.utils.logs import setup_logging
from chitu.utils.processes import run_command


def serve(argv: list[str], *, needs_model: bool = True) -> None:
    given = parse_arguments(argv, "chitu serve", "Serve a model with OpenAI's API.")
    config = compose_arguments(given, given.overrides)
    if needs_model:
        require_model(given, "chitu serve")
    serve_config(config)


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
        from chitu.frontend.process import follow

        setup_logging("server", config.serve.log_level)
        follow(config)
    else:
        _serve_alone(config)


def _serve_alone(config: Config) -> None:
    setup_logging("server", config.serve.log_level)
    check_keys(config.serve)
    tls_context(config.serve)
    from chitu.frontend.process import EngineProcess

    with (
        listen(config.serve.host, config.serve.port) as listener,
        closing(EngineProcess(config)) as process,
    ):
        from chitu.frontend.backend import EngineClient
        from chitu.server.run import run

        run(config, listener, lambda _: EngineClient(process, config.infer))


if __name__ == "__main__":
    run_command(partial(serve, needs_model=False), sys.argv[1:], serves=True)
