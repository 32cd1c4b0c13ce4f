"""One batch, from wherever it had got to until its end."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from chitu.server.batches.caller import Caller
from chitu.server.batches.input_file import UnfitFileError, count_requests
from chitu.server.batches.journal import Journal, Result
from chitu.server.batches.lines import Line, read_lines
from chitu.server.batches.migration import migrate_input
from chitu.server.batches.namespace import Namespace
from chitu.server.batches.records import Counts, Job, Problems, Status, new_id

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class Run:
    """Needs the claim on the job's journal. The process may die at any point: see `resume`."""

    def __init__(self, space: Namespace, job: Job, journal: Journal, caller: Caller) -> None:
        self._space = space
        self._job = job
        self._batch = job.batch
        self._journal = journal
        self._caller = caller
        self._input = space.jobs.folder(job.batch.id) / "input"

    def resume(self, stopping: threading.Event, on_running: Callable[[], None]) -> None:
        """Each stage can be repeated. If the server is `stopping`, the rest is left to the next.

        A failed write raises OSError, with no line left running and every result in the journal.
        """
        batch = self._batch
        self._save()  # no work is begun on a disk that is still full
        if self._space.owner is None:
            migrate_input(self._input, self._journal)
        if batch.status == "validating":
            try:
                total = count_requests(self._input, self._caller.max_body_bytes)
            except UnfitFileError as error:
                batch.errors, batch.request_counts = Problems([error.problem]), Counts()
                self._end("failed")
                return
            batch.request_counts.total = total
            batch.advance("in_progress")
            self._save()
        if batch.status == "in_progress":
            self._run_lines(stopping, on_running)
        if not stopping.is_set():
            self._finalize()

    def _run_lines(self, stopping: threading.Event, on_running: Callable[[], None]) -> None:
        batch, journal, caller = self._batch, self._journal, self._caller
        owner = self._space.owner or batch.id  # with no owner, it shares nobody's prefix cache
        waiting = (line for line in self._lines() if line.number not in journal)
        running: set[Future[Result]] = set()
        next_save = time.monotonic() + POLL_SECONDS
        try:
            while not (stopping.is_set() or self._space.is_called_off(batch)):
                on_running()
                line = next(waiting, None) if len(running) < caller.concurrency else None
                if line:
                    running.add(caller.start(line, owner))
                elif running:
                    for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                        running.remove(future)
                        journal.add(future.result())
                else:
                    break
                journal.flush()
                if time.monotonic() >= next_save:
                    self._save()
                    next_save = time.monotonic() + POLL_SECONDS
        finally:
            for future in running:
                if not future.cancel() and not future.exception():
                    journal.add(future.result())
        journal.flush()

    def _finalize(self) -> None:
        batch, job, journal = self._batch, self._job, self._journal
        batch.advance("finalizing")
        output_id, error_id = job.file_ids = job.file_ids or (new_id("file-"), new_id("file-"))
        self._save()

        counts = batch.request_counts
        batch.cancelling_at = self._space.cancelling_at(batch.id)
        ran_all = journal.succeeded + journal.failed == counts.total
        end: Status = "cancelled" if batch.cancelling_at else "completed" if ran_all else "expired"
        counts.failed = counts.total - counts.completed
        if counts.completed:
            batch.output_file_id = self._write(output_id, end, succeeded=True)
        if counts.failed:
            batch.error_file_id = self._write(error_id, end, succeeded=False)
        self._end(end)

    def _write(self, id_: str, end: Status, *, succeeded: bool) -> str:
        name = f"{self._batch.id}_{'output' if succeeded else 'error'}.jsonl"
        data = (bytes(r.json) + b"\n" for r in self._results(end) if r.succeeded == succeeded)
        self._space.files.remove(id_)
        self._space.add_file(id_, name, "batch_output", data, self._job.output_lifetime)
        return id_

    def _results(self, end: Status) -> Iterator[Result]:
        """One for every line, in the input's order."""
        for line in self._lines():
            if line.number in self._journal:
                yield self._journal[line.number]
            else:
                yield line.unanswered(f"batch_{end}", f"It had not run when the batch was {end}.")

    def _lines(self) -> Iterator[Line]:
        return read_lines(self._input, [self._batch.endpoint], self._caller.max_body_bytes)

    def _save(self) -> None:
        journal, batch = self._journal, self._batch
        journal.sync()
        batch.request_counts = Counts(batch.request_counts.total, journal.succeeded, journal.failed)
        self._space.jobs.update(batch.id, self._job)

    def _end(self, status: Status) -> None:
        self._batch.advance(status)
        self._space.finish_job(self._batch)
        logger.info("Batch %s has ended: %s", self._batch.id, status)
