"""Starting another of chitu's modules as a child process."""

import os
import subprocess
import sys
from typing import Any


def start_module(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """The child imports from the same places as this process, whatever the working folder."""
    path = os.pathsep.join(entry or "." for entry in sys.path)
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **options)
