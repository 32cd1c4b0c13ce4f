"""Another of chitu's modules as a child process."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any


def start_module(
    module: str, *arguments: str, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """The child imports from the same places as this process, whatever the working folder."""
    path = os.pathsep.join(entry or "." for entry in sys.path)
    command = [sys.executable, "-P", "-m", module, *arguments]
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": path}
    return subprocess.Popen(command, env=environment, **options)


def end_with_parent() -> None:
    """For a child whose standard input is a pipe, which closes however its parent ends."""

    def follow() -> None:
        while os.read(0, 1):
            pass
        for _ in range(2):  # the second does not wait for requests
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    threading.Thread(target=follow, daemon=True).start()
