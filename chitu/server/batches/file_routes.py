"""/v1/files. FastAPI gives each plain function a thread, so the disk stalls no stream."""

import asyncio
import os
from collections.abc import Iterator
from typing import Annotated, Any, BinaryIO, Literal

from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta, Struct, field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import StreamingResponse

from chitu.frontend.errors import RequestError, UnavailableError, checked
from chitu.server.batches.records import File, Lifetime
from chitu.server.batches.replies import CallersAccess, found, page, reply
from chitu.server.bodies import body_chunks
from chitu.server.openapi import documented

router = APIRouter()

MAX_UPLOAD_BYTES = 256 * 2**20
_FORM = "multipart/form-data"


class _Upload(Struct):
    file: Annotated[Any, Meta(extra_json_schema={"type": "string", "format": "binary"})]
    purpose: Literal["batch", "assistants", "evals", "fine-tune", "user_data", "vision"]
    anchor: Literal["created_at"] = field(name="expires_after[anchor]", default="created_at")
    seconds: Annotated[str, Meta(pattern=r"^[0-9]{1,10}$")] | None = field(
        name="expires_after[seconds]", default=None
    )


@router.post("/v1/files", openapi_extra=documented(_Upload, media_type=_FORM))
async def upload_file(request: Request, access: CallersAccess) -> Response:
    form = await _form(request)
    try:
        upload = checked(dict(form), _Upload)
        if not isinstance(upload.file, UploadFile):
            raise RequestError("It must be a file, with a name.", "file")
        lifetime = checked({"seconds": int(upload.seconds)}, Lifetime) if upload.seconds else None
        name, data = upload.file.filename or "", _chunks(upload.file.file)
        file = await asyncio.to_thread(access.add_file, name, upload.purpose, data, lifetime)
    finally:
        await form.close()
    return reply(file)


@router.get("/v1/files")
def list_files(
    access: CallersAccess,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Response:
    def read(id_: str) -> File | None:
        file = access.file(id_)
        return file if file and purpose in (None, file.purpose) else None

    return page(access.file_ids(), read, after, limit, order)


@router.get("/v1/files/{file_id}")
def retrieve_file(file_id: str, access: CallersAccess) -> Response:
    return reply(found(access.file(file_id), file_id))


@router.get("/v1/files/{file_id}/content")
def download_file(file_id: str, access: CallersAccess) -> Response:
    content = found(access.open_file(file_id), file_id)
    headers = {
        "content-length": str(os.fstat(content.fileno()).st_size),
        "content-disposition": "attachment",  # a browser must not run an upload as our page
    }
    return StreamingResponse(_chunks(content), 200, headers, "application/octet-stream")


@router.delete("/v1/files/{file_id}")
def delete_file(file_id: str, access: CallersAccess) -> Response:
    access.remove_file(found(access.file(file_id), file_id).id)
    return reply({"id": file_id, "object": "file", "deleted": True})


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
