"""Each replica's load, in the two forms that routers read."""

import time

from fastapi import APIRouter, Response

from rollout.dialects.wire import Json
from rollout.frontend.frontend import Frontend
from rollout.protocol.constants import PAGE_SIZE
from rollout.server.http import Ready

router = APIRouter(tags=["information"])


def _loads(frontend: Frontend) -> list[dict[str, int | float]]:
    prompts: list[list[int]] = [[] for _ in frontend.engine.each]  # their lengths, oldest first
    for request in frontend.requests:
        prompts[frontend.engine.replica_of(request.key)].append(len(request.prompt))
    loads = []
    for rank, (replica, own) in enumerate(zip(frontend.engine.each, prompts, strict=True)):
        load = frontend.load_of(replica.status, len(own))
        waiting = sum(own[int(load["num_running_reqs"]) :])
        total = replica.status.pages.in_use * PAGE_SIZE + waiting
        loads.append({"dp_rank": rank, "num_total_tokens": total} | load)
    return loads


@router.get("/v1/loads")
async def loads(frontend: Ready) -> Response:
    return Json({"timestamp": time.time(), "loads": _loads(frontend)})


@router.get("/get_load")
async def get_load(frontend: Ready) -> Response:
    names = ("dp_rank", "num_reqs", "num_waiting_reqs")
    return Json(
        [
            {name: load[name] for name in names} | {"num_tokens": load["num_total_tokens"]}
            for load in _loads(frontend)
        ]
    )
