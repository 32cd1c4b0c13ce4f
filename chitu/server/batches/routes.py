"""/v1/files and /v1/batches. They only read and write the storage folder: `BatchWorker` runs jobs.

FastAPI runs routes that are not coroutines on threads, so the disk stalls no stream.
"""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Annotated, Any, BinaryIO, Literal, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response
from msgspec import Meta, Struct, field
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import StreamingResponse

from chitu.config.schema import ServeConfig
from chitu.frontend.errors import RequestError, UnavailableError, checked
from chitu.server.batches.lines import TASKS, Endpoint
from chitu.server.batches.storage import (
    BatchErrors,
    BatchJob,
    BatchObject,
    BatchStorage,
    ExpiresAfter,
    FileObject,
    new_id,
    now,
)
from chitu.server.batches.worker import batch_identity
from chitu.server.body import body_chunks, openapi_body
from chitu.server.middleware import owner_of
from chitu.server.serving import json_response, parsed_body, ready_models

router = APIRouter()

T = TypeVar("T")

MAX_UPLOAD_BYTES = 256 * 2**20
_FORM = "multipart/form-data"

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]


class _UploadRequest(Struct):
    file: Annotated[Any, Meta(extra_json_schema={"type": "string", "format": "binary"})]
    purpose: Literal["batch", "assistants", "evals", "fine-tune", "user_data", "vision"]
    anchor: Literal["created_at"] = field(name="expires_after[anchor]", default="created_at")
    seconds: Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")] | None = field(
        name="expires_after[seconds]", default=None
    )


class _CreateBatchRequest(Struct):
    input_file_id: str
    endpoint: Endpoint
    completion_window: Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,3}[smhd]$")] = "24h"
    metadata: Annotated[dict[_Key, _Value], Meta(max_length=16)] | None = None
    output_expires_after: ExpiresAfter | None = None


class StorageView:
    """What one API key may see of the storage folder. The routes have no other access to it.

    That is its own records and those of format 1, which have no owner but have secret ids.
    """

    def __init__(self, storage: BatchStorage, owner: str, config: ServeConfig) -> None:
        self._storage = storage
        self._owner = owner
        self._readable = [storage.of(owner), storage.unowned]
        keys = config.api_keys
        lists_unowned = len(keys) <= 1 or owner == owner_of(keys[0].key)
        self._listed = self._readable if lists_unowned else self._readable[:1]

    def add_file(
        self, name: str, purpose: str, data: Iterable[bytes], lifetime: ExpiresAfter | None
    ) -> FileObject:
        with self._storage.wrap_errors():
            own = self._storage.prepare(self._owner)
            return own.add_file(new_id("file-"), name, purpose, data, lifetime)

    def file_ids(self) -> list[str]:
        with self._storage.wrap_errors():
            return sorted(id_ for namespace in self._listed for id_ in namespace.files.ids())

    def file(self, id_: str) -> FileObject | None:
        with self._storage.wrap_errors():
            return next(filter(None, (namespace.file(id_) for namespace in self._readable)), None)

    def open_file(self, id_: str) -> BinaryIO | None:
        with self._storage.wrap_errors():
            return next(
                filter(None, (namespace.open_file(id_) for namespace in self._readable)), None
            )

    def remove_file(self, id_: str) -> None:
        with self._storage.wrap_errors():
            for namespace in self._readable:
                if namespace.file(id_):
                    namespace.files.remove(id_)

    def add_job(self, job: BatchJob, lines: BinaryIO) -> None:
        with self._storage.wrap_errors():
            self._storage.prepare(self._owner).add_job(job, lines)

    def batch_ids(self) -> list[str]:
        with self._storage.wrap_errors():
            return sorted(id_ for namespace in self._listed for id_ in namespace.batch_ids())

    def batch(self, id_: str) -> BatchObject | None:
        with self._storage.wrap_errors():
            batch = next(filter(None, (namespace.batch(id_) for namespace in self._readable)), None)
        if batch and not batch.has_ended and (cause := self._storage.backoff.cause(id_)):
            batch.errors = BatchErrors([cause])
        return batch

    def cancel(self, id_: str) -> None:
        with self._storage.wrap_errors():
            for namespace in self._readable:
                if namespace.jobs.get(id_):
                    namespace.cancel(id_)


def _storage_view(request: Request) -> StorageView:
    storage: BatchStorage = request.app.state.storage
    storage.check_format()
    return StorageView(storage, request.state.owner, request.app.state.config.serve)


_View = Annotated[StorageView, Depends(_storage_view)]


@router.post("/v1/files", openapi_extra=openapi_body(_UploadRequest, media_type=_FORM))
async def upload_file(request: Request, view: _View) -> Response:
    form = await _form(request)
    try:
        upload = checked(dict(form), _UploadRequest)
        if not isinstance(upload.file, UploadFile):
            raise RequestError("It must be a file, with a name.", "file")
        lifetime = (
            checked({"seconds": int(upload.seconds)}, ExpiresAfter) if upload.seconds else None
        )
        name, data = upload.file.filename or "", _chunks(upload.file.file)
        file = await asyncio.to_thread(view.add_file, name, upload.purpose, data, lifetime)
    finally:
        await form.close()
    return json_response(file)


