"""Serves the chat page's files from `page/`. They hold nothing private, and need no key."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.types import Scope

_FOLDER = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".LICENSE": "text/plain",
}
_FILES = {"/": _FOLDER / "index.html"} | {
    f"/page/{file.relative_to(_FOLDER).as_posix()}": file
    for file in sorted(_FOLDER.rglob("*"))
    if file.suffix in _TYPES and file.suffix != ".html"
}
# Should markup ever get past the sanitiser, it still can't run or fetch anything.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types dompurify"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-cache",  # or an upgrade would mix old modules with new ones
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # of the hosts in a model's links
}


def is_page_request(scope: Scope) -> bool:
    return scope["method"] == "GET" and scope["path"] in _FILES


async def _page_file(request: Request) -> Response:
    file = _FILES[request.scope["path"]]
    content = file.read_bytes()
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=_TYPES[file.suffix], headers=headers)


router = APIRouter(include_in_schema=False)
for _path in _FILES:
    router.add_api_route(_path, _page_file)
