import subprocess
import sys

from chitu.utils.sockets import KEY_VARIABLE, Sockets


def test_the_key_file_is_made_once_for_its_user_alone(tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    Sockets(str(file := tmp_path / "new" / "key"))
    key = file.read_text()
    Sockets(str(file))
    assert (file.read_text(), file.stat().st_mode & 0o777) == (key, 0o600) and len(key) > 60
    assert list(file.parent.iterdir()) == [file]


def test_a_socket_in_a_cycle_is_collected_without_a_hang():
    script = """
import gc, zmq
from chitu.utils.sockets import open_socket
cycle = [open_socket(zmq.Context(), zmq.DEALER)]
cycle[0].connect("inproc://nobody")
cycle[0].send(b"unsent")
cycle.append(cycle)
del cycle
print(gc.collect() > 0)
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"True\n"
