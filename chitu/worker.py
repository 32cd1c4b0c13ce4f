"""A server that takes its settings from environment variables: see docs/formats.md.

With --runpod it is a serverless worker too, and takes the options of RunPod's SDK.
"""

import argparse
import logging
import os
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from importlib.util import find_spec

from chitu.cluster.launch import run_locally
from chitu.cluster.serverless import Deployment, read_environment
from chitu.config.command_line import parse_arguments
from chitu.errors import ChituError
from chitu.serve import serve_config
from chitu.server.preflight import listen
from chitu.utils.logs import setup_logging
from chitu.utils.processes import end_with_parent, run_command, start_module
from chitu.utils.sockets import WILDCARDS, address

log = logging.getLogger("chitu.worker")


def worker(argv: list[str]) -> None:
    argv, for_sdk = _split(argv) if "--runpod" in argv else (argv, [])
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--runpod", action="store_true", help="take serverless jobs too")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parse_arguments(argv, "chitu worker", __doc__, parser)
    deployment = read_environment(os.environ, given)
    config = deployment.config
    if given.child:
        end_with_parent()
    elif given.runpod and not config.infer.node_rank:
        _serve_jobs(deployment, argv, for_sdk)
        return
    setup_logging("server", config.serve.log_level)
    for note in deployment.notes:
        log.warning(note)
    if deployment.replicas > 1:
        run_locally(config, [config] * deployment.replicas, ports=deployment.ports)
    else:
        serve_config(config)


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Ours, and the SDK's."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    valued = ("rp_log_level", "rp_api_port", "rp_api_host", "rp_api_concurrency", "test_input")
    for name in valued:
        parser.add_argument(f"--{name}")
    for name in ("rp_serve_api", "rp_debugger"):
        parser.add_argument(f"--{name}", action="store_const", const="")
    theirs, ours = parser.parse_known_args(argv)
    found = {name: value for name, value in vars(theirs).items() if value is not None}
    return ours, [f"--{name}={value}" if value else f"--{name}" for name, value in found.items()]


def _serve_jobs(deployment: Deployment, argv: list[str], for_sdk: list[str]) -> None:
    """The SDK wants the main thread and its signals, so the server is a child."""
    serve = deployment.config.serve
    if not find_spec("runpod"):
        raise ChituError(
            '--runpod needs RunPod\'s SDK: in the clone, run pip install -e ".[runpod]"'
        )
    if serve.ssl_certfile or not serve.port:
        raise ChituError("--runpod calls its own server, so that needs a fixed port, and no TLS")
    listen(serve.host, serve.port).close()  # or jobs would go to whatever else listens there
    server = start_module("chitu.worker", "--child", *argv, stdin=subprocess.PIPE)
    leaving = threading.Event()

    def end_with_server() -> None:
        status = server.wait()
        if not leaving.is_set():
            os._exit(1 if status else 0)

    threading.Thread(target=end_with_server, daemon=True).start()
    try:
        from chitu.cluster.serverless import Handler, take_jobs

        url = f"http://{address(WILDCARDS.get(serve.host, serve.host), serve.port)}"
        _wait_until_healthy(url)
        sys.argv[1:] = for_sdk
        hosted = "--rp_serve_api" in for_sdk or "RUNPOD_WEBHOOK_GET_JOB" in os.environ
        testing = not hosted or any(option.startswith("--test_input") for option in for_sdk)
        handler = Handler(url, serve.api_keys[0].key if serve.api_keys else None)
        take_jobs(handler, deployment.concurrency, one_test_job=testing)
    finally:
        leaving.set()
        server.communicate()


def _wait_until_healthy(url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        with suppress(OSError), direct.open(f"{url}/health", timeout=5):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    run_command(worker, sys.argv[1:], serves=True)
