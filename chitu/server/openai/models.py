"""/v1/models"""

from typing import Any

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException

from chitu.server.incoming import ready_client

router = APIRouter()


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [_model(request)]}


@router.get("/v1/models/{name:path}")  # a Hub id has a slash
async def retrieve_model(name: str, request: Request) -> dict[str, Any]:
    model = _model(request)
    if name != model["id"]:
        raise HTTPException(404, f"The only model here is {model['id']}.")
    return model


def _model(request: Request) -> dict[str, Any]:
    client = ready_client(request)
    return {
        "id": client.model,
        "object": "model",
        "created": request.app.state.created,
        "owned_by": "chitu",
        "max_model_len": client.ready.max_seq_len,
    }
