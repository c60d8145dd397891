"""The families that our decoder runs, by their `model_type`. `other.py` has all the rest.

A family's file has `layer(config, index)`, which describes a layer from transformers' config
object. It reads only the keys that transformers' model of that family reads. It may also have
`whole_model(config)`, for further fields of `DecoderSpec`, and `lacks(config)`, which names a key
whose value our decoder cannot compute. docs/design/adding-a-model.md goes through an example.
"""

from typing import Any

from rollout.models.families import (
    deepseek_v3,
    gemma3,
    glm4_moe,
    gpt_oss,
    llama,
    mistral,
    mixtral,
)
from rollout.models.families.qwen import qwen2, qwen3, qwen3_5, qwen3_moe, qwen3_vl

# The text decoders of models with a vision tower.
VISION_FAMILIES = {
    "qwen2_5_vl": qwen2,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), qwen3_vl),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), qwen3_5),
}
# Of these vision models we serve only the text decoder. Each lists the types that it may have.
TEXT_ONLY = {"gemma3": ("gemma3_text",), "mistral3": ("mistral", "ministral3")}
FAMILIES = {
    "llama": llama,
    **dict.fromkeys(("mistral", "ministral3", "mistral3"), mistral),
    "mixtral": mixtral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    **VISION_FAMILIES,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), qwen3_5),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), deepseek_v3),
    "glm4_moe": glm4_moe,
    "gpt_oss": gpt_oss,
    **dict.fromkeys(("gemma3_text", "gemma3"), gemma3),
}
# If our decoder lacks something that a config of these asks for, transformers' code runs it.
WITH_A_FALLBACK = {
    *("llama", "mistral", "ministral3", "mixtral", "gemma3_text", "gemma3"),
    *("qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe"),
}
ALIASES = {"kimi_k2": "deepseek_v3"}


def module_of(family: str, text: Any) -> Any:
    """The file that describes this text config's layers, or None if we have none."""
    is_known = family not in TEXT_ONLY or text.model_type in TEXT_ONLY[family]
    return FAMILIES[family] if is_known else None


def model_type_of(raw: dict[str, Any]) -> Any:
    """The type that transformers loads a config as, and that a trainer's checkpoints bear."""
    given = raw.get("model_type")
    if given == "mistral" and raw.get("layer_types"):
        return "ministral"
    return ALIASES.get(str(given), given)
