"""Two machines on one, as network namespaces."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

NEW_NETWORK = 0x40000000


def ip(words):
    return subprocess.run(["ip", *words.split()], capture_output=True, text=True)


@contextmanager
def two_hosts():
    """10.77.0.1 and 10.77.0.2, with one cable between them, and nothing else. Gives their names."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root, and iproute2")
    names = [f"chitu-{os.getpid()}-{node}" for node in (1, 2)]
    try:
        for name in names:
            if refusal := ip(f"netns add {name}").stderr:
                pytest.skip(f"network namespaces can't be made here: {refusal}")
        ip(
            f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"
        ).check_returncode()
        for node, name in enumerate(names, 1):
            for words in (
                f"addr add 10.77.0.{node}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                ip(f"-n {name} {words}").check_returncode()
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


@contextmanager
def inside(name):
    """This thread is on that host, and so are the threads and processes that it starts."""
    enter = ctypes.CDLL(None).setns
    with Path("/proc/thread-self/ns/net").open() as home, Path("/run/netns", name).open() as there:
        assert enter(there.fileno(), NEW_NETWORK) == 0
        try:
            yield
        finally:
            enter(home.fileno(), NEW_NETWORK)
