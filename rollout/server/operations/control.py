"""Routes that stop, hold and free: interrupts, pauses, the cache and memory."""

from typing import Annotated, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Meta, Struct

from rollout.dialects.wire import Json
from rollout.protocol.messages import MemoryTag, PauseMode
from rollout.protocol.validation import convert
from rollout.server.http import Ready, read_body
from rollout.server.schemas import takes

router = APIRouter(tags=["control"])


class InterruptBody(Struct, forbid_unknown_fields=True):
    pause: bool = False


class AbortBody(Struct):
    rid: str = ""
    abort_all: bool = False
    prefix: bool = False  # all ids that begin with `rid`


class PauseBody(Struct):
    mode: PauseMode = "abort"


class ContinueBody(Struct):
    partial: bool = False  # the pause's buckets are meant to leave some tensors as they are


class FlushQuery(Struct):
    timeout: Annotated[float, Meta(ge=0, le=1e6)] = 0.0


class MemoryBody(Struct):
    tags: list[MemoryTag] = []  # none is all


@router.post("/interrupt", openapi_extra=takes(InterruptBody))
async def interrupt(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, InterruptBody)
    return Json({"num_interrupted_requests": await frontend.interrupt(body.pause)})


@router.post("/abort_request", openapi_extra=takes(AbortBody))
async def abort_request(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, AbortBody)
    await frontend.abort(None if body.abort_all else body.rid, body.prefix)
    return Response()


@router.post("/pause_generation", openapi_extra=takes(PauseBody))
async def pause_generation(request: Request, frontend: Ready) -> Response:
    await frontend.updates.pause((await read_body(request, PauseBody)).mode)
    return Json({"message": "generation is paused", "status": "ok"})


@router.post("/continue_generation", openapi_extra=takes(ContinueBody))
async def continue_generation(request: Request, frontend: Ready) -> Response:
    await frontend.updates.unpause((await read_body(request, ContinueBody)).partial)
    return Json({"message": "generation continues", "status": "ok"})


@router.post("/flush_cache")
@router.get("/flush_cache", include_in_schema=False)
async def flush_cache(request: Request, frontend: Ready) -> Response:
    await frontend.flush(convert(dict(request.query_params), FlushQuery, strict=False).timeout)
    return PlainTextResponse("The cache is empty.\n")


async def _tags(request: Request) -> list[MemoryTag]:
    return (await read_body(request, MemoryBody)).tags or list(get_args(MemoryTag))


@router.post("/release_memory_occupation", openapi_extra=takes(MemoryBody))
async def release_memory_occupation(request: Request, frontend: Ready) -> Response:
    await frontend.release(await _tags(request))
    return Json(None)


@router.post("/resume_memory_occupation", openapi_extra=takes(MemoryBody))
async def resume_memory_occupation(request: Request, frontend: Ready) -> Response:
    await frontend.restore(await _tags(request))
    return Json(None)
