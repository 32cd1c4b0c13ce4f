"""Tools that only their provider can run. Agents offer them unasked, so they are left out."""

import logging
from collections.abc import Iterable

from starlette.requests import Request

logger = logging.getLogger(__name__)

_MAX_LOGGED = 64
_MAX_TYPE = 64  # characters


def log_left_out(request: Request, types: Iterable[str]) -> None:
    """Logs each type of hosted tool the first time that this server leaves it out."""
    state = request.app.state
    if not hasattr(state, "hosted_tools"):
        state.hosted_tools = set()
    seen: set[str] = state.hosted_tools
    for kind in (kind[:_MAX_TYPE] for kind in types):
        if kind not in seen and len(seen) < _MAX_LOGGED:
            seen.add(kind)
            logger.warning("Hosted tools of the type %r can't run here, and are left out.", kind)
