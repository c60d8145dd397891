"""The worker list of SGLang's router, so that slime can use one server as its own router."""

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from rollout.errors import InvalidInput
from rollout.server.http import Json, read_body
from rollout.server.schemas import takes

router = APIRouter(tags=["router"])

WORKER_ID = "0"


class WorkerBody(Struct):
    url: str
    worker_type: str = "regular"


@router.get("/workers")
async def list_workers(request: Request) -> Response:
    url = request.app.state.worker_url or str(request.base_url).rstrip("/")
    return Json({"workers": [{"id": WORKER_ID, "url": url, "worker_type": "regular"}], "total": 1})


@router.post("/workers", openapi_extra=takes(WorkerBody))
async def add_worker(request: Request) -> Response:
    body = await read_body(request, WorkerBody)
    known = request.app.state.worker_url
    if body.worker_type != "regular":
        raise InvalidInput("worker_type: prefill and decode workers are not supported")
    if known not in (None, body.url):
        raise InvalidInput(
            f"url: this server routes only to itself, and is registered as {known!r}; "
            "put sglang_router in front of several servers"
        )
    request.app.state.worker_url = body.url
    return Json({"status": "accepted", "worker_id": WORKER_ID, "url": body.url})


@router.delete("/workers/{worker_id:path}")
async def remove_worker(request: Request, worker_id: str) -> Response:
    if worker_id not in (WORKER_ID, request.app.state.worker_url):
        raise InvalidInput(f"there is no worker {worker_id!r}")
    request.app.state.worker_url = None
    return Json({"status": "accepted", "worker_id": WORKER_ID})
