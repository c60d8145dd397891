"""Our own routes for weights: one call for any source, and transactions."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, msgpack
from msgspec.structs import asdict

from rollout.dialects.wire import Json
from rollout.errors import Conflict, InvalidInput, name_some
from rollout.frontend.frontend import Frontend
from rollout.frontend.updates.options import UpdateOptions, UpdatePolicy
from rollout.protocol.commands import Switched
from rollout.protocol.sampling import Natural
from rollout.protocol.validation import convert
from rollout.protocol.weight_commands import ExportWeights, SharedBucket
from rollout.server.http import Ready, read_body, read_fields, success
from rollout.server.schemas import takes
from rollout.server.weights import sources

router = APIRouter(tags=["weights"])

PRIVATE_TRANSFER = (
    "weights cannot come over vLLM's own communicator, as pickled handles or as its patches. Send "
    "a folder as weight_dir, load an adapter from a folder, or use trainer_bridge"
)
_SOURCE_FIELDS = {*sources.DiskBody.__struct_fields__, *sources.BroadcastBody.__struct_fields__}


class BeginBody(Struct):
    selector: str = "all"
    base_checksum: str | None = None  # of the weights that its deltas apply to


class ExportBody(Struct):
    first: Natural = 0  # among the tensors
    size: Annotated[int, Meta(ge=1, le=2**30)] = 2**26


class EndBody(Struct):
    check_only: bool = False


def update_reply(frontend: Frontend, switched: Switched | None) -> dict[str, Any]:
    message = "the new weights are serving" if switched else "staged; the old weights are serving"
    outcome = switched or Switched(frontend.engine.status.weight_version, 0, 0.0)
    return {"success": True, "message": message} | asdict(outcome)


def _policy(fields: dict[str, Any], others: set[str], strict: bool = True) -> UpdatePolicy:
    # A misspelt `checksum` or `in_flight` must not pass for a default.
    if unknown := sorted(fields.keys() - others - set(UpdateOptions.__struct_fields__)):
        raise InvalidInput(f"unknown fields: {name_some(unknown)}")
    return UpdatePolicy(**asdict(convert(fields, UpdateOptions, strict=strict)))


def _respelt(fields: dict[str, Any]) -> dict[str, Any]:
    """vLLM's clients name a folder `weight_dir`, and expect the requests in flight to go on."""
    if fields.keys() == {"update_info"}:
        fields = convert(fields["update_info"], dict[str, Any], "update_info")
        if "weight_dir" not in fields:
            raise InvalidInput(f"update_info: {PRIVATE_TRANSFER}")
    if "weight_dir" not in fields or "model_path" in fields:
        return fields
    return {"model_path": fields.pop("weight_dir"), "in_flight": "recompute"} | fields


def _refuse_query(request: Request) -> None:
    if misplaced := sorted(request.query_params.keys() - {"transaction_id"}):
        raise InvalidInput(f"{name_some(misplaced)} must be in the JSON body, not in the query")


@router.post(
    "/update_weights",
    openapi_extra=takes((sources.DiskBody, sources.BroadcastBody), UpdateOptions, upload=True),
)
async def update_weights(request: Request, frontend: Ready) -> Response:
    if sources.is_upload(request):
        async with sources.uploaded_bucket(request, frontend, is_sglang_bucket=False) as bucket:
            bucket.policy = _policy(dict(request.query_params), {"transaction_id"}, strict=False)
        return Json(update_reply(frontend, bucket.switched))

    async with frontend.updates.bucket(token=sources.transaction_of(request)) as bucket:
        fields = _respelt(await read_fields(request))
        sources.refuse_pickle(fields)
        if "names" in fields:
            sources.read_broadcast(fields, bucket)
        if len(fields.keys() & {"names", "model_path", "buffers"}) != 1:
            raise InvalidInput(
                "give one source: model_path or weight_dir; names, dtypes and shapes; buffers; "
                "or safetensors bytes as application/octet-stream"
            )
        if "buffers" in fields:
            bucket.source = convert(fields, SharedBucket)
            fields = {k: v for k, v in fields.items() if k not in SharedBucket.__struct_fields__}
        if "model_path" in fields:
            await sources.read_disk(fields, frontend, bucket)
        _refuse_query(request)
        bucket.policy = _policy(fields, _SOURCE_FIELDS)
    return Json(update_reply(frontend, bucket.switched))


@router.post("/begin_weight_update", openapi_extra=takes(BeginBody))
async def begin_weight_update(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, BeginBody)
    if body.selector not in ("all", "target"):
        raise InvalidInput("selector: there is one model to update; use all")
    base = body.base_checksum
    if base is not None and (held := (await frontend.checksum())[0]) != base.lower():
        raise Conflict(f"base_checksum: the weights have checksum {held}, not {base!r}")
    return success("an update is open", transaction_id=frontend.updates.begin(base is not None))


@router.post("/export_weights", openapi_extra=takes(ExportBody))
async def export_weights(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, ExportBody)
    async with frontend.updates.live_weights:
        pieces = await frontend.engine.call(ExportWeights(body.first, body.size))
    return Response(msgpack.encode(pieces), media_type="application/vnd.msgpack")


@router.post("/end_weight_update", openapi_extra=takes(UpdateOptions, EndBody))
async def end_weight_update(request: Request, frontend: Ready) -> Response:
    async with frontend.updates.ending(sources.transaction_of(request)):
        fields = await read_fields(request)
        _refuse_query(request)
        check_only = convert(fields, EndBody).check_only
        policy = _policy(fields, {"check_only"})
        switched = await frontend.updates.end(policy, check_only, "in_flight" in fields)
    return Json(update_reply(frontend, switched))


@router.post("/abort_weight_update")
async def abort_weight_update(request: Request, frontend: Ready) -> Response:
    was_open = frontend.updates.abort(sources.transaction_of(request))
    return success("the update is dropped" if was_open else "no update was open")