@router.get("/v1/files")
def list_files(
    view: _View,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    def read(id_: str) -> FileObject | None:
        file = view.file(id_)
        return file if file and purpose in (None, file.purpose) else None

    return _list_page(view.file_ids(), read, after, limit, order)


@router.get("/v1/files/{file_id}")
def retrieve_file(file_id: str, view: _View) -> Response:
    return json_response(_or_404(view.file(file_id), file_id))


@router.get("/v1/files/{file_id}/content")
def download_file(file_id: str, view: _View) -> Response:
    content = _or_404(view.open_file(file_id), file_id)
    headers = {
        "content-length": str(os.fstat(content.fileno()).st_size),
        "content-disposition": "attachment",  # a browser must not run an upload as our page
    }
    return StreamingResponse(_chunks(content), 200, headers, "application/octet-stream")


@router.delete("/v1/files/{file_id}")
def delete_file(file_id: str, view: _View) -> Response:
    view.remove_file(_or_404(view.file(file_id), file_id).id)
    return json_response({"id": file_id, "object": "file", "deleted": True})


@router.post("/v1/batches", openapi_extra=openapi_body(_CreateBatchRequest))
async def create_batch(request: Request, view: _View) -> Response:
    models = ready_models(request)
    async with parsed_body(request, lambda raw: checked(raw, _CreateBatchRequest)) as parsed:
        new, _ = parsed
    try:
        models.find(None, TASKS.get(new.endpoint, "generate"))
    except RequestError:
        raise RequestError("No model here serves it.", "endpoint") from None
    model, checkpoint = batch_identity(models.specs)
    window, created = new.completion_window.strip(), now()  # `$` lets a last newline through
    batch = BatchObject(
        id=new_id("batch_"),
        model=model,
        endpoint=new.endpoint,
        input_file_id=new.input_file_id,
        completion_window=window,
        metadata=new.metadata,
        created_at=created,
        expires_at=created + int(window[:-1]) * _SECONDS_IN[window[-1]],
    )
    job = BatchJob(batch=batch, checkpoint=checkpoint, output_lifetime=new.output_expires_after)
    await asyncio.to_thread(_enqueue, view, job)
    return json_response(batch)


@router.get("/v1/batches")
def list_batches(
    view: _View,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    return _list_page(view.batch_ids(), view.batch, after, limit)


@router.get("/v1/batches/{batch_id}")
def retrieve_batch(batch_id: str, view: _View) -> Response:
    return json_response(_or_404(view.batch(batch_id), batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
def cancel_batch(batch_id: str, view: _View) -> Response:
    status = _or_404(view.batch(batch_id), batch_id).status
    if status in ("validating", "in_progress"):
        view.cancel(batch_id)
    elif status not in ("cancelling", "cancelled"):
        raise HTTPException(409, f"The batch can't be cancelled, as its status is {status}.")
    return json_response(view.batch(batch_id))


def _enqueue(view: StorageView, job: BatchJob) -> None:
    id_ = job.batch.input_file_id
    if _or_404(view.file(id_), id_).purpose != "batch":
        raise RequestError("The file must be uploaded with the purpose `batch`.", "input_file_id")
    with _or_404(view.open_file(id_), id_) as lines:
        view.add_job(job, lines)


async def _form(request: Request) -> FormData:
    """`request.form()` would take a body of any size."""
    if not request.headers.get("content-type", "").lower().startswith(_FORM):
        raise RequestError(f"The body must be {_FORM}, with the fields `file` and `purpose`.")
    chunks = body_chunks(request, MAX_UPLOAD_BYTES)
    try:
        return await MultiPartParser(request.headers, chunks, max_files=1, max_fields=16).parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"The body can't be read as {_FORM}: {error}") from None
    except OSError as error:  # the parser spools a large file to disk
        raise UnavailableError(
            f"Can't hold the upload in the server's temporary folder (TMPDIR): {error.strerror}."
        ) from None


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(2**20):
            yield chunk


def _or_404(thing: T | None, id_: str) -> T:
    if thing is None:
        raise HTTPException(404, f"Nothing here has the id {id_}.")
    return thing


def _list_page(
    oldest_first: list[str],
    read: Callable[[str], FileObject | BatchObject | None],
    after: str | None,
    limit: int,
    order: str = "desc",
) -> Response:
    """`after` need not exist any more, so a client may delete as it lists."""
    ids: Iterable[str] = oldest_first if order == "asc" else reversed(oldest_first)
    if after:
        ids = (id_ for id_ in ids if (id_ > after if order == "asc" else id_ < after))
    records = filter(None, map(read, ids))
    data = list(islice(records, limit))
    return json_response(
        {
            "object": "list",
            "data": data,
            "first_id": data[0].id if data else None,
            "last_id": data[-1].id if data else None,
            "has_more": next(records, None) is not None,
        }
    )
