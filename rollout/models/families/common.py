"""The parts of a config that the families spell alike."""

import json
import re
from typing import Any

from rollout.errors import InvalidInput
from rollout.protocol.model_spec import AttentionSpec, ExpertsSpec, Rotary
from rollout.protocol.validation import convert, without_nulls

# Keys that change what a model computes without changing the shape of a tensor.
_SHAPING = re.compile("rope|rotary|window|softcap|eps|scal|_act|^act|layer_types|heads|^n_head")


def unsupported(key: str, value: Any, hint: str = "") -> InvalidInput:
    return InvalidInput(f"the model's config sets {key} = {value!r}, which is not supported{hint}")


def _untag_float(found: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(found["__float__"]) if found.keys() == {"__float__"} else found


def parse_config(raw: dict[str, Any]) -> Any:
    """transformers' config object, with its defaults filled in."""
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**json.loads(json.dumps(raw), object_hook=_untag_float))
    except Exception as error:  # its checks raise many kinds
        raise InvalidInput(f"the model's config is invalid: {error}") from None


def shaping_keys(config: Any) -> dict[str, Any]:
    return {key: value for key, value in sorted(config.to_dict().items()) if _SHAPING.search(key)}


def rotary(config: Any, may_be_partial: bool = False, layer_type: str | None = None) -> Rotary:
    given = config.rope_parameters
    parameters = without_nulls(given[layer_type] if layer_type else given)
    parameters.pop("type", None)  # the old spelling, which transformers has copied to `rope_type`
    if not may_be_partial:
        factor = parameters.pop("partial_rotary_factor", 1)
        if factor != 1 and parameters["rope_type"] != "default":  # which rotates whole heads
            raise unsupported("partial_rotary_factor", factor)
    if parameters["rope_type"] == "yarn":
        stretch = config.max_position_embeddings / parameters["original_max_position_embeddings"]
        parameters.setdefault("factor", stretch)
    # transformers reads no other keys either.
    known = {key: value for key, value in parameters.items() if key in Rotary.__struct_fields__}
    return convert(known, Rotary, "the model's rope_parameters (rope_scaling)")


def attention(
    config: Any, window: int | None = None, rope: Rotary | None = None, **options: Any
) -> AttentionSpec:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise unsupported("num_key_value_heads", kv_heads, f" with {heads} attention heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope = rope or rotary(config)
    if (rope_dim := int(head_dim * rope.partial_rotary_factor)) % 2 or not rope_dim:
        raise unsupported(
            "partial_rotary_factor", rope.partial_rotary_factor, " with this head_dim"
        )
    return AttentionSpec(heads, kv_heads, head_dim, rope, window or None, **options)


def window_by_layer_type(config: Any, index: int) -> int | None:
    kind = config.layer_types[index]
    window = config.sliding_window
    if kind == "full_attention":
        return None
    if kind != "sliding_attention" or not window:
        raise unsupported("layer_types", kind, f" with sliding_window = {window}")
    return window


def experts(config: Any, count: int, size: int, normalises: bool, **options: Any) -> ExpertsSpec:
    if (per_token := config.num_experts_per_tok) > count:
        raise unsupported("num_experts_per_tok", per_token, f" with {count} experts")
    return ExpertsSpec(count, per_token, size, normalises, **options)
