"""A mount that only one process sees, and that goes with it."""

import shlex
import shutil
import subprocess
import sys

import pytest


def python_with_mount(*arguments):
    """A `python` for a Server, under `mount ARGUMENTS`. Skips where that is not permitted."""
    mount = shlex.join(["mount", *map(str, arguments)])
    prefix = ("unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh")
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("this user may not mount in a namespace of its own")
    return (*prefix, sys.executable)
