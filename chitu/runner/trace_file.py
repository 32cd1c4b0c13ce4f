"""A file in Chrome's trace format, which is whole after every write: ranks end without notice."""

import logging
import os
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from chitu.errors import ChituError

log = logging.getLogger(__name__)

END = b"\n]}\n"
Args = Mapping[str, int]


class TraceFile:
    """Threads may share it. Times are nanoseconds of the monotonic clock, as on every rank."""

    def __init__(self, folder: str, rank: int, limit: int) -> None:
        """It takes no more than `limit` bytes."""
        self._pid, self._limit = os.getpid(), limit
        self._pending: deque[dict[str, Any]] = deque()
        self._tracks: dict[str, int] = {}
        self._lock = threading.RLock()
        self.is_full = False
        first = msgspec.json.encode(self._label("process_name", 0, f"rank {rank}"))
        self._size = len(head := b'{"traceEvents":[\n' + first)
        try:
            # A cluster's workers each have a rank 0.
            self.path = Path(folder).expanduser() / f"rank-{rank}.{self._pid}.json"
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(head + END)
        except (OSError, RuntimeError) as error:
            raise ChituError(f"cannot write to debug.trace_dir={folder}: {error}") from None
        log.info("tracing to %s", self.path)

    def add(self, kind: str, name: str, began: int, ended: int, args: Args, lane: str = "") -> None:
        """A span, in the calling thread's lane unless another is named."""
        if not self.is_full:
            place = {"pid": self._pid, "tid": self._track(lane or threading.current_thread().name)}
            times = {"ts": began / 1000, "dur": (ended - began) / 1000}
            self._pending.append(dict(ph="X", cat=kind, name=name, args=args, **place, **times))

    def flush(self) -> None:
        with self._lock:
            events = [self._pending.popleft() for _ in range(len(self._pending))]
            if self.is_full or not events:
                return None
            data = b",\n" + msgspec.json.encode(events)[1:-1]
            if self._size + len(data) + len(END) > self._limit:
                return self._stop("it has reached debug.trace_mib")
            try:
                self._extend(data)
            except OSError as error:
                with suppress(OSError):
                    self._extend(b"")
                self._stop(str(error))

    def _extend(self, data: bytes) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._size)
            file.write(data + END)
            file.truncate()
        self._size += len(data)

    def _stop(self, reason: str) -> None:
        self.is_full = True
        log.warning("the trace %s ends here: %s", self.path, reason)

    def _track(self, lane: str) -> int:
        with self._lock:
            if lane not in self._tracks:
                self._tracks[lane] = len(self._tracks) + 1
                self._pending.append(self._label("thread_name", self._tracks[lane], lane))
            return self._tracks[lane]

    def _label(self, what: str, track: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": what, "pid": self._pid, "tid": track, "args": {"name": name}}
