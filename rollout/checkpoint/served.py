"""A checkpoint's spec as the settings change it."""

import logging

from msgspec.structs import replace

from rollout.checkpoint import Checkpoint
from rollout.errors import InvalidInput
from rollout.models.tp_sizes import check_tp_size
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.settings import Settings

log = logging.getLogger(__name__)

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _check_features(settings: Settings, spec: ModelSpec) -> None:
    needs_our_decoder = {
        "--tp-size": settings.tp_size > 1,
        "--enable-deterministic-inference": settings.enable_deterministic_inference,
        "--enable-lora": settings.enable_lora,
        "--is-embedding": settings.is_embedding,
        f"a --context-length above {spec.context_length}": (settings.context_length or 0)
        > spec.context_length,
    }
    refused = needs_our_decoder if spec.uses_transformers else {}
    refused["--enable-return-routed-experts"] = (
        settings.enable_return_routed_experts and not spec.experts
    )
    refused["--max-mamba-cache-size"] = bool(
        settings.max_mamba_cache_size and not spec.has_recurrent_state
    )
    for flag in (flag for flag, applies in refused.items() if applies):
        raise InvalidInput(f"{flag} is not supported for {spec.model_type}")


def served_spec(settings: Settings, checkpoint: Checkpoint) -> ModelSpec:
    spec = checkpoint.spec(settings.model_overrides())
    if settings.dtype != "auto":
        spec = replace(spec, dtype=_DTYPE_ALIASES.get(settings.dtype, settings.dtype))
    if settings.is_embedding and spec.task == "generate":
        spec = replace(spec, task="embed")
    _check_features(settings, spec)
    if length := settings.context_length:
        if length > spec.context_length:
            log.warning("--context-length %d is past the model's %d", length, spec.context_length)
        spec = replace(spec, context_length=length)
    check_tp_size(settings.tp_size, spec)
    return spec
