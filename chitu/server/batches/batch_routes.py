"""/v1/batches. These routes only read and write the storage folder: a Worker does the rest."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from chitu.frontend.errors import RequestError, checked
from chitu.server.batches.access import Access
from chitu.server.batches.lines import Endpoint
from chitu.server.batches.records import Batch, Job, Lifetime, new_id, now
from chitu.server.batches.replies import CallersAccess, found, page, reply
from chitu.server.batches.worker import checkpoint_name
from chitu.server.incoming import json_fields, ready_client
from chitu.server.openapi import documented

router = APIRouter()

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]


class _NewBatch(Struct):
    input_file_id: str
    endpoint: Endpoint
    completion_window: Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,3}[smhd]$")] = "24h"
    metadata: Annotated[dict[_Key, _Value], Meta(max_length=16)] | None = None
    output_expires_after: Lifetime | None = None


@router.post("/v1/batches", openapi_extra=documented(_NewBatch))
async def create_batch(request: Request, access: CallersAccess) -> Response:
    model = ready_client(request).model
    new = checked(await json_fields(request), _NewBatch)
    window, created = new.completion_window.strip(), now()  # `$` lets a last newline through
    batch = Batch(
        id=new_id("batch_"),
        model=model,
        endpoint=new.endpoint,
        input_file_id=new.input_file_id,
        completion_window=window,
        metadata=new.metadata,
        created_at=created,
        expires_at=created + int(window[:-1]) * _SECONDS_IN[window[-1]],
    )
    checkpoint = checkpoint_name(request.app.state.config)
    job = Job(batch=batch, checkpoint=checkpoint, output_lifetime=new.output_expires_after)
    await asyncio.to_thread(_enqueue, access, job)
    return reply(batch)


@router.get("/v1/batches")
def list_batches(
    access: CallersAccess,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    return page(access.batch_ids(), access.batch, after, limit)


@router.get("/v1/batches/{batch_id}")
def retrieve_batch(batch_id: str, access: CallersAccess) -> Response:
    return reply(found(access.batch(batch_id), batch_id))


@router.post("/v1/batches/{batch_id}/cancel")
def cancel_batch(batch_id: str, access: CallersAccess) -> Response:
    status = found(access.batch(batch_id), batch_id).status
    if status in ("validating", "in_progress"):
        access.cancel(batch_id)
    elif status not in ("cancelling", "cancelled"):
        raise HTTPException(409, f"The batch can't be cancelled, as its status is {status}.")
    return reply(access.batch(batch_id))


def _enqueue(access: Access, job: Job) -> None:
    id_ = job.batch.input_file_id
    if found(access.file(id_), id_).purpose != "batch":
        raise RequestError("The file must be uploaded with the purpose `batch`.", "input_file_id")
    with found(access.open_file(id_), id_) as lines:
        access.add_job(job, lines)
