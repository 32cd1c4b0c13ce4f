"""Finds the batches that are this server's to run, and runs them."""

import logging
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path

from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.server.batches.caller import Caller
from chitu.server.batches.journal import Journal, claim
from chitu.server.batches.namespace import Namespace
from chitu.server.batches.records import Job
from chitu.server.batches.run import POLL_SECONDS, Run
from chitu.server.batches.storage import Storage

logger = logging.getLogger(__name__)


def checkpoint_name(config: Config) -> str:
    """A Hub id, or a folder spelled the same wherever the server was started."""
    folder = Path(config.models.location).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else config.models.location
    # A rehearsal must not take up the real model's batches.
    random = config.debug.miniature or config.debug.skip_model_load
    return f"{name} with random weights" if random else name


class Worker:
    """It polls, since a job can come from another server, or be left by one that died.

    Its threads keep the disk away from the event loop. Nothing waits for them to end: a job
    survives SIGKILL, so it survives an exit too.
    """

    def __init__(self, storage: Storage, caller: Caller, stopping: threading.Event) -> None:
        self._storage = storage
        self._caller = caller
        self._stopping = stopping
        self._reported: set[str] = set()
        self._taken: set[str] = set()
        self._taking = threading.Lock()
        self._held: dict[str, Journal] = {}  # of paused jobs, with results that wait for room

    def start(self, model: str, checkpoint: str) -> None:
        def is_ours(_: Namespace, job: Job) -> bool:
            return (job.batch.model, job.checkpoint) == (model, checkpoint)

        def needs_no_model(space: Namespace, job: Job) -> bool:
            return space.is_called_off(job.batch)

        # A batch that is cancelled or expires ends at once, not when its turn comes.
        for wanted in (is_ours, needs_no_model):
            threading.Thread(target=self._watch, args=(wanted,), daemon=True).start()

    def take(self, space: Namespace, id_: str) -> None:
        """Runs a job to its end, unless someone else holds it. A failed write pauses it."""
        with self._taking:
            if id_ in self._taken:
                return
            self._taken.add(id_)
        try:
            if journal := self._held.pop(id_, None) or claim(space.jobs.folder(id_) / "journal"):
                self._run(space, id_, journal)
            self._storage.pauses.end(id_)
        except OSError as error:
            if not self._storage.pauses.cause(id_):
                logger.warning("Batch %s is paused until it can be written: %s", id_, error)
            self._storage.pauses.extend(id_, error)
        finally:
            self._taken.remove(id_)

    def _run(self, space: Namespace, id_: str, journal: Journal) -> None:
        try:
            if space.is_finished(id_):
                space.jobs.remove(id_)
            elif job := space.jobs.get(id_):  # afresh: until the claim, it was another's to change
                run = Run(space, job, journal, self._caller)
                run.resume(self._stopping, on_running=lambda: self._storage.pauses.end(id_))
        except OSError:
            if journal.holds_results:  # with the claim, or another server would run them again
                self._held[id_] = journal
            raise
        finally:
            if id_ not in self._held:
                journal.close()

    def _watch(self, wanted: Callable[[Namespace, Job], bool]) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            with self._reporting():
                self._storage.check_format()
                for id_, space in self._jobs():
                    with self._reporting():
                        job = space.jobs.get(id_)
                        if job and wanted(space, job) and not self._stopping.is_set():
                            if not self._storage.pauses.is_due(id_):
                                break  # a later job gets its turn only when this one fails again
                            self.take(space, id_)

    def _jobs(self) -> list[tuple[str, Namespace]]:
        """Of every owner, the oldest first."""
        jobs = {id_: space for space in self._storage.namespaces() for id_ in space.jobs.ids()}
        return sorted(jobs.items())

    @contextmanager
    def _reporting(self) -> Generator[None, None, None]:
        """What failed is tried again at the next poll, and logged only the first time."""
        try:
            yield
        except Exception as error:
            cause = str(error.strerror if isinstance(error, OSError) else error)
            if cause not in self._reported and not self._stopping.is_set():
                self._reported.add(cause)
                is_bug = not isinstance(error, ChituError | OSError)
                logger.warning("Batches are held up: %s", error, exc_info=is_bug)
