"""`chitu run-batch`: runs a file of requests through the routes, with no port or storage folder."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import uvloop
from tqdm import tqdm

from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.frontend.adapters import ModelSpec, with_adapters
from chitu.frontend.backend import engine_clients
from chitu.frontend.models import ServedModels
from chitu.frontend.process import EngineProcess, engine_processes
from chitu.protocol.messages import ANONYMOUS
from chitu.server.app import create_app
from chitu.server.batches.lines import (
    ENDPOINTS,
    BatchLine,
    InvalidFileError,
    LineResult,
    count_requests,
    read_lines,
)
from chitu.server.batches.worker import BatchSubmitter, batch_identity

_START = b'{"id":"batch_req_'


def run_file(configs: Sequence[Config], source: Path, target: Path) -> tuple[int, int]:
    """How many requests there are, and how many failed. Both files are checked before loading."""
    config, specs = configs[0], list(map(with_adapters, configs))
    model = " ".join([batch_identity(specs)[1], *(str(each.quant) for each in configs)])

    def lines() -> Iterator[tuple[str, BatchLine]]:
        for line in read_lines(source, ENDPOINTS, config.serve.max_body_bytes):
            yield _result_id(line, model), line

    if not source.is_file():
        raise ChituError(f"there is no file {source}")
    try:
        count_requests(source, config.serve.max_body_bytes, limit=sys.maxsize)
        ids = dict.fromkeys(id_ for id_, _ in lines())
        with closing(_OutputFile(target, ids)) as output:
            if len(output.succeeded) < len(ids):
                with engine_processes([spec.config for spec in specs]) as processes:
                    waiting = (each for each in lines() if each[0] not in output.succeeded)
                    uvloop.run(_run(specs, processes, waiting, output, len(ids)))
            output.sort(ids)
    except InvalidFileError as error:
        raise ChituError(f"{source}: {error}") from None
    except OSError as error:
        raise ChituError(f"cannot use {error.filename or target}: {error.strerror}") from None
    return len(ids), len(ids) - len(output.succeeded)


async def _run(
    specs: Sequence[ModelSpec],
    processes: list[EngineProcess],
    waiting: Iterator[tuple[str, BatchLine]],
    output: "_OutputFile",
    total: int,
) -> None:
    app = create_app(config := specs[0].config)
    app.state.models = models = await ServedModels.connect(specs, engine_clients(processes))
    submitter = BatchSubmitter(app, models, config)
    interval = 0.1 if sys.stderr.isatty() else 10  # seconds. A log keeps every update
    progress = tqdm(total=total, initial=len(output.succeeded), unit="req", mininterval=interval)

    async def work() -> None:
        for id_, line in waiting:
            output.add(id_, await submitter.run(line, ANONYMOUS))
            progress.update()

    with ExitStack() as stack, closing(models), progress:
        for client in models.clients:
            stack.callback(client.close)
        slots = sum(client.engine.slots for client in models.clients)
        # Twice the slots, so that a request is waiting whenever one becomes free.
        await asyncio.gather(*(work() for _ in range(2 * slots)))


class _Response(msgspec.Struct):
    status_code: int


class _Entry(msgspec.Struct):
    id: str
    response: _Response | None


def _result_id(line: BatchLine, model: str) -> str:
    """A digest of the request, so that an edited request never gets the old answer."""
    about = [model, line.custom_id, line.url, line.number if line.error else line.body]
    return f"batch_req_{hashlib.sha256(msgspec.msgpack.encode(about)).hexdigest()[:32]}"


class _OutputFile:
    """The output, which also records a run's progress. One process at a time may open it."""

    def __init__(self, path: Path, ids: Collection[str]) -> None:
        """Keeps the answers to these ids. Failures are tried again, and all else is refused."""
        if path.exists() and not path.is_file():
            raise ChituError(f"{path} must be a regular file, so that a run can be resumed")
        self._path, self._file = path, path.open("a+b")
        self._offsets: dict[str, int] = {}  # of each one's latest result
        self.succeeded: set[str] = set()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ChituError(f"another run is writing {path}") from None
        self._file.seek(end := 0)
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and _START.startswith(text[: len(_START)]):
                self._file.truncate(end)  # the last run was stopped as it wrote this
                break
            if not self._keep(text, end, ids):
                raise ChituError(
                    f"line {number} of {path} is no answer of this model to a request in this "
                    "input. Choose another output file, or remove this one"
                )
            end += len(text)

    def add(self, id_: str, result: LineResult) -> None:
        fields = msgspec.json.decode(result.json, type=dict[str, msgspec.Raw])
        self._offsets[id_] = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode({**fields, "id": id_}) + b"\n")
        self._file.flush()
        if result.succeeded:
            self.succeeded.add(id_)

    def sort(self, ids: Iterable[str]) -> None:
        """Leaves one line for each, in this order. The file is replaced whole or not at all."""
        path = self._path.resolve()
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
            with (draft := Path(scratch) / "sorted").open("wb") as file:
                for id_ in ids:
                    self._file.seek(self._offsets[id_])
                    file.write(self._file.readline())
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
            draft.replace(path)

    def close(self) -> None:
        self._file.close()

    def _keep(self, text: bytes, offset: int, ids: Collection[str]) -> bool:
        """False if dropping this line would lose something."""
        try:
            entry = msgspec.json.decode(text, type=_Entry)
        except ValueError:
            return not text.strip()
        if not (entry.response and entry.response.status_code == 200):
            return text.startswith(_START)
        self._offsets[entry.id] = offset
        self.succeeded.add(entry.id)
        return entry.id in ids and text.endswith(b"\n")
