"""One batch, from wherever it had got to until its end."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from chitu.server.batches.caller import Caller
from chitu.server.batches.journal import Journal, Result
from chitu.server.batches.lines import Line, numbered_texts, read_lines
from chitu.server.batches.records import Counts, Job, Problem, Problems, Status, new_id
from chitu.server.batches.storage import Storage

logger = logging.getLogger(__name__)

MAX_LINES = 50_000
POLL_SECONDS = 0.5


class Run:
    """Needs the claim on the job's journal. The process may die at any point: see `resume`."""

    def __init__(self, storage: Storage, job: Job, journal: Journal) -> None:
        self._storage = storage
        self._job = job
        self._batch = job.batch
        self._journal = journal
        self._input = storage.jobs.folder(job.batch.id) / "input"

    def resume(self, caller: Caller, stopping: threading.Event) -> None:
        """Each stage can be repeated. If the server is `stopping`, the rest is left to the next."""
        batch = self._batch
        if batch.status == "validating":
            total = sum(1 for _ in numbered_texts(self._input))
            if not 0 < total <= MAX_LINES:
                message = f"The file has {total:,} requests, and a batch takes 1 to {MAX_LINES:,}."
                code = "too_many_tasks" if total else "empty_file"
                batch.errors = Problems([Problem(code, message)])
                self._end("failed")
                return
            batch.request_counts.total = total
            batch.advance("in_progress")
        if batch.status == "in_progress":
            self._run_lines(caller, stopping)
        if not stopping.is_set():
            self._finalize()

    def _run_lines(self, caller: Caller, stopping: threading.Event) -> None:
        waiting = (line for line in self._lines() if line.number not in self._journal)
        running: set[Future[Result]] = set()
        next_save = 0.0
        try:
            while not (stopping.is_set() or self._storage.is_called_off(self._batch)):
                if time.monotonic() >= next_save:
                    self._save()
                    next_save = time.monotonic() + POLL_SECONDS
                while len(running) < caller.concurrency and (line := next(waiting, None)):
                    if line.fault:
                        self._journal.add(line.unanswered("invalid_line", line.fault))
                    else:
                        running.add(caller.start(self._batch.endpoint, line))
                if not running:
                    break
                done, running = wait(running, POLL_SECONDS, FIRST_COMPLETED)
                for future in done:
                    self._journal.add(future.result())
        finally:
            for future in running:
                future.cancel()

    def _finalize(self) -> None:
        batch, job, journal = self._batch, self._job, self._journal
        batch.advance("finalizing")
        output_id, error_id = job.file_ids = job.file_ids or (new_id("file-"), new_id("file-"))
        self._save()

        counts = batch.request_counts
        batch.cancelling_at = self._storage.cancelling_at(batch.id)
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
        self._storage.files.remove(id_)
        self._storage.add_file(id_, name, "batch_output", data, self._job.output_lifetime)
        return id_

    def _results(self, end: Status) -> Iterator[Result]:
        """One for every line, in the input's order."""
        for line in self._lines():
            if line.number in self._journal:
                yield self._journal[line.number]
            else:
                yield line.unanswered(f"batch_{end}", f"It had not run when the batch was {end}.")

    def _lines(self) -> Iterator[Line]:
        return read_lines(self._input, self._batch.endpoint)

    def _save(self) -> None:
        journal, batch = self._journal, self._batch
        journal.sync()
        batch.request_counts = Counts(batch.request_counts.total, journal.succeeded, journal.failed)
        self._storage.jobs.update(batch.id, self._job)

    def _end(self, status: Status) -> None:
        self._batch.advance(status)
        self._storage.finish_job(self._batch)
        logger.info("Batch %s has ended: %s", self._batch.id, status)
