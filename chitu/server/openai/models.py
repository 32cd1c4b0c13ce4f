"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter, Request

from chitu.server.incoming import ready_client

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    client = ready_client(request)
    model = {
        "id": client.model,
        "object": "model",
        "created": request.app.state.created,
        "owned_by": "chitu",
        "max_model_len": client.ready.max_seq_len,
    }
    return {"object": "list", "data": [model]}
