import subprocess
import sys
from queue import SimpleQueue

import pytest

from chitu.utils.processes import ChildProcess, Supervisor, stop_children

TERMINATED = """
import signal
from chitu.utils.processes import run_command
run_command(lambda _: signal.raise_signal(signal.SIGTERM), [], serves={})
"""
CHILD = """
import sys, time
from chitu.utils.processes import attach_to_parent, run_command
run_command(lambda _: sys.exit(attach_to_parent(int) or time.sleep(120)), [], serves=True)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a child that exits with the given status, or for 0 waits to be stopped."""
    (tmp_path / "child.py").write_text(CHILD)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda status: ChildProcess("It", "child", launch_args=status)


@pytest.mark.parametrize(("serves", "status"), [(True, 0), (False, 143)])
def test_only_a_server_ends_well_on_sigterm(serves, status):
    assert subprocess.call([sys.executable, "-c", TERMINATED.format(serves)]) == status


def test_a_child_stops_cleanly_when_asked_even_while_it_starts(start):
    child = start(0)
    stop_children([child], timeout=60)
    assert child.wait() == ""


def test_a_supervisor_restarts_a_child_until_it_is_told_not_to(start):
    errors, answers = SimpleQueue(), iter([True, False])
    supervisor = Supervisor([lambda: start(3)])
    supervisor.start(lambda error: errors.put(error) or next(answers))
    first, second = errors.get(timeout=60), errors.get(timeout=60)
    supervisor.close()
    assert first != second and all(e.endswith("exited with status 3.") for e in (first, second))
