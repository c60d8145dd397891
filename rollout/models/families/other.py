"""A family that our decoder does not implement, and that transformers' own code runs.

This refuses what the config shows to be out of reach. The engine checks the rest on the model.
"""

import json
from typing import Any

from rollout.models.families.common import parse_config, shaping_keys, unsupported
from rollout.protocol.model_spec import TransformersSpec

VISION_FAMILIES = ("idefics3", "qwen2_5_vl")
_UNSUPPORTED = ("is_encoder_decoder", "alibi", "use_bidirectional_attention")


def read_network(raw: dict[str, Any]) -> tuple[Any, TransformersSpec]:
    """transformers' config object, and the spec."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    family = raw.get("model_type")
    if family not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VISION_FAMILIES):
        raise unsupported("model_type", family, ": transformers has no such causal model")
    for key in _UNSUPPORTED:
        if raw.get(key):
            raise unsupported(key, raw[key], ": only plain causal attention is")
    config = parse_config(raw)
    text = config.get_text_config()
    try:
        heads = getattr(text, "num_attention_heads", None)
    except Exception:  # transformers raises if layers differ in it
        raise unsupported("per_layer_config", "num_attention_heads") from None
    if not heads:
        raise unsupported("model_type", family, ": it is not one stack of attention layers")
    for kind in getattr(text, "layer_types", None) or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise unsupported("layer_types", kind, ": only full and sliding attention are")
    has_vision = family in VISION_FAMILIES
    is_tied = bool(getattr(config, "tie_word_embeddings", False))
    return config, TransformersSpec(json.dumps(raw), heads, shaping_keys(text), has_vision, is_tied)
