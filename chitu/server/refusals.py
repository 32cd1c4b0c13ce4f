"""Shows an operator the requests that were turned away, which reach no other log or metric."""

import logging
from collections import Counter
from collections.abc import Sequence

from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

logger = logging.getLogger(__name__)

_MAX_LOGGED = 300  # characters of what the client has chosen
# These probes have got their answer: the model is loading, or (for Claude Code) a server is there.
_PROBES = {("/health", 503), ("/metrics", 503), ("/load_status", 503), ("/api/hello", 401)}


class Refusals:
    """Counts by route and status. Any other path counts as `other`, to bound the labels."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.counts: Counter[tuple[str, int]] = Counter()
        self._routes = [(compile_path(path)[0], path) for path in paths]

    def note(self, path: str, status: int, reason: str, request_id: str = "-") -> None:
        route = next((name for pattern, name in self._routes if pattern.match(path)), "other")
        self.counts[route, status] += 1
        said = path[:_MAX_LOGGED], status, reason[:_MAX_LOGGED]
        logger.info("Refused request %s to %r with %d: %r", request_id, *said)


class NoteRefusals:
    """Passes on what `errors.response` has left in a request's state."""

    def __init__(self, app: ASGIApp, refusals: Refusals) -> None:
        self._app, self._refusals = app, refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        finally:
            state = scope["state"]
            if "refusal" in state and (scope["path"], state["refusal"][0]) not in _PROBES:
                status, reason = state["refusal"]
                self._refusals.note(scope["path"], status, reason, state["request_id"])
