"""A node's ranks as child processes. This module imports little, so that they start early."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import msgspec
import zmq

from chitu.config.layout import LaunchArgs, Layout, RankInfo, places, under_torchrun
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.utils.machine import compact_heap_variables
from chitu.utils.processes import start_module

# MERGED chitu.frontend.process
# A node's ranks as child processes. This module imports little, so that they start early.

_EXIT_SECONDS = 3.0


class Launcher:
    """Its ranks exit when this process does, however it ends."""

    def __init__(self, config: Config, before: int = 0, others: int = 0) -> None:
        """Other workers on this node have `others` ranks, `before` of which come first."""
        self._config = config
        self._waiting = [
            replace(place, ranks_before=before, other_ranks=others)
            for place in places(config.infer, os.environ)
        ]
        # A socket's whole path must fit in about 100 bytes, and TMPDIR can be longer than that.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir().encode()) < 70 else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="chitu-", dir=parent))  # mode 0700
        self._ranks: list[tuple[subprocess.Popen[bytes], socket.socket]] = []
        self._endings: SimpleQueue[str] = SimpleQueue()
        self._fault = ""
        if under_torchrun(os.environ):
            threading.Thread(
                target=self._follow_torchrun, args=(os.getppid(),), daemon=True
            ).start()

    def start_remaining(self) -> None:
        while self._waiting:
            self._start_next()

    def remove_folder(self) -> None:
        """A connection outlives its path. Once that is gone, not even SIGKILL leaves litter."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def wait(self) -> str:
        """Blocks until a rank ends, and gives the fault; or "" if the job is simply over."""
        self._fault = self._endings.get()
        return self._fault

    @property
    def is_frozen(self) -> bool:
        """Whether a signal has stopped one of its ranks."""
        with suppress(ChildProcessError):  # it has ended, which `wait` tells
            peek = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return any(os.waitid(os.P_PID, child.pid, peek) for child, _ in self._ranks)
        return False

    def kill(self) -> None:
        for child, _ in self._ranks:
            child.kill()

    def close(self) -> None:
        self.remove_folder()
        for _, lifeline in self._ranks:
            with suppress(OSError):
                lifeline.sendall(f"{self._fault}\n".encode())
                lifeline.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _EXIT_SECONDS
        for child, _ in self._ranks:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.monotonic(), 0))
            child.kill()
            child.wait()

    def _start_next(self, *arguments: str) -> None:
        place = replace(self._waiting.pop(0), folder=str(self.folder))
        lifeline, theirs = socket.socketpair()
        with theirs, _signals_held():
            child = start_module(
                "chitu.engine", *arguments, variables=compact_heap_variables(), stdin=theirs
            )
        self._ranks.append((child, lifeline))
        threading.Thread(target=self._attend, args=(place, child, lifeline), daemon=True).start()
        with suppress(OSError):  # `wait` tells why
            lifeline.sendall(msgspec.json.encode(LaunchArgs(self._config, place)) + b"\n")

    def _follow_torchrun(self, pid: int) -> None:
        """Its workers are in sessions of their own, and nothing tells them if it is killed."""
        while os.getppid() == pid:
            time.sleep(1)
        self._endings.put(f"torchrun (pid {pid}) has died.")

    def _attend(
        self, place: RankInfo, child: subprocess.Popen[bytes], lifeline: socket.socket
    ) -> None:
        last_word = b""
        with suppress(OSError):
            last_word = lifeline.recv(1 << 16)
        if last_word:  # it comes before the other ranks hear of it
            return self._endings.put(last_word.decode(errors="replace"))
        code = child.wait()
        who = f"Rank {place.rank}" if Layout.of(self._config.infer).world > 1 else "The engine"
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return self._endings.put(f"{who} (pid {child.pid}) {how}." if code else "")


class EngineProcess(Launcher):
    """Rank 0 and the socket to it. The others wait until it has found that the model fits."""

    def __init__(self, config: Config, before: int = 0, others: int = 0) -> None:
        if places(config.infer, os.environ)[0].rank:
            raise ChituError(
                "only rank 0 takes requests: run `python -m chitu.serve` for the others"
            )
        super().__init__(config, before, others)
        address = f"ipc://{self.folder}/engine"
        self.socket = zmq.Context().socket(zmq.DEALER)
        self.socket.sndhwm = 0  # sending never waits: the watchdog deals with a deaf engine
        self.socket.bind(address)
        self._start_next(address)

    def close(self) -> None:
        super().close()
        self.socket.context.destroy(linger=0)


@contextmanager
def _signals_held() -> Iterator[None]:
    """A child inherits this, so Ctrl-C can't kill it before it has told Python to ignore that."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


# MERGED chitu.frontend.follower
# The command on a node that has no rank 0: it only keeps its ranks.

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5.0


def follow(config: Config) -> None:
    """Returns when rank 0 shuts down. Raises ChituError if any rank fails."""

    def drain(*_: object) -> None:
        """A job's nodes all get SIGTERM at once, and rank 0 needs these ranks while it drains."""
        seconds = config.serve.drain_timeout + _GRACE_SECONDS
        log.info("Stopping with rank 0, or in %g s. A second signal stops at once.", seconds)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, lambda *_: sys.exit(0))
        signal.setitimer(signal.ITIMER_REAL, seconds)

    with closing(Launcher(config)) as launcher:
        launcher.start_remaining()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, drain)
        if fault := launcher.wait():
            raise ChituError(fault)
