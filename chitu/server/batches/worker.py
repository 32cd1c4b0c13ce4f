"""Finds the batches that are this server's to run, and runs them."""

import logging
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path

from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.server.batches.caller import Caller
from chitu.server.batches.journal import claim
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

    def start(self, model: str, checkpoint: str) -> None:
        def is_ours(job: Job) -> bool:
            return (job.batch.model, job.checkpoint) == (model, checkpoint)

        def needs_no_model(job: Job) -> bool:
            return self._storage.is_called_off(job.batch)

        # A batch that is cancelled or expires ends at once, not when its turn comes.
        for wanted in (is_ours, needs_no_model):
            threading.Thread(target=self._watch, args=(wanted,), daemon=True).start()

    def take(self, id_: str) -> None:
        """Runs a job to its end, unless someone else holds it."""
        jobs = self._storage.jobs
        with claim(jobs.folder(id_) / "journal") as journal:
            if journal is None:
                return
            if self._storage.is_finished(id_):
                jobs.remove(id_)
            elif job := jobs.get(id_):  # afresh: until the claim, it was another server's to change
                Run(self._storage, job, journal).resume(self._caller, self._stopping)

    def _watch(self, wanted: Callable[[Job], bool]) -> None:
        while not self._stopping.wait(POLL_SECONDS):
            with self._reporting():
                self._storage.check_format()
                for id_ in self._storage.jobs.ids():
                    with self._reporting():
                        job = self._storage.jobs.get(id_)
                        if job and wanted(job) and not self._stopping.is_set():
                            self.take(id_)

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
