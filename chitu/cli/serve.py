"""Serving: `chitu serve`, and `chitu worker`, whose settings are variables.

The engine's imports take longest, so its process starts before the config's libraries are imported.
"""

import argparse
import logging
import os
from typing import TYPE_CHECKING

from chitu.frontend.rank_process import early_rank_process
from chitu.utils.machine import long_lived_objects
from chitu.utils.processes import ChildProcess, attach_to_parent, setup_logging

if TYPE_CHECKING:
    from chitu.cluster.serverless import Deployment
    from chitu.config.schema import Config

log = logging.getLogger(__name__)

_WORKER_HELP = """\
A server that takes its settings from environment variables: see docs/formats.md.

With --runpod it is a serverless worker too, and takes the options of RunPod's SDK.
"""


def serve(argv: list[str], *, needs_model: bool = True) -> None:
    with early_rank_process() as early:
        with long_lived_objects():
            from chitu.compat.command_line import compose_models, parse_arguments, require_model

            args = parse_arguments(
                argv, "chitu serve", "Serve one or more models with OpenAI's API.", several=True
            )
            configs = compose_models(args)
        if needs_model:
            require_model(args, "chitu serve")
        if len(configs) == 1:
            serve_config(configs[0], early)
        else:
            setup_logging("server", configs[0].serve.log_level)
            _run_standalone(configs, early)


def serve_config(config: "Config", early: ChildProcess | None = None) -> None:
    """Runs a router, a cluster's worker, a node without rank 0, or a standalone server.

    The last two run their first rank in `early`.
    """
    from chitu.frontend.adapters import with_adapters
    from chitu.frontend.process import is_headless, run_headless

    if early and config.dp_config.in_cluster:
        early.reap(0)
    if config.dp_config.router.is_router:
        from chitu.cluster.launch import run_router

        run_router(config)
    elif config.dp_config.enabled:
        from chitu.cluster.worker import run_worker

        run_worker(config)
    else:
        setup_logging("server", config.serve.log_level)
        if is_headless(config):
            run_headless(with_adapters(config).config, early)
        else:
            _run_standalone([config], early)


def _run_standalone(configs: list["Config"], early: ChildProcess | None) -> None:
    from chitu.frontend.adapters import with_adapters
    from chitu.frontend.process import engine_processes
    from chitu.server.preflight import check_keys, listen, tls_context

    serve = configs[0].serve
    check_keys(serve)
    tls_context(serve)
    specs = list(map(with_adapters, configs))
    with (
        listen(serve.host, serve.port) as listener,
        engine_processes([spec.config for spec in specs], early) as processes,
    ):
        with long_lived_objects():  # these imports are slow, and now run while the engine loads
            from chitu.frontend.backend import engine_clients
            from chitu.server.run import run

        run(specs, listener, lambda _: engine_clients(processes))


def worker(argv: list[str]) -> None:
    from chitu.cluster.serverless import Deployment, read_environment, run_runpod, split_sdk_options
    from chitu.compat.command_line import parse_arguments

    if argv == ["--child"]:  # the server of a --runpod worker
        _deploy(attach_to_parent(Deployment))
        return
    argv, sdk_argv = split_sdk_options(argv) if "--runpod" in argv else (argv, [])
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--runpod", action="store_true", help="take serverless jobs too")
    args = parse_arguments(argv, "chitu worker", _WORKER_HELP, parser)
    deployment = read_environment(os.environ, args)
    if args.runpod and not deployment.config.infer.node_rank:
        run_runpod(deployment, sdk_argv, _start_server)
    else:
        _deploy(deployment)


def _start_server(deployment: "Deployment") -> ChildProcess:
    return ChildProcess("The server", "chitu", "worker", "--child", launch_args=deployment)


def _deploy(deployment: "Deployment") -> None:
    config = deployment.config
    setup_logging("server", config.serve.log_level)
    for note in deployment.notes:
        log.warning(note)
    if deployment.replicas > 1:
        from chitu.cluster.launch import run_locally

        run_locally(config, [config] * deployment.replicas, ports=deployment.ports)
    else:
        serve_config(config)
