"""vLLM's control routes, as spellings of our pauses, releases and transactions."""

from typing import Any, Literal, TypeVar, get_args

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from rollout.dialects.wire import Json
from rollout.errors import InvalidInput
from rollout.frontend.frontend import Frontend
from rollout.frontend.updates.options import Label, UpdatePolicy
from rollout.protocol.messages import MemoryTag
from rollout.protocol.validation import convert
from rollout.server.http import Ready, read_body, read_fields, refuse_routes, success
from rollout.server.schemas import takes
from rollout.server.weights import lora
from rollout.server.weights.transactions import PRIVATE_TRANSFER, update_reply

router = APIRouter(tags=["control, as vLLM spells it"])

Mode = Literal["abort", "wait", "keep"]
Query = TypeVar("Query", bound=Struct)


class PauseQuery(Struct, forbid_unknown_fields=True):
    mode: Mode = "abort"
    clear_cache: bool = True


class SleepQuery(Struct):
    level: Literal[0, 1, 2] = 1  # 0 only pauses. 2 may drop the weights, which we keep.
    mode: Mode = "abort"


class ResetQuery(Struct):
    reset_running_requests: bool = False


class FinishBody(Struct, forbid_unknown_fields=True):
    weight_version: Label | None = None


class RpcBody(Struct):
    method: str


class AbortIdsBody(Struct):
    request_ids: list[str] = []  # none is all


async def _query(request: Request, kind: type[Query]) -> Query:
    """SkyRL puts some of these in the body."""
    return convert(dict(request.query_params) | await read_fields(request), kind, strict=False)


async def _pause(frontend: Frontend, mode: Mode, frees_kv: bool) -> None:
    if mode == "abort":
        await frontend.updates.pause("abort")
    else:
        async with frontend.holding_new_calls(until_idle=mode == "wait"):
            await frontend.updates.pause("retract" if frees_kv else "in_place")
    if frees_kv:
        await frontend.flush()


@router.post("/pause")
async def pause(request: Request, frontend: Ready) -> Response:
    query = await _query(request, PauseQuery)
    await _pause(frontend, query.mode, query.clear_cache)
    return Json({"status": "paused"})


@router.post("/resume")
async def resume(frontend: Ready) -> Response:
    await frontend.updates.unpause()
    return Json({"status": "resumed"})


@router.post("/abort_requests", openapi_extra=takes(AbortIdsBody))
async def abort_requests(request: Request, frontend: Ready) -> Response:
    names: list[Any] = (await read_body(request, AbortIdsBody)).request_ids
    for name in names or [None]:
        await frontend.abort(name)
    return Json({"status": "aborted"})


@router.post("/sleep")
async def sleep(request: Request, frontend: Ready) -> Response:
    query = await _query(request, SleepQuery)
    await _pause(frontend, query.mode, frees_kv=query.level > 0)
    if query.level:
        await frontend.release(list(get_args(MemoryTag)))
    return Json({"status": "sleeping", "level": query.level})


@router.post("/wake_up")
async def wake_up(request: Request, frontend: Ready) -> Response:
    given: Any = request.query_params.getlist("tags") or ["weights", "kv_cache"]
    tags = convert([tag for tag in given if tag != "scheduling"], list[MemoryTag], "tags")
    await frontend.restore([*tags, "cuda_graph"])
    if is_awake := not frontend.engine.status.released:
        await frontend.updates.unpause()
    return Json({"status": "awake" if is_awake else "sleeping"})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request, frontend: Ready) -> Response:
    """As in vLLM, it does not succeed while requests hold KV, unless they may be recomputed."""
    if (await _query(request, ResetQuery)).reset_running_requests:
        was_paused = frontend.engine.status.paused_since
        await _pause(frontend, "keep", frees_kv=True)
        if not was_paused:
            await frontend.updates.unpause()
        return Json({"success": True})
    try:
        await frontend.flush()
    except InvalidInput as error:
        return Json({"success": False, "message": str(error)})
    return Json({"success": True})


@router.post("/start_weight_update")
async def start_weight_update(frontend: Ready) -> Response:
    return success("an update is open", transaction_id=frontend.updates.begin())


async def _finish(frontend: Frontend, fields: dict[str, Any]) -> Response:
    async with frontend.updates.ending(None):
        version = convert(fields, FinishBody).weight_version
        policy = UpdatePolicy(weight_version=version, in_flight="recompute")
        switched = await frontend.updates.end(policy, check_only=False, names_in_flight=True)
    return Json(update_reply(frontend, switched))


@router.post("/finish_weight_update", openapi_extra=takes(FinishBody))
async def finish_weight_update(request: Request, frontend: Ready) -> Response:
    return await _finish(frontend, await read_fields(request))


@router.post("/collective_rpc", include_in_schema=False)
async def collective_rpc(request: Request, frontend: Ready) -> Response:
    """SkyRL opens and ends an update this way. No method of a worker is ever called."""
    match (await read_body(request, RpcBody)).method:
        case "skyrl_start_weight_update":
            return await start_weight_update(frontend)
        case "skyrl_finish_weight_update":
            return await _finish(frontend, {})
        case method:
            raise InvalidInput(f"the method {method[:80]!r} is not supported. {PRIVATE_TRANSFER}")


for _route in ("/v1/load_lora_adapter", "/skyrl/v1/load_lora_adapter"):
    router.post(_route, include_in_schema=False)(lora.load_lora_adapter)
router.post("/v1/unload_lora_adapter", include_in_schema=False)(lora.unload_lora_adapter)

_TRANSFERS = ("/init_weight_transfer_engine", "/init_broadcaster", "/fetch_weights")
refuse_routes(router, dict.fromkeys(_TRANSFERS, PRIVATE_TRANSFER))
refuse_routes(router, {"/awex/{name:path}": "use AReaL's updates by broadcast or from disk"})
