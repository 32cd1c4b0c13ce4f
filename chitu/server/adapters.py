"""vLLM's routes that load and unload LoRA adapters while the server runs."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from chitu.checkpoint.adapter import CONFIG, WEIGHTS, open_adapter
from chitu.errors import ChituError
from chitu.frontend.errors import RequestError, checked
from chitu.protocol.messages import Adapter
from chitu.server.body import openapi_body
from chitu.server.serving import parsed_body, ready_models
from chitu.utils.paths import expand_home

router = APIRouter(default_response_class=PlainTextResponse)

_ONE_LINE = r"^[^\x00-\x1f]*$(?!\n)"  # `$` alone lets a last newline through


class _Unload(Struct, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256, pattern=_ONE_LINE)]


class _Load(_Unload, kw_only=True):
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False
    base_model_name: str | None = None


@router.post("/v1/load_lora_adapter", openapi_extra=openapi_body(_Load))
async def load_adapter(request: Request) -> str:
    folders, models = _folders(request), ready_models(request)
    async with parsed_body(request, partial(checked, kind=_Load)) as (args, _):
        base = args.base_model_name or next(iter(folders))
    if base not in folders:
        raise RequestError(f"Adapters can be loaded for {', '.join(folders)}.", "base_model_name")
    adapter = await asyncio.to_thread(_open_within, folders[base], args.lora_path)
    client = models.targets[base].client
    await models.add_adapter(args.lora_name, client, adapter, replace=args.load_inplace)
    return f"Loaded the adapter {args.lora_name}."


@router.post("/v1/unload_lora_adapter", openapi_extra=openapi_body(_Unload))
async def unload_adapter(request: Request) -> str:
    _folders(request)
    async with parsed_body(request, partial(checked, kind=_Unload)) as (args, _):
        ready_models(request).remove_adapter(args.lora_name)
    return f"Unloaded the adapter {args.lora_name}."


def _folders(request: Request) -> dict[str, str]:
    """Each model's serve.lora_dir, if the caller may change what all other callers get."""
    specs = ready_models(request).specs
    folders = {spec.name: folder for spec in specs if (folder := spec.config.serve.lora_dir)}
    if not folders:
        raise HTTPException(
            403,
            "Adapters can be loaded only from a folder that serve.lora_dir names, "
            "and not through a cluster's router.",
        )
    if not request.state.is_admin:
        raise HTTPException(403, "It takes a key that has `admin: true` in serve.api_keys.")
    return folders


def _open_within(folder: str, path: str) -> Adapter:
    """The refusal is the same whether or not a path outside the folder exists."""
    root = expand_home(folder).resolve()
    try:
        found = (root / path).resolve()
        files = [(found / name).resolve() for name in (CONFIG, WEIGHTS)]
        is_inside = all(each.is_relative_to(root) for each in (found, *files)) and found.is_dir()
    except (OSError, ValueError, RuntimeError):  # too long, a NUL, or a loop of links
        is_inside = False
    if not is_inside:
        raise RequestError("It is no folder within serve.lora_dir.", "lora_path")
    try:
        return open_adapter(str(found)).adapter
    except (ChituError, OSError) as error:
        raise RequestError(str(error), "lora_path") from None
