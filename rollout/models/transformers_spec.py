"""The spec of a model that our decoder does not implement, and transformers' own code runs."""

import re
from typing import Any

from rollout.errors import InvalidInput
from rollout.protocol.validation import without_nulls

VISION_FAMILIES = ("idefics3", "qwen2_5_vl")
# Keys that change what a model computes without changing the shape of a tensor.
_SHAPING = re.compile("rope|rotary|window|softcap|eps|scal|_act|^act|layer_types|heads|^n_head")


def _refuse(key: str, value: Any, why: str) -> InvalidInput:
    return InvalidInput(f"the model's config sets {key} = {value!r}, which is not supported: {why}")


def foreign_fields(merged: dict[str, Any]) -> dict[str, Any]:
    """What the front end needs to know. The engine checks the rest on the model itself."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    family = merged.get("model_type")
    if not isinstance(family, str) or family not in (
        *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *VISION_FAMILIES,
    ):
        raise _refuse("model_type", family, "transformers has no such causal model")
    for key in (
        "quantization_config",
        "is_encoder_decoder",
        "alibi",
        "use_bidirectional_attention",
    ):
        if merged.get(key):
            raise _refuse(key, merged[key], "only plain causal attention is")
    try:
        config = AutoConfig.for_model(**merged)
    except Exception as error:  # its checks raise many kinds
        raise InvalidInput(f"the model's config is invalid: {error}") from None
    text: Any = config.get_text_config()
    if not getattr(text, "num_attention_heads", None):
        raise _refuse("model_type", family, "it has recurrent layers")
    for kind in set(getattr(text, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }:
        raise _refuse("layer_types", kind, "only full and sliding attention are")

    context = getattr(text, "max_position_embeddings", None) or 2048
    rotary = without_nulls(getattr(text, "rope_parameters", None) or {})
    if rotary.get("rope_type") == "longrope":  # past this, a position's angles depend on the batch
        context = rotary.get("original_max_position_embeddings", context)
    return {
        "model_type": family,
        "architectures": config.architectures or [],
        "vocab_size": text.vocab_size,
        "hidden_size": text.hidden_size,
        "num_attention_heads": text.num_attention_heads,
        "context_length": context,
        "eos_token_id": getattr(text, "eos_token_id", None),
        "foreign_function": {k: v for k, v in sorted(text.to_dict().items()) if _SHAPING.search(k)},
        "has_vision": family in VISION_FAMILIES,
    }
