"""SGLang's routes for weights: spellings of the same transactions, with SGLang's defaults."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from rollout.dialects.wire import Json
from rollout.errors import InvalidInput, name_some
from rollout.frontend.frontend import Frontend
from rollout.frontend.updates.options import BucketCall, Label, UpdatePolicy
from rollout.protocol import weight_commands
from rollout.protocol.settings import Count
from rollout.protocol.validation import convert, refuse_fields
from rollout.server.http import Ready, read_body, read_fields, refuse_routes, success
from rollout.server.schemas import takes
from rollout.server.weights import sources
from rollout.server.weights.transactions import update_reply

router = APIRouter(tags=["weights, as SGLang spells them"])


class SglangOptions(Struct):
    weight_version: Label | None = None
    abort_all_requests: bool = False
    allow_interrupt: bool = False
    flush_cache: bool = True
    checksum: str | None = None
    partial: bool = False  # the tensors that are not sent are meant to stay as they are
    selector: Literal["all", "target"] = "all"  # there is no draft model


class JoinBody(Struct):
    master_address: Annotated[str, Meta(min_length=1)]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Count
    world_size: Count
    group_name: str = sources.DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"


class LeaveBody(Struct):
    group_name: str = sources.DEFAULT_GROUP


class VersionBody(Struct):
    new_version: Label
    abort_all_requests: bool = True


class ReadBody(Struct):
    name: str
    truncate_size: Count = 100


def _policy(fields: dict[str, Any], strict: bool = True) -> UpdatePolicy:
    refuse_fields(fields, ("is_async", "manifest", "in_flight", "default_lora"))
    options = convert(fields, SglangOptions, strict=strict)
    return UpdatePolicy(
        weight_version=options.weight_version,
        in_flight="abort" if options.abort_all_requests or options.allow_interrupt else "wait",
        partial=options.partial,
        checksum=options.checksum,
        frozen="recompute" if options.flush_cache else "keep",
        interrupted_as="length" if options.allow_interrupt else "abort",
    )


def _reply(frontend: Frontend, bucket: BucketCall) -> Response:
    reply = update_reply(frontend, bucket.switched)
    if bucket.missing and not bucket.switched:
        reply["message"] += f" until {name_some(bucket.missing)} have come"
    return Json(reply | {"num_paused_requests": reply["num_interrupted_requests"]})


@router.post("/update_weights_from_disk", openapi_extra=takes(sources.DiskBody, SglangOptions))
async def update_weights_from_disk(request: Request, frontend: Ready) -> Response:
    async with frontend.updates.bucket(token=sources.transaction_of(request)) as bucket:
        fields = await read_fields(request)
        bucket.policy = _policy(fields)
        await sources.read_disk(fields, frontend, bucket)
    return _reply(frontend, bucket)


@router.post("/update_weights_from_tensor", openapi_extra=takes(upload=True))
async def update_weights_from_tensor(request: Request, frontend: Ready) -> Response:
    async with sources.uploaded_bucket(request, frontend, is_sglang_bucket=True) as bucket:
        bucket.policy = _policy(dict(request.query_params), strict=False)
    return _reply(frontend, bucket)


@router.post(
    "/update_weights_from_distributed", openapi_extra=takes(sources.BroadcastBody, SglangOptions)
)
async def update_weights_from_distributed(request: Request, frontend: Ready) -> Response:
    async with frontend.updates.bucket(True, sources.transaction_of(request)) as bucket:
        fields = await read_fields(request)
        sources.read_broadcast(fields, bucket)
        bucket.policy = _policy(fields)
    return _reply(frontend, bucket)


@router.post("/init_weights_update_group", openapi_extra=takes(JoinBody))
async def init_weights_update_group(request: Request, frontend: Ready) -> Response:
    body = convert(await read_fields(request), JoinBody, strict=False)  # the port may be a string
    if (
        body.rank_offset + (ranks := frontend.settings.tp_size * frontend.settings.dp_size)
        > body.world_size
    ):
        raise InvalidInput(f"rank_offset and this server's {ranks} ranks exceed world_size")
    if body.backend == "nccl" and frontend.started.device != "cuda":
        raise InvalidInput("backend: nccl needs a server on a GPU; use gloo")
    address = body.master_address.removeprefix("[").removesuffix("]")
    await frontend.updates.join(
        weight_commands.JoinGroup(
            body.group_name,
            address,
            body.master_port,
            body.rank_offset,
            body.world_size,
            body.backend,
        )
    )
    return success("joined the group")


@router.post("/destroy_weights_update_group", openapi_extra=takes(LeaveBody))
async def destroy_weights_update_group(request: Request, frontend: Ready) -> Response:
    await frontend.engine.call(
        weight_commands.LeaveGroup((await read_body(request, LeaveBody)).group_name)
    )
    return success("left the group")


@router.post("/update_weight_version", openapi_extra=takes(VersionBody))
async def update_weight_version(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, VersionBody)
    await frontend.updates.relabel(body.new_version, body.abort_all_requests)
    return success("the version has its new label", new_version=body.new_version)


@router.post("/get_weights_by_name", openapi_extra=takes(ReadBody))
@router.get("/get_weights_by_name", include_in_schema=False)
async def get_weights_by_name(request: Request, frontend: Ready) -> Response:
    body = convert(dict(request.query_params) | await read_fields(request), ReadBody, strict=False)
    return Json(await frontend.read_weight(body.name, body.truncate_size))


refuse_routes(
    router,
    {
        "/pull_weights": "send whole checkpoints by /update_weights_from_disk, or broadcast them",
        "/post_process_weights": "use /begin_weight_update and /end_weight_update",
        "/update_weights_from_ipc": "use /update_weights_from_distributed, or send safetensors",
        "/plugin_weight_update": "use /update_weights",
    },
)
