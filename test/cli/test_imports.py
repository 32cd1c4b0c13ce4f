"""What is imported before the ranks start, or before --help is printed."""

import subprocess
import sys

import pytest

SLOW = {"torch", "numpy", "fastapi", "uvicorn", "tokenizers", "llguidance", "aiohttp", "runpod"}


@pytest.mark.parametrize(
    ("modules", "also_unwanted"),
    [
        ("chitu.serve", {"hydra", "yaml", "zmq", "chitu.config.schema"}),
        ("chitu.serve, chitu.frontend.process", {"asyncio"}),
        ("chitu.cli.chat, chitu.cli.plan, chitu.cli.cluster, chitu.cluster.serverless", set()),
    ],
)
def test_commands_import_no_slow_library(modules, also_unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not (SLOW | also_unwanted).intersection(imported)
