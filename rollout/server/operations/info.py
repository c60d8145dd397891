"""Routes that only report: health, settings, load and metrics."""

import time
from collections.abc import Iterator

from fastapi import APIRouter, Response
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rollout.frontend.frontend import Frontend
from rollout.protocol.constants import PAGE_SIZE, VERSION
from rollout.server.http import Json, Ready

router = APIRouter(tags=["information"])
probes = APIRouter(tags=["information"])  # for load balancers and scrapers, which hold no key

# What clients read from SGLang to learn a server's layout.
_LAYOUT = {
    **dict.fromkeys(("pp_size", "ep_size", "moe_dp_size"), 1),
    "disaggregation_mode": "null",
    "encoder_only": False,
    "page_size": PAGE_SIZE,
}


def _served_name(frontend: Frontend) -> str:
    return frontend.settings.served_model_name or frontend.settings.model_path


def _load(frontend: Frontend) -> dict[str, int | float]:
    status, accepted = frontend.engine.status, len(frontend.requests)
    running = min(status.running, accepted)  # the status may be a step old
    return {
        "num_reqs": accepted,
        "num_running_reqs": running,
        "num_waiting_reqs": accepted - running,
        "num_used_tokens": status.pages.in_use * PAGE_SIZE,
        "max_total_num_tokens": frontend.pool_tokens,
        "token_usage": status.pages.in_use / status.pages.total,
    }


@probes.get("/health")
@probes.get("/health_generate")
async def health(frontend: Ready) -> Response:
    frontend.require_serving()
    return Response()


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
            "token_limit": frontend.builder.limit,
            "vocab_size": spec.vocab_size,
            "eos_token_ids": spec.eos_token_id,
        }
    )


@router.get("/server_info")
@router.get("/get_server_info", include_in_schema=False)
async def server_info(frontend: Ready) -> Response:
    status, spec, load = frontend.engine.status, frontend.model.spec, _load(frontend)
    state = "released" if status.released else "paused" if status.paused_since else "serving"
    resolved = {
        "model_path": frontend.updates.model_path,
        "served_model_name": _served_name(frontend),
        "num_gpus": frontend.settings.tp_size * frontend.settings.dp_size,
        "task": spec.task,
        "dtype": spec.dtype,
        "context_length": spec.context_length,
        "device": frontend.started.device,
        "gpus": frontend.started.gpus,
        "kernels": frontend.started.kernels,
        "chunked_prefill_size": frontend.started.token_budget,
        "max_update_bytes": frontend.started.update_bytes,
    }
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


@router.get("/v1/models")
async def models(frontend: Ready) -> Response:
    model = {
        "id": _served_name(frontend),
        "object": "model",
        "created": int(time.time()),
        "owned_by": "rollout",
        "root": frontend.updates.model_path,
        "max_model_len": frontend.model.spec.context_length,
    }
    return Json({"object": "list", "data": [model]})


@router.get("/v1/loads")
async def loads(frontend: Ready) -> Response:
    return Json({"timestamp": time.time(), "loads": [{"dp_rank": 0} | _load(frontend)]})


class _Metrics:
    def __init__(self, frontend: Frontend) -> None:
        self._load, self._status = _load(frontend), frontend.engine.status

    def collect(self) -> Iterator[Metric]:
        # No labels: AReaL 0.3 takes a line's second space-separated field for the value.
        load, status, totals = self._load, self._status, self._status.totals
        gauges = (
            ("sglang:num_running_reqs", "Requests in the batch", load["num_running_reqs"]),
            ("sglang:num_queue_reqs", "Requests queued or held", load["num_waiting_reqs"]),
            ("sglang:num_used_tokens", "KV tokens in use", load["num_used_tokens"]),
            ("sglang:token_usage", "Share of the KV pool in use", load["token_usage"]),
            ("rollout:paused", "1 during a pause", status.paused_since is not None),
        )
        counters = (
            ("sglang:generation_tokens", "Tokens sampled", totals.output_tokens),
            ("sglang:cached_tokens", "Prompt tokens found in the cache", totals.cached_tokens),
            ("rollout:computed_tokens", "Tokens run through the model", totals.computed_tokens),
            ("rollout:preemptions", "Sequences that gave up their KV", totals.preemptions),
            ("rollout:drafted_tokens", "Tokens guessed ahead", totals.drafted_tokens),
            ("rollout:accepted_tokens", "Guesses that were right", totals.accepted_tokens),
            ("rollout:weight_switches", "Weight updates that went live", totals.switches),
        )
        yield from (GaugeMetricFamily(*gauge) for gauge in gauges)
        yield from (CounterMetricFamily(*counter) for counter in counters)


@probes.get("/metrics")
async def metrics(frontend: Ready) -> Response:
    text = generate_latest(_Metrics(frontend)) + generate_latest(frontend.activity.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
