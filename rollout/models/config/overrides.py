"""Merge `--json-model-override-args` into a config, whichever spelling of a key each one uses."""

from typing import Any

from rollout.protocol.validation import convert, without_nulls

ROTARY_KEYS = {"rope_scaling", "rope_parameters", "rope_theta"}
THETA_OF = {"rope_theta": "full_attention", "rope_local_base_freq": "sliding_attention"}
GRID_KEYS = ("mrope_section", "mrope_interleaved")
_NOT_OF_THE_SCALING = ("rope_theta", "partial_rotary_factor", *GRID_KEYS)
# transformers derives `layer_types` from these.
_SHAPE_LAYER_TYPES = {"num_hidden_layers", "use_sliding_window", "max_window_layers"}


def rotary_of(config: dict[str, Any]) -> dict[str, Any]:
    found = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = without_nulls({"rope_theta": config.get("rope_theta")})
    return theta | convert(found, dict[str, Any], "rope_parameters")


def _with_thetas(merged: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Gemma 3 has RoPE parameters per layer type, which transformers prefers to the old keys."""
    kinds = convert(merged.get("rope_parameters") or {}, dict[str, Any], "rope_parameters")
    for key, kind in THETA_OF.items():
        if key in overrides and isinstance(kinds.get(kind), dict):
            kinds = kinds | {kind: kinds[kind] | {"rope_theta": overrides[key]}}
    return merged | {"rope_parameters": kinds or None}


def overridden(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = raw | overrides
    if isinstance(text := raw.get("text_config"), dict):
        inner = convert(overrides.get("text_config", {}), dict[str, Any], "text_config")
        return merged | {"text_config": overridden(text, inner) if inner else text}
    if _SHAPE_LAYER_TYPES & overrides.keys() and "layer_types" not in overrides:
        merged.pop("layer_types", None)
    if "torch_dtype" in overrides:
        merged["dtype"] = overrides["torch_dtype"]
    rotary, family = rotary_of(raw), raw.get("model_type")
    if "partial_rotary_factor" in overrides and "partial_rotary_factor" in rotary:
        rotary = rotary | {"partial_rotary_factor": overrides["partial_rotary_factor"]}
    elif family == "gemma3_text":
        return _with_thetas(merged, overrides)
    elif not overrides.keys() & ROTARY_KEYS:
        return merged  # some families have default RoPE parameters of their own
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:
        rotary = {key: value for key, value in rotary.items() if key in _NOT_OF_THE_SCALING}
    merged.pop("rope_scaling", None)
    merged.pop("rope_theta", None)
    return merged | {"rope_parameters": rotary | rotary_of(overrides)}
