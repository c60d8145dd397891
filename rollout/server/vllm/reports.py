"""What vLLM's clients ask about a server."""

from typing import Any

from fastapi import APIRouter, Response

from rollout.dialects.wire import Json
from rollout.frontend.frontend import Frontend
from rollout.protocol.constants import VERSION
from rollout.protocol.settings import LARGEST
from rollout.server.http import Ready, refuse_routes

router = APIRouter(tags=["information, as vLLM spells it"])

SPOKEN_VERSION = "0.35.0"  # of vLLM, by which clients decide what they may ask for


def vllm_config(frontend: Frontend) -> dict[str, Any]:
    """The part of vLLM's configuration that trainers read."""
    settings, spec = frontend.settings, frontend.model.spec
    adapters = {"max_lora_rank": LARGEST, "max_loras": settings.max_loaded_loras}
    return {
        "model_config": {
            "dtype": f"torch.{spec.dtype}",
            "max_model_len": spec.context_length,
            "logprobs_mode": settings.logprobs_mode,
            "return_sampling_mask": settings.return_sampling_mask,
        },
        # Our replicas are behind one door, so a call reaches all of them.
        "parallel_config": {"tensor_parallel_size": settings.tp_size, "data_parallel_size": 1},
        "lora_config": None if spec.uses_transformers else adapters,
        "weight_transfer_config": None,
    }


@router.get("/version")
async def version() -> Response:
    return Json({"version": SPOKEN_VERSION, "rollout": VERSION})


@router.get("/get_world_size")
async def get_world_size(frontend: Ready) -> Response:
    return Json({"world_size": frontend.settings.tp_size * frontend.settings.dp_size})


@router.get("/weight_info")
async def weight_info(frontend: Ready) -> Response:
    return Json({"weight_version": frontend.engine.status.weight_version})


@router.get("/is_paused")
async def is_paused(frontend: Ready) -> Response:
    return Json({"is_paused": bool(frontend.engine.status.paused_since)})


@router.get("/is_sleeping")
async def is_sleeping(frontend: Ready) -> Response:
    return Json({"is_sleeping": bool(frontend.engine.status.released)})


@router.post("/finish_session", include_in_schema=False)
async def finish_session() -> Response:
    """SkyRL tells its router that a session's requests need no longer go to one server."""
    return Json({"status": "ok"})


refuse_routes(
    router,
    {
        "/v1/chat/completions/render": "send images as content_parts, or in a chat",
        "/skyrl/v1/generate": "routed experts come from /generate",
    },
)
