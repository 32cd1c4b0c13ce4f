"""Runs stored batches in the background, and resumes them after a crash or a full disk."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress

from starlette.types import ASGIApp, Message, Receive

from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.frontend.adapters import ModelSpec
from chitu.frontend.models import ServedModels
from chitu.server.batches.lines import (
    BatchLine,
    InvalidFileError,
    Journal,
    LineResult,
    count_requests,
    lock_journal,
    migrate_input,
    read_lines,
)
from chitu.server.batches.storage import (
    BatchErrors,
    BatchJob,
    BatchStatus,
    BatchStorage,
    RequestCounts,
    StorageNamespace,
    new_id,
)
from chitu.server.errors import RETRY_SECONDS
from chitu.server.middleware import DEFAULT_PRIORITY, new_request_id
from chitu.utils.paths import expand_home

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def batch_identity(specs: Sequence[ModelSpec]) -> tuple[str, str]:
    """The models' names and their weights. Only a server that has the same may run a batch."""
    weights = []
    for spec in specs:
        weights.append(_checkpoint_name(spec.config))
        weights += [f"{name}={adapter.digest}" for name, adapter in sorted(spec.adapters.items())]
        weights += ["loaded adapters"] if spec.config.serve.lora_dir else []
    return ", ".join(spec.default or spec.name for spec in specs), " + ".join(weights)


def _checkpoint_name(config: Config) -> str:
    """A Hub id, or a path spelled the same wherever the server was started."""
    folder = expand_home(config.models.location)
    name = str(folder.resolve()) if folder.exists() else config.models.location
    # A server with random weights must not run the real model's batches.
    random = config.debug.miniature or config.debug.skip_model_load
    return f"{name} with random weights" if random else name


