"""The model's digest as earlier releases wrote it into sample files.

A hash cannot be converted, so it is computed again in the old way. If a file has that digest, its
run goes on under it.
"""

import hashlib
from typing import Any

from msgspec import json

from rollout.protocol.model_spec import ModelSpec, Rotary, TransformersSpec

# Our decoder's models of these types were described by their layers, all others by their configs.
_DESCRIBED_BY_LAYERS = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")


def _descriptions(spec: ModelSpec) -> list[list[Any]]:
    network, keys, experts = spec.network, spec.network.shaping_keys, spec.experts
    if isinstance(network, TransformersSpec) or spec.model_type not in _DESCRIBED_BY_LAYERS:
        heads = getattr(network, "num_attention_heads", None) or keys["num_attention_heads"]
        fixed = [heads, 2, [None], 2.0, Rotary("default", 1.0), experts, spec.model_type]
        found = [[*fixed, keys]]
        if "rope_theta" in (rope := keys.get("rope_parameters") or {}):  # it may have stood first
            found.append([*fixed, keys | {"rope_parameters": {"rope_theta": None} | rope}])
        return found
    mixers: list[Any] = [layer.mixer for layer in spec.layers]
    first, windows = mixers[0], [mixer.sliding_window for mixer in mixers]
    routing = None
    if experts:
        names = ("count", "per_token", "intermediate_size", "normalises")
        layers = [i for i, layer in enumerate(spec.layers) if layer.feed_forward == experts]
        routing = {name: getattr(experts, name) for name in names} | {"layers": layers}
    attention = [first.num_attention_heads, first.head_dim, windows]
    return [[*attention, network.rms_norm_eps, first.rope_parameters, routing, spec.model_type, {}]]


def earlier_digests(spec: ModelSpec, settings: dict[str, Any]) -> list[str]:
    rest: list[Any] = [spec.eos_token_id]
    if settings["skip_tokenizer_init"]:
        rest.append("no text")
    if (kv_dtype := settings["kv_cache_dtype"]) not in ("auto", "float32"):
        rest.append(kv_dtype.replace("bf16", "bfloat16"))
    encoded = (json.encode(description + rest) for description in _descriptions(spec))
    return [hashlib.sha256(each).hexdigest()[:16] for each in encoded]
