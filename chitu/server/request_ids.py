"""Names each request, so that a client's logs and ours can be matched."""

import re
import uuid
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADER = "x-request-id"

_FIT_FOR_A_LOG = re.compile(r"[!-~]{1,128}")


def new_request_id() -> str:
    return f"req_{uuid.uuid4().hex}"


class RequestIds:
    """Sets `request.state.request_id` to the caller's id or a new one, and echoes it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        given = request.headers.get(HEADER, "")
        name = given if _FIT_FOR_A_LOG.fullmatch(given) else new_request_id()
        request.state.request_id = name

        def send_with_id(message: Message) -> Awaitable[None]:  # not a coroutine: tokens pass here
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (HEADER.encode(), name.encode())]
            return send(message)

        await self._app(scope, receive, send_with_id)
