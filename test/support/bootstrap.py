"""Importing this reruns a script in the checkout's .venv, unless this Python has chitu."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

if not find_spec("chitu"):
    root = Path(__file__).resolve().parents[2]
    subprocess.run([root / "script/setup.sh", "test"], check=True)
    python = root / ".venv/bin/python"
    os.execv(python, [python, *sys.argv])
