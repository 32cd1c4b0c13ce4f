"""Starting, supervising and ending chitu's processes, and the log format that they share.

The standard input of a `ChildProcess` is a socket to its parent. The parent first sends the launch
arguments as a line of JSON. To stop the child it sends a line with the reason, and closes the
socket. A parent that is killed closes it too, so no child outlives its parent. A child that fails
may write its error to the socket before it exits.

Every command imports this module before it starts any rank, so it must stay quick to import.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec

from chitu.errors import ChituError

log = logging.getLogger(__name__)

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_BACKOFF_RESET_SECONDS = 60.0  # after this long without a failure, earlier ones no longer count
_RESTART_DELAYS = (0.1, 30.0)  # seconds: the first and the longest
_WORKER_EXIT_SECONDS = 5.0


def run_command(
    command: Callable[[list[str]], None], argv: list[str], *, serves: bool = False
) -> None:
    """Runs a process's main function. A ChituError is printed as one line, and a signal unwinds
    the stack so that children are stopped.

    SIGTERM is the normal end of a command that `serves`. For any other it is a failure.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if serves else 128 + signal.SIGTERM))
    # NumPy's idle threads then spin for 2**4 cycles, and take no core from a start's other imports.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    try:
        command(argv)
    except ChituError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


class ChildProcess:
    """The parent's handle on `python -m module arguments`. `name` begins its error messages.

    Without `launch_args`, it waits for `launch`. With `new_session`, the terminal's Ctrl-C reaches
    only the parent.
    """

    def __init__(
        self,
        name: str,
        module: str,
        *arguments: str,
        launch_args: object = None,
        variables: Mapping[str, str] | None = None,
        new_session: bool = False,
    ) -> None:
        self._socket, stdin = socket.socketpair()
        with stdin, _stop_signals_blocked():
            self._process = start_module(
                module, *arguments, variables=variables, stdin=stdin, start_new_session=new_session
            )
        self.name = name
        if launch_args is not None:
            self.launch(name, launch_args)

    def launch(self, name: str, launch_args: object) -> None:
        self.name = f"{name} (pid {self._process.pid})"
        with suppress(OSError):  # it has died already, which `wait` reports
            self._socket.sendall(msgspec.json.encode(launch_args) + b"\n")

    def wait(self) -> str:
        """Blocks until it fails or exits. Returns the error, or "" after a clean exit."""
        with suppress(OSError):
            if error := self._socket.recv(1 << 16):
                return error.decode(errors="replace")
        if (status := self._process.wait()) < 0:
            return f"{self.name} was killed by signal {-status}."
        return f"{self.name} exited with status {status}." if status else ""

    def on_exit(self, callback: Callable[[str], object]) -> None:
        """Calls `callback` with the result of `wait`, from another thread."""
        threading.Thread(target=lambda: callback(self.wait()), daemon=True).start()

    @property
    def is_suspended(self) -> bool:
        """Whether a signal such as SIGSTOP has stopped it."""
        with suppress(ChildProcessError):  # it has exited, which `wait` reports
            peek = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return bool(os.waitid(os.P_PID, self._process.pid, peek))
        return False

    def ask_to_stop(self, reason: str) -> None:
        with suppress(OSError):
            self._socket.sendall(f"{reason}\n".encode())
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self._process.kill()

    def reap(self, timeout: float) -> None:
        """Waits for its exit, and kills it after `timeout` seconds."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self._process.kill()
        self._process.wait()
        self._socket.close()


def stop_children(children: Collection[ChildProcess], timeout: float, reason: str = "") -> None:
    """Asks all of them at once, and kills those that are left after `timeout` seconds."""
    for child in children:
        child.ask_to_stop(reason)
    deadline = time.monotonic() + timeout
    for child in children:
        child.reap(max(deadline - time.monotonic(), 0))


def attach_to_parent(kind: type[T]) -> T:
    """The child's side: returns its launch arguments, and ends it when the socket closes.

    A rank has no requests to drain, and uses `chitu.engine`'s ParentPipe instead.
    """

    def terminate_at_eof() -> None:
        with suppress(ConnectionError):
            while os.read(0, 4096):
                pass
        for _ in range(2):  # a server drains on the first signal, and stops on the second
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    launch_args = msgspec.json.decode(sys.stdin.buffer.readline(), type=kind)
    threading.Thread(target=terminate_at_eof, daemon=True).start()
    return launch_args


class Supervisor:
    """Keeps children running: each of `starters` starts one, and is called again when it exits."""

    def __init__(self, starters: Sequence[Callable[[], ChildProcess]]) -> None:
        self._starters = starters
        self._closing, self._lock = threading.Event(), threading.Lock()
        self._children: set[ChildProcess] = set()

    def start(self, should_restart: Callable[[str], bool] = lambda _: True) -> None:
        """`should_restart` is told how a child ended, from another thread."""
        for starter in self._starters:
            arguments = (starter, should_restart)
            threading.Thread(target=self._supervise, args=arguments, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            children = list(self._children)
        stop_children(children, _WORKER_EXIT_SECONDS)

    def _supervise(
        self, starter: Callable[[], ChildProcess], should_restart: Callable[[str], bool]
    ) -> None:
        delay = 0.0
        while not self._closing.wait(delay):
            started = time.monotonic()
            with self._lock:  # so that `close` misses no child
                if self._closing.is_set():
                    return
                self._children.add(child := starter())
            error = child.wait() or f"{child.name} exited with status 0."
            child.reap(_WORKER_EXIT_SECONDS)
            with self._lock:
                self._children.remove(child)
            if self._closing.is_set() or not should_restart(error):
                return
            delay = backoff(delay, time.monotonic() - started, *_RESTART_DELAYS)
            log.warning("%s It starts again in %g s.", error, delay)


def backoff(delay: float, uptime: float, first: float, longest: float) -> float:
    """The delay before the next try, given the last one and how long the last try ran."""
    return first if uptime > _BACKOFF_RESET_SECONDS else min(max(2 * delay, first), longest)


def start_module(
    module: str, *arguments: str, variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """The child imports from the same places as this process, whatever the working folder."""
    path = os.pathsep.join(entry or "." for entry in sys.path)
    command = [sys.executable, "-P", "-m", module, *arguments]
    environment = {**os.environ, **(variables or {}), "PYTHONPATH": path}
    return subprocess.Popen(command, env=environment, **options)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C can't kill it before it has set its own handlers."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def setup_logging(process: str, level: str = "info") -> None:
    """Send chitu's records to standard error, unless the host program has set logging up."""
    logger = logging.getLogger("chitu")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(f"%(asctime)s %(levelname)s {process}: %(message)s", "%H:%M:%S")
    )
    logger.addHandler(handler)
    logger.setLevel(level.upper())
