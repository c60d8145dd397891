"""Routes for LoRA adapters."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from rollout.checkpoint.peft import PeftConfig, read_peft, scaling_of
from rollout.dialects.wire import Json
from rollout.errors import InvalidInput, RolloutError
from rollout.frontend.frontend import Frontend
from rollout.frontend.updates.options import BucketCall, Label
from rollout.protocol.validation import convert
from rollout.protocol.weight_commands import Broadcast, Files
from rollout.server.http import Ready, read_body, read_fields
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


class BroadcastOptions(LoadOptions, kw_only=True):
    config_dict: dict[str, Any]
    added_tokens_config: dict[str, Any] | None = None
    upsert: bool = True  # a name that is loaded again is replaced in either case


def _loaded(frontend: Frontend) -> Response:
    return Json({"success": True, "error_message": "", "loaded_adapters": frontend.adapters.names})


def _require_support(frontend: Frontend) -> None:
    if frontend.model.spec.uses_transformers:
        raise InvalidInput(f"LoRA is not supported for {frontend.model.spec.model_type}")


async def _load(
    frontend: Frontend, body: LoadOptions, source: Files | Broadcast, config: PeftConfig
) -> Response:
    _require_support(frontend)
    if isinstance(source, Files) and source.is_private and frontend.settings.nnodes > 1:
        raise InvalidInput("on several nodes, an adapter must come from a path that all can read")
    adapters = frontend.adapters
    new = await adapters.load(
        body.lora_name,
        source,
        config,
        pinned=body.pinned,
        weight_version=body.weight_version,
        checksum=body.checksum,
    )
    try:
        adapters.put(body.lora_name, new, frontend.updates.staged_adapters())
    except RolloutError:
        adapters.discard({body.lora_name: new})
        raise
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


@router.post(
    "/load_lora_adapter_from_distributed",
    openapi_extra=takes(sources.BroadcastBody, BroadcastOptions),
)
async def load_lora_adapter_from_distributed(request: Request, frontend: Ready) -> Response:
    fields = await read_fields(request)
    bucket = BucketCall()
    try:
        source = sources.read_broadcast(fields, bucket)
        _require_support(frontend)
        body = convert(fields, BroadcastOptions)
        if body.added_tokens_config:
            raise InvalidInput("added_tokens_config is not supported")
        config = scaling_of(body.config_dict, dict(zip(source.names, source.shapes, strict=True)))
    except InvalidInput:
        await frontend.updates.unblock_sender(bucket.group or "", bucket.source)
        raise
    return await _load(frontend, body, source, config)


@router.post("/unload_lora_adapter", openapi_extra=takes(NameBody))
async def unload_lora_adapter(request: Request, frontend: Ready) -> Response:
    name = (await read_body(request, NameBody)).lora_name
    frontend.adapters.put(name, None, frontend.updates.staged_adapters())
    return _loaded(frontend)
