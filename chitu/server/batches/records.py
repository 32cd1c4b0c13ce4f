"""What is kept of files and batches. A change that old code would misread needs a new FORMAT."""

import secrets
import time
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

FORMAT = 2

Status = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "completed",
    "failed",
    "expired",
    "cancelling",
    "cancelled",
]


def now() -> int:
    return int(time.time())


def new_id(prefix: str) -> str:
    """Ids sort by age, so a listing reads only the records on its page."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


class Lifetime(Struct):
    seconds: Annotated[int, Meta(ge=1, le=10 * 365 * 86400)]
    anchor: Literal["created_at"] = "created_at"


class File(Struct, kw_only=True, tag="file", tag_field="object"):
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None
    status: str = "processed"


class Counts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class Problem(Struct):
    code: str
    message: str


class Problems(Struct, tag="list", tag_field="object"):
    data: list[Problem]


class Batch(Struct, kw_only=True, tag="batch", tag_field="object"):
    id: str
    model: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    status: Status = "validating"
    request_counts: Counts = field(default_factory=Counts)
    errors: Problems | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    def advance(self, status: Status) -> None:
        if self.status != status:
            self.status = status
            setattr(self, f"{status}_at", now())


class Job(Struct, kw_only=True):
    """An unfinished batch, with what its client is not shown."""

    batch: Batch
    checkpoint: str
    output_lifetime: Lifetime | None
    # Of the output and the errors. Saved before the files are, so a second try replaces them.
    file_ids: tuple[str, str] | None = None
