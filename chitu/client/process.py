"""The engine as a child process. This module imports little, so that the child starts early."""

import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
import zmq

from chitu.children import start_module
from chitu.config.schema import Config

_EXIT_SECONDS = 3.0


class EngineProcess:
    """The child and the socket to it. The child exits when this process does, however it ends."""

    def __init__(self, config: Config) -> None:
        # A socket's whole path must fit in about 100 bytes, and TMPDIR can be longer than that.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir().encode()) < 70 else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="chitu-", dir=parent))  # mode 0700
        address = f"ipc://{self._folder}/engine"
        self.socket = zmq.Context().socket(zmq.DEALER)
        self.socket.sndhwm = 0  # sending never waits: the watchdog deals with a deaf engine
        self.socket.bind(address)

        self._child = start_module("chitu.engine", address, stdin=subprocess.PIPE, bufsize=0)
        assert self._child.stdin
        self._lifeline = self._child.stdin
        with suppress(BrokenPipeError):  # `wait` tells why
            self._lifeline.write(msgspec.json.encode(config) + b"\n")

    def remove_address(self) -> None:
        """A connection outlives its path. Once that is gone, not even SIGKILL leaves litter."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def wait(self) -> str:
        """Blocks until the child ends, and says how it did."""
        code = self._child.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"The engine (pid {self._child.pid}) {how}."

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self.remove_address()
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        self._child.kill()
        self._child.wait()
        self.socket.context.destroy(linger=0)
