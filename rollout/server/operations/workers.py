"""The worker list of SGLang's router, so that a trainer can use one server as its own router."""

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from rollout.dialects.wire import Json
from rollout.errors import InvalidInput
from rollout.protocol.validation import convert
from rollout.server.http import read_fields
from rollout.server.schemas import takes

router = APIRouter(tags=["router"])

WORKER_ID = "0"


class WorkerBody(Struct):
    url: str
    worker_type: str = "regular"


def _own_url(request: Request) -> str:
    return request.app.state.worker_url or str(request.base_url).rstrip("/")


async def _register(request: Request) -> str:
    body = convert(dict(request.query_params) | await read_fields(request), WorkerBody)
    known = request.app.state.worker_url
    if body.worker_type != "regular":
        raise InvalidInput("worker_type: prefill and decode workers are not supported")
    if known not in (None, body.url):
        raise InvalidInput(
            f"url: this server routes only to itself, and is registered as {known!r}; "
            "put a router in front of several servers"
        )
    request.app.state.worker_url = body.url
    return body.url


@router.get("/workers")
async def workers(request: Request) -> Response:
    worker = {"id": WORKER_ID, "url": _own_url(request), "worker_type": "regular"}
    return Json({"workers": [worker], "total": 1})


@router.get("/list_workers")
async def list_workers(request: Request) -> Response:
    return Json({"urls": [_own_url(request)]})


@router.post("/workers", openapi_extra=takes(WorkerBody))
@router.post("/add_worker", include_in_schema=False)
async def add_worker(request: Request) -> Response:
    return Json({"status": "accepted", "worker_id": WORKER_ID, "url": await _register(request)})


@router.delete("/workers/{worker_id:path}")
async def remove_worker(request: Request, worker_id: str) -> Response:
    if worker_id not in (WORKER_ID, request.app.state.worker_url):
        raise InvalidInput(f"there is no worker {worker_id!r}")
    request.app.state.worker_url = None
    return Json({"status": "accepted", "worker_id": WORKER_ID})


@router.post("/remove_worker", include_in_schema=False)
async def remove_worker_by_url(request: Request) -> Response:
    return await remove_worker(request, request.query_params.get("url", ""))
