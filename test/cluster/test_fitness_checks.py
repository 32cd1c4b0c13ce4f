"""RunPod's fitness checks run before the server starts, and only where the SDK would run them."""

import asyncio
import os
import sys
from importlib.util import find_spec
from unittest.mock import patch

import pytest

from chitu.cluster import serverless
from chitu.compat.translation import config_for
from chitu.errors import ChituError
from support.server import free_port

pytestmark = pytest.mark.skipif(not find_spec("runpod"), reason="runpod is not installed")

# The SDK's probe of the network would call an outside host.
NO_PROBE = """
import os, runpod.serverless.modules.rp_system_fitness as system
assert system._check_network_connectivity
async def probe():
    print("checked in", os.getpid())
system._check_network_connectivity = probe
"""
QUEUE = {"RUNPOD_WEBHOOK_GET_JOB": "unused"}


class ServerStartedError(Exception):
    pass


@pytest.fixture
def run(monkeypatch):
    """Runs a worker up to the start of its server."""

    def start_server(_):
        raise ServerStartedError

    def run(variables, *sdk_argv):
        os.environ.update(variables)
        config = config_for("Qwen3-8B", **{"serve.port": free_port()})
        deployment = serverless.Deployment(config, 1, [], 1, [])
        serverless.run_runpod(deployment, list(sdk_argv), start_server)

    monkeypatch.setattr(serverless, "_FITNESS_SCRIPT", NO_PROBE + serverless._FITNESS_SCRIPT)
    monkeypatch.setattr(sys, "argv", ["chitu"])
    clean = {name: value for name, value in os.environ.items() if not name.startswith("RUNPOD")}
    lenient = {"RUNPOD_MIN_MEMORY_GB": "0", "RUNPOD_MIN_DISK_PERCENT": "0"}
    with patch.dict(os.environ, clean | lenient, clear=True):
        yield run


@pytest.mark.slow
def test_they_run_once_in_a_process_that_has_ended(run, capfd):
    with pytest.raises(ServerStartedError):
        run(QUEUE)
    with pytest.raises(ProcessLookupError):
        os.kill(int(capfd.readouterr().out.split("checked in")[1].split()[0]), 0)
    sdk = sys.modules["runpod.serverless.modules.rp_fitness"]
    with (
        patch("runpod.serverless.modules.rp_system_fitness.auto_register_system_checks") as system,
        patch("subprocess.run") as look_for_gpus,
    ):
        asyncio.run(sdk.run_fitness_checks())
    assert not system.called and not look_for_gpus.called


@pytest.mark.slow
def test_an_unfit_machine_starts_no_server(run, capfd):
    with pytest.raises(ChituError, match="fitness checks failed with status 1"):
        run(QUEUE | {"RUNPOD_MIN_MEMORY_GB": "1e9"})
    assert "_memory_check" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({}, []),
        (QUEUE, ["--rp_serve_api"]),
        (QUEUE, ["--test_input={}"]),
        (QUEUE | {"RUNPOD_REALTIME_PORT": "8000"}, []),
    ],
)
def test_the_other_modes_have_none(run, variables, options):
    with pytest.raises(ServerStartedError):
        run(variables | {"RUNPOD_MIN_MEMORY_GB": "1e9"}, *options)
    assert "RUNPOD_SKIP_GPU_CHECK" not in os.environ