class BatchSubmitter:
    """Posts a batch's lines to the app's own routes, so that they behave like any request.

    They get the lowest priority, and leave a quarter of the slots free for interactive requests.
    """

    def __init__(self, app: ASGIApp, models: ServedModels, config: Config) -> None:
        self.concurrency = max(1, min(each.engine.slots for each in models.clients) * 3 // 4)
        self.max_body_bytes = config.serve.max_body_bytes
        priorities = [DEFAULT_PRIORITY, *(key.priority for key in config.serve.api_keys)]
        self._priority = min(priorities) - 1
        self._app = app
        self._models = models
        self._loop = asyncio.get_running_loop()

    def start(self, line: BatchLine, owner: str) -> Future[LineResult]:
        """May be called from any thread. Cancelling the future aborts the request."""
        return asyncio.run_coroutine_threadsafe(self.run(line, owner), self._loop)

    async def run(self, line: BatchLine, owner: str) -> LineResult:
        if line.error:
            return line.error_result("invalid_line", line.error)
        request_id = new_request_id()
        while True:
            status, body = await self._post(line.url, line.body, request_id, owner)
            if status != 200:
                self._models.check_alive()  # a failure leaves the line to the next server
            if status not in (429, 503):  # a router's workers may come back
                return line.response_result(status, request_id, body)
            await asyncio.sleep(RETRY_SECONDS)

    async def _post(self, path: str, body: bytes, request_id: str, owner: str) -> tuple[int, bytes]:
        scope = {
            "type": "http",
            "method": "POST",
            "path": path,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
            "state": {"priority": self._priority, "request_id": request_id, "owner": owner},
        }
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        with suppress(Exception):  # the app raises only after it has logged it and sent a 500
            await self._app(scope, _replay(body, then=self._loop.create_future), send)
        start, *parts = sent
        return start["status"], b"".join(part["body"] for part in parts)


def _replay(body: bytes, then: Receive) -> Receive:
    """Hands an app a body that is already in memory."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await then()

    return receive


class BatchWorker:
    """Runs this server's batches. It polls, since other servers create jobs and abandon them.

    Its threads keep the disk away from the event loop. Nothing waits for them to end: a job
    survives SIGKILL, so it survives an exit too.
    """

    def __init__(
        self, storage: BatchStorage, submitter: BatchSubmitter, stopping: threading.Event
    ) -> None:
        self._storage = storage
        self._submitter = submitter
        self._stopping = stopping
        self._reported: set[str] = set()
        self._running: set[str] = set()
        self._lock = threading.Lock()
        self._held: dict[str, Journal] = {}  # of paused jobs, with results that wait for room

    def start(self, model: str, checkpoint: str) -> None:
        def is_ours(_: StorageNamespace, job: BatchJob) -> bool:
            return (job.batch.model, job.checkpoint) == (model, checkpoint)

        def needs_no_model(namespace: StorageNamespace, job: BatchJob) -> bool:
            return namespace.is_cancelled_or_expired(job.batch)

        # A batch that is cancelled or expires ends at once, not when its turn comes.
        for wanted in (is_ours, needs_no_model):
            threading.Thread(target=self._poll, args=(wanted,), daemon=True).start()

    def run_job(self, namespace: StorageNamespace, id_: str) -> None:
        """Runs a job to its end, unless someone else holds it. A failed write pauses it."""
        with self._lock:
            if id_ in self._running:
                return
            self._running.add(id_)
        path = namespace.jobs.folder(id_) / "journal"
        try:
            if journal := self._held.pop(id_, None) or lock_journal(path):
                self._run(namespace, id_, journal)
            self._storage.backoff.end(id_)
        except OSError as error:
            if not self._storage.backoff.cause(id_):
                logger.warning("Batch %s is paused until it can be written: %s", id_, error)
            self._storage.backoff.extend(id_, error)
        finally:
            self._running.remove(id_)

    def _run(self, namespace: StorageNamespace, id_: str, journal: Journal) -> None:
        try:
            if namespace.is_finished(id_):
                namespace.jobs.remove(id_)
            elif job := namespace.jobs.get(id_):  # read again: it may have changed before the lock
                run = _BatchRun(namespace, job, journal, self._submitter)
                run.resume(self._stopping, on_running=lambda: self._storage.backoff.end(id_))
        except OSError:
            if journal.has_unsynced:  # keep the lock, or another server would run them again
                self._held[id_] = journal
            raise
        finally:
            if id_ not in self._held:
                journal.close()

    def _poll(self, wanted: Callable[[StorageNamespace, BatchJob], bool]) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            with self._logging_errors():
                self._storage.check_format()
                for id_, namespace in self._jobs():
                    with self._logging_errors():
                        job = namespace.jobs.get(id_)
                        if job and wanted(namespace, job) and not self._stopping.is_set():
                            if not self._storage.backoff.is_due(id_):
                                break  # a later job gets its turn only when this one fails again
                            self.run_job(namespace, id_)

    def _jobs(self) -> list[tuple[str, StorageNamespace]]:
        """The jobs of every owner, the oldest first."""
        jobs = {
            id_: namespace
            for namespace in self._storage.namespaces()
            for id_ in namespace.jobs.ids()
        }
        return sorted(jobs.items())

    @contextmanager
    def _logging_errors(self) -> Generator[None, None, None]:
        """What failed is tried again at the next poll, and logged only the first time."""
        try:
            yield
        except Exception as error:
            cause = str(error.strerror if isinstance(error, OSError) else error)
            if cause not in self._reported and not self._stopping.is_set():
                self._reported.add(cause)
                is_bug = not isinstance(error, ChituError | OSError)
                logger.warning("Batches are stalled: %s", error, exc_info=is_bug)


class _BatchRun:
    """Runs one batch from its saved state to its end. The caller holds the journal's lock."""

    def __init__(
        self,
        namespace: StorageNamespace,
        job: BatchJob,
        journal: Journal,
        submitter: BatchSubmitter,
    ) -> None:
        self._namespace = namespace
        self._job = job
        self._batch = job.batch
        self._journal = journal
        self._submitter = submitter
        self._input = namespace.jobs.folder(job.batch.id) / "input"

    def resume(self, stopping: threading.Event, on_running: Callable[[], None]) -> None:
        """Each stage can be repeated. If the server is `stopping`, the rest is left to the next.

        A failed write raises OSError, with no line left running and every result in the journal.
        """
        batch = self._batch
        self._save()  # no work is begun on a disk that is still full
        if self._namespace.owner is None:
            migrate_input(self._input, self._journal)
        if batch.status == "validating":
            try:
                total = count_requests(self._input, self._submitter.max_body_bytes)
            except InvalidFileError as error:
                batch.errors, batch.request_counts = (
                    BatchErrors([error.batch_error]),
                    RequestCounts(),
                )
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
        batch, journal, submitter = self._batch, self._journal, self._submitter
        owner = self._namespace.owner or batch.id  # with no owner, it shares nobody's prefix cache
        waiting = (line for line in self._lines() if line.number not in journal)
        running: set[Future[LineResult]] = set()
        next_save = time.monotonic() + _POLL_SECONDS
        try:
            while not (stopping.is_set() or self._namespace.is_cancelled_or_expired(batch)):
                on_running()
                line = next(waiting, None) if len(running) < submitter.concurrency else None
                if line:
                    running.add(submitter.start(line, owner))
                elif running:
                    for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                        running.remove(future)
                        journal.add(future.result())
                else:
                    break
                journal.flush()
                if time.monotonic() >= next_save:
                    self._save()
                    next_save = time.monotonic() + _POLL_SECONDS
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
        batch.cancelling_at = self._namespace.cancelling_at(batch.id)
        ran_all = journal.succeeded + journal.failed == counts.total
        end: BatchStatus = (
            "cancelled" if batch.cancelling_at else "completed" if ran_all else "expired"
        )
        counts.failed = counts.total - counts.completed
        if counts.completed:
            batch.output_file_id = self._write(output_id, end, succeeded=True)
        if counts.failed:
            batch.error_file_id = self._write(error_id, end, succeeded=False)
        self._end(end)

    def _write(self, id_: str, end: BatchStatus, *, succeeded: bool) -> str:
        name = f"{self._batch.id}_{'output' if succeeded else 'error'}.jsonl"
        data = (bytes(r.json) + b"\n" for r in self._results(end) if r.succeeded == succeeded)
        self._namespace.files.remove(id_)
        self._namespace.add_file(id_, name, "batch_output", data, self._job.output_lifetime)
        return id_

    def _results(self, end: BatchStatus) -> Iterator[LineResult]:
        """One for every line, in the input's order."""
        for line in self._lines():
            if line.number in self._journal:
                yield self._journal[line.number]
            else:
                yield line.error_result(f"batch_{end}", f"It had not run when the batch was {end}.")

    def _lines(self) -> Iterator[BatchLine]:
        return read_lines(self._input, [self._batch.endpoint], self._submitter.max_body_bytes)

    def _save(self) -> None:
        journal, batch = self._journal, self._batch
        journal.sync()
        batch.request_counts = RequestCounts(
            batch.request_counts.total, journal.succeeded, journal.failed
        )
        self._namespace.jobs.update(batch.id, self._job)

    def _end(self, status: BatchStatus) -> None:
        self._batch.advance(status)
        self._namespace.finish_job(self._batch)
        logger.info("Batch %s has ended: %s", self._batch.id, status)
