"""Serve a model over HTTP: `python -m chitu.serve [overrides]`, or `chitu serve`."""

import os
import sys
from contextlib import closing

from chitu.command import run_command
from chitu.config.cli import parse_command_line
from chitu.config.place import places
from chitu.logs import setup_logging
from chitu.server.address import listen
from chitu.server.preflight import check_keys, check_tls


def serve(argv: list[str]) -> None:
    config = parse_command_line(argv, "chitu serve", "Serve a model with OpenAI's API.")
    setup_logging("server", config.serve.log_level)
    if places(config.infer, os.environ)[0].rank:
        from chitu.client.follower import follow

        follow(config)
        return
    check_keys(config.serve)
    check_tls(config.serve)
    # Starting takes as long as the engine does, so each import waits until it is needed:
    # the slow ones then run while the engine is already loading.
    from chitu.client.process import EngineProcess

    with (
        listen(config.serve.host, config.serve.port) as listener,
        closing(EngineProcess(config)) as process,
    ):
        from chitu.server.run import run

        run(config, listener, process)


if __name__ == "__main__":
    run_command(serve, sys.argv[1:])
