"""Runs a real coding agent against a server, on a network that holds only the two of them."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support.server import PATIENCE, Server, wait_until

_UNSHARE = ("unshare", "--map-root-user", "--net")
_WITH_LOOPBACK = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def installed_or_skip(pattern):
    """Where .ci/tools puts it. One from PATH may be a wrapper with its user's own account."""
    found = next(Path(sys.prefix, "share/agents/node_modules").glob(pattern), None)
    return found or pytest.skip(f"{pattern} is not installed: run .ci/tools")


class IsolatedServer(Server):
    """A server in a network namespace of its own. Only `run` reaches it; `http` does not.

    Skips where no namespace can be made.
    """

    def __init__(self, checkpoint, *overrides):
        if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
            pytest.skip(f"a network namespace needs {' and '.join(missing)} on PATH")
        trial = subprocess.run([*_UNSHARE, *_WITH_LOOPBACK, "true"], capture_output=True, text=True)
        if trial.returncode:
            pytest.skip(f"network namespaces are not permitted here: {trial.stderr.strip()}")
        python = (*_UNSHARE, *_WITH_LOOPBACK, sys.executable)
        super().__init__(checkpoint, "serve.log_requests=true", *overrides, python=python)

    def health(self):
        return 200 if f" at {self.url}" in self.log else None

    def run(self, command, home, **env):
        """Runs an agent in `home`/work, with only HOME, PATH and `env` set. Gives its output."""
        network = Path(f"/proc/{self.process.pid}/ns/net").readlink()
        assert network != Path("/proc/self/ns/net").readlink()
        (work := home / "work").mkdir(parents=True, exist_ok=True)
        # An npm package's command is a script for node.
        path = [str(Path(node).parent)] if (node := shutil.which("node")) else []
        env = {"HOME": home, "PATH": os.pathsep.join([*path, os.defpath])} | env
        enter = ["nsenter", f"--target={self.process.pid}", "--user", "--preserve-credentials"]
        with subprocess.Popen(
            [*enter, "--net", "env", "-i", *(f"{k}={v}" for k, v in env.items()), *command],
            cwd=work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as agent:
            try:
                output, errors = agent.communicate(timeout=PATIENCE)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(agent.pid, signal.SIGKILL)
        assert agent.returncode == 0, output + errors + self.log
        return output

    def refusals(self):
        return re.findall("Refused request .*", self.log)

    def prompts(self, count):
        """(prompt tokens, cached tokens) of each generation, once `count` have been logged."""
        pattern = re.compile(r"prompt_tokens=(\d+) cached_tokens=(\d+)")
        wait_until(lambda: len(pattern.findall(self.log)) >= count)
        return [(int(size), int(cached)) for size, cached in pattern.findall(self.log)]
