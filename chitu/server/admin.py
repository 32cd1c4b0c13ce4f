"""What operators can tell a running server to do."""

from fastapi import APIRouter, Request

from chitu.server.incoming import ready_client

router = APIRouter()


@router.post("/flush_cache")
async def flush_cache(request: Request) -> dict[str, str]:
    """Empties this key's prefix cache, for every request that is sent after this one."""
    ready_client(request).engine.flush(request.state.owner)
    return {"status": "ok"}
