"""Routes that describe the server: its model, settings and state."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec.structs import asdict

from rollout.dialects.chat.reading import style_of
from rollout.dialects.wire import Json
from rollout.frontend.frontend import Frontend
from rollout.protocol.constants import PAGE_SIZE, VERSION
from rollout.server.http import Ready, error_body
from rollout.server.vllm.reports import vllm_config

router = APIRouter(tags=["information"])

# What clients read from SGLang to learn a server's layout.
_LAYOUT = {
    **dict.fromkeys(("pp_size", "ep_size", "moe_dp_size"), 1),
    "disaggregation_mode": "null",
    "encoder_only": False,
    "page_size": PAGE_SIZE,
}


def _served_name(frontend: Frontend) -> str:
    return frontend.settings.served_model_name or frontend.settings.model_path


@router.get("/model_info")
@router.get("/get_model_info", include_in_schema=False)
async def model_info(frontend: Ready) -> Response:
    settings, spec = frontend.settings, frontend.model.spec
    return Json(
        {
            "model_path": frontend.updates.model_path,
            "served_model_name": _served_name(frontend),
            "tokenizer_path": settings.tokenizer_path or settings.model_path,
            "is_generation": spec.task == "generate",
            "preferred_sampling_params": None,
            "weight_version": frontend.engine.status.weight_version,
            "model_type": spec.model_type,
            "architectures": spec.architectures,
            "has_image_understanding": spec.has_vision,
            "has_audio_understanding": False,
            "config_digest": frontend.model.config_digest,
            "computation": spec.computation(),
            "spec": spec,
            "token_limit": frontend.builder.limit,
            "vocab_size": spec.vocab_size,
            "eos_token_ids": spec.eos_token_id,
        }
    )


@router.get("/server_info")
@router.get("/get_server_info", include_in_schema=False)
async def server_info(request: Request, frontend: Ready) -> Response:
    status = frontend.engine.status
    spec = frontend.model.spec
    load = frontend.load()
    state = "released" if status.released else "paused" if status.paused_since else "serving"
    resolved = {
        "model_path": frontend.updates.model_path,
        "served_model_name": _served_name(frontend),
        "num_gpus": frontend.settings.tp_size * frontend.settings.dp_size,
        "task": spec.task,
        "weight_naming": spec.naming,
        "tie_word_embeddings": frontend.started.ties_head,
        "dtype": spec.dtype,
        "context_length": spec.context_length,
        "device": frontend.started.device,
        "gpus": frontend.started.gpus,
        "kernels": frontend.started.kernels,
        "weight_staging": frontend.started.weight_staging,
        "numerics": frontend.started.numerics,
        "chunked_prefill_size": frontend.started.token_budget,
        "max_update_bytes": frontend.started.update_bytes,
    }
    if frontend.vocabulary:
        resolved["chat_style"] = style_of(frontend.settings, frontend.vocabulary)
    if "config_format" in request.query_params:
        resolved["vllm_config"] = vllm_config(frontend)
    if spec.has_recurrent_state:
        resolved["max_mamba_cache_size"] = frontend.started.side_rows
    live = {
        "version": VERSION,
        "server_id": frontend.id,
        "state": "draining" if frontend.is_draining else state,
        "paused_since": status.paused_since,
        "released": status.released,
        "weight_version": status.weight_version,
        "weight_update": frontend.updates.describe(),
        "kv_pages": status.pages,
        "num_held_reqs": status.held,
        "totals": status.totals,
        "internal_states": [load],
    }
    return Json(asdict(frontend.settings) | _LAYOUT | resolved | frontend.limits | live | load)


@router.get("/weights_checksum")
async def weights_checksum(frontend: Ready) -> Response:
    checksum, version = await frontend.checksum()
    about = {
        "dtype": frontend.model.spec.dtype,
        "server_id": frontend.id,
        "adapters": frontend.adapters.names,
        "default_lora": frontend.adapters.default,
    }
    return Json({"checksum": checksum, "weight_version": version} | about)


@router.get("/get_weight_version")
@router.get("/weight_version", include_in_schema=False)
async def get_weight_version(frontend: Ready) -> Response:
    return Json({"weight_version": frontend.engine.status.weight_version})


@router.get("/get_memory_pool_size")
@router.post("/get_memory_pool_size", include_in_schema=False)
async def get_memory_pool_size(frontend: Ready) -> Response:
    return Json(frontend.pool_tokens)


def _model_cards(frontend: Frontend) -> dict[str, dict[str, Any]]:
    """The served model, and its adapters."""
    name = _served_name(frontend)
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "rollout",
        "root": frontend.updates.model_path,
        "max_model_len": frontend.model.spec.context_length,
    }
    adapters = (each for each in frontend.adapters.names if each != name)
    return {name: card} | {each: card | {"id": each, "parent": name} for each in adapters}


@router.get("/v1/models")
async def models(frontend: Ready) -> Response:
    return Json({"object": "list", "data": list(_model_cards(frontend).values())})


@router.get("/v1/models/{name:path}")
async def model(frontend: Ready, name: str) -> Response:
    if card := _model_cards(frontend).get(name):
        return Json(card)
    return Json(error_body(f"there is no model {name!r}", 404), 404)
