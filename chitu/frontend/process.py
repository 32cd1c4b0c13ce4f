"""A node's ranks as child processes. This module imports little, so that they start early."""

import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import zmq

from chitu.checkpoint import weight_files_at_hand
from chitu.config.layout import LaunchArgs, Layout, places, under_torchrun
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.frontend.rank_process import start_rank_process
from chitu.utils.processes import STOP_SIGNALS, ChildProcess, stop_children
from chitu.utils.sockets import open_socket

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3.0
_DRAIN_GRACE_SECONDS = 5.0


class RankLauncher:
    """Starts this node's ranks, and reports the first that ends."""

    def __init__(
        self, config: Config, ranks_before: int = 0, other_ranks: int = 0, shared_folder: str = ""
    ) -> None:
        """A cluster's other workers on this node have `other_ranks` ranks in all, and
        `ranks_before` of those take their devices first."""
        if config.serve.models:
            raise ChituError("only `chitu serve` and `chitu run-batch` take serve.models")
        self.config = config
        ranks = places(config.infer, os.environ)
        # A socket's whole path must fit in about 100 bytes, and TMPDIR can be longer than that.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir().encode()) < 70 else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="chitu-", dir=parent))  # mode 0700
        self._unstarted = [
            replace(
                each,
                folder=str(self.folder),
                ranks_before=ranks_before,
                other_ranks=other_ranks,
                shared_folder=shared_folder,
            )
            for each in ranks
        ]
        self._ranks: list[ChildProcess] = []
        self._exits: SimpleQueue[str] = SimpleQueue()
        self._error = ""
        if under_torchrun(os.environ):
            threading.Thread(target=self._watch_torchrun, args=(os.getppid(),), daemon=True).start()

    def start_next(self, process: ChildProcess | None = None) -> None:
        """In `process`, if it is given one from `early_rank_process`."""
        rank_info, process = self._unstarted.pop(0), process or start_rank_process()
        alone = Layout.of(self.config.infer).world == 1
        name = "The engine" if alone else f"Rank {rank_info.rank}"
        self._ranks.append(process)
        files = [] if rank_info.local_rank else weight_files_at_hand(self.config)
        process.launch(name, LaunchArgs(self.config, rank_info, list(map(bytes, files))))
        # A rank tells its parent before its peers, so the first error is the root cause.
        process.on_exit(self._exits.put)

    def start_remaining(self) -> None:
        while self._unstarted:
            self.start_next()

    def remove_folder(self) -> None:
        """Connected sockets and the open store need no path. After this, SIGKILL leaves no file."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def wait(self) -> str:
        """Blocks until a rank ends. Returns its error, or "" after a clean shutdown."""
        self._error = self._exits.get()
        return self._error

    @property
    def is_suspended(self) -> bool:
        return any(rank.is_suspended for rank in self._ranks)

    def kill(self) -> None:
        for rank in self._ranks:
            rank.kill()

    def close(self) -> None:
        self.remove_folder()
        stop_children(self._ranks, _EXIT_SECONDS, self._error)

    def _watch_torchrun(self, pid: int) -> None:
        """torchrun puts its workers in new sessions, so they get no signal if it is killed."""
        while os.getppid() == pid:
            time.sleep(1)
        self._exits.put(f"torchrun (pid {pid}) has died.")


class EngineProcess(RankLauncher):
    """Starts rank 0, with a socket to it. The other ranks start once the model is known to fit."""

    def __init__(
        self,
        config: Config,
        ranks_before: int = 0,
        other_ranks: int = 0,
        early: ChildProcess | None = None,
        shared_folder: str = "",
    ) -> None:
        if is_headless(config):
            raise ChituError(
                "only rank 0 takes requests: run `python -m chitu.serve` for the others"
            )
        super().__init__(config, ranks_before, other_ranks, shared_folder)
        self.shared_folder = shared_folder
        self.socket = open_socket(zmq.Context(), zmq.DEALER)
        self.socket.sndhwm = 0  # sending never blocks: the watchdog catches a stuck engine
        self.socket.bind(self._unstarted[0].engine_address)
        try:
            self.start_next(early)
        except BaseException:  # such as Ctrl-C: the caller has nothing to close yet
            self.close()
            raise

    def remove_folder(self) -> None:
        """By the time that any engine is ready, all have opened what they share."""
        super().remove_folder()
        if self.shared_folder:
            shutil.rmtree(self.shared_folder, ignore_errors=True)

    def close(self) -> None:
        super().close()
        self.socket.context.destroy(linger=0)


@contextmanager
def engine_processes(
    configs: Sequence[Config], early: ChildProcess | None = None
) -> Iterator[list[EngineProcess]]:
    """One for each of a server's models."""
    with ExitStack() as stack:
        shared = ""
        if len(configs) > 1:
            if under_torchrun(os.environ):
                raise ChituError("torchrun runs one model: start several without it")
            shared = stack.enter_context(tempfile.TemporaryDirectory(prefix="chitu-"))
        processes = []
        for config in configs:
            process, early = EngineProcess(config, early=early, shared_folder=shared), None
            processes.append(stack.enter_context(closing(process)))
        yield processes


def is_headless(config: Config) -> bool:
    """Whether rank 0, which takes the requests, belongs to another node or process."""
    return places(config.infer, os.environ)[0].rank != 0


def run_headless(config: Config, early: ChildProcess | None = None) -> None:
    """Runs this node's ranks until rank 0 shuts down. Raises ChituError if any rank fails."""

    def drain(*_: object) -> None:
        """A job's nodes all get SIGTERM at once, and rank 0 needs these ranks while it drains."""
        seconds = config.serve.drain_timeout + _DRAIN_GRACE_SECONDS
        log.info("Stopping with rank 0, or in %g s. A second signal stops at once.", seconds)
        for number in (*STOP_SIGNALS, signal.SIGALRM):
            signal.signal(number, lambda *_: sys.exit(0))
        signal.setitimer(signal.ITIMER_REAL, seconds)

    with closing(RankLauncher(config)) as launcher:
        launcher.start_next(early)
        launcher.start_remaining()
        for number in STOP_SIGNALS:
            signal.signal(number, drain)
        if error := launcher.wait():
            raise ChituError(error)
