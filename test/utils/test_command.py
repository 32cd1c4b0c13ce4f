import subprocess
import sys

import pytest

TERMINATED = """
import signal
from chitu.utils.command import run_command
run_command(lambda _: signal.raise_signal(signal.SIGTERM), [], serves={})
"""


@pytest.mark.parametrize(("serves", "status"), [(True, 0), (False, 143)])
def test_only_a_server_ends_well_on_sigterm(serves, status):
    assert subprocess.call([sys.executable, "-c", TERMINATED.format(serves)]) == status
