"""The Slurm script, against an srun that runs a job's nodes in turn."""

import os
import subprocess
from pathlib import Path

import pytest

from chitu.compat.command_line import parse_command_line
from chitu.config.layout import places

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "script/slurm.sh"
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
for ((node = 0; node < SLURM_JOB_NUM_NODES; node++)); do SLURM_NODEID=$node "$@"; done
"""


@pytest.mark.parametrize("nodes", [1, 2])
def test_every_rank_gets_a_place(tmp_path, nodes):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    job = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "CHITU_ADDRESS": "127.0.0.1",
        "CHITU_PYTHON": "echo",
        "SLURM_JOB_ID": "1002",  # as serve.port's default ends
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_CPUS_ON_NODE": "2",
    }
    commands = subprocess.check_output([SCRIPT, "infer.tp_size=4"], env=job, text=True)
    ranks = []
    for command in commands.splitlines():
        config = parse_command_line(command.removeprefix("-m chitu.serve").split(), "serve", "")
        assert config.infer.rendezvous != f"127.0.0.1:{config.serve.port}"
        ranks += [place.rank for place in places(config.infer, {})]
    assert ranks == [0, 1, 2, 3]
