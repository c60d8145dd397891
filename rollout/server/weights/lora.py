"""Routes for LoRA adapters."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from rollout.checkpoint.peft import PeftConfig, read_peft
from rollout.errors import InvalidInput
from rollout.frontend.frontend import Frontend
from rollout.frontend.updates import Label
from rollout.protocol.validation import convert
from rollout.protocol.weight_commands import Files
from rollout.server.http import Json, Ready, read_body
from rollout.server.schemas import takes
from rollout.server.weights import sources

router = APIRouter(tags=["LoRA"])


class NameBody(Struct, kw_only=True):
    lora_name: Annotated[str, Meta(min_length=1, max_length=256)]


class LoadOptions(NameBody, kw_only=True):
    pinned: bool = False
    weight_version: Label | None = None  # for its tokens, in place of the base's
    checksum: str | None = None


class LoadBody(LoadOptions, kw_only=True):
    lora_path: str


def _loaded(frontend: Frontend) -> Response:
    return Json({"success": True, "error_message": "", "loaded_adapters": frontend.adapters.names})


async def _load(
    frontend: Frontend, body: LoadOptions, files: Files, config: PeftConfig
) -> Response:
    if frontend.model.spec.uses_transformers:
        raise InvalidInput(f"LoRA is not supported for {frontend.model.spec.model_type}")
    if files.is_private and frontend.settings.nnodes > 1:
        raise InvalidInput("on several nodes, an adapter must come from a path that all can read")
    await frontend.adapters.load(
        body.lora_name,
        files,
        config,
        pinned=body.pinned,
        weight_version=body.weight_version,
        checksum=body.checksum,
    )
    return _loaded(frontend)


@router.post("/load_lora_adapter", openapi_extra=takes(LoadBody))
async def load_lora_adapter(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, LoadBody)
    return await _load(frontend, body, *await asyncio.to_thread(read_peft, body.lora_path))


@router.post("/load_lora_adapter_from_tensors", openapi_extra=takes(upload=True))
async def load_lora_adapter_from_tensors(request: Request, frontend: Ready) -> Response:
    with sources.upload_file(frontend) as file:
        files = await sources.save_upload(request, file, frontend)
        query = dict(request.query_params)
        body = convert(query, LoadOptions, strict=False)
        config = convert(query, PeftConfig, strict=False)
        return await _load(frontend, body, files, config)


@router.post("/unload_lora_adapter", openapi_extra=takes(NameBody))
async def unload_lora_adapter(request: Request, frontend: Ready) -> Response:
    frontend.adapters.unload((await read_body(request, NameBody)).lora_name)
    return _loaded(frontend)
