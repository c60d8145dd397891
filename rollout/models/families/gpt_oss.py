"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from typing import Any

from rollout.models.families.common import attention, experts, window_by_layer_type
from rollout.protocol.model_spec import Activation, LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    window, bias = window_by_layer_type(config, index), config.attention_bias
    mixer = attention(config, window, qkv_bias=bias, output_bias=bias, has_sinks=True)
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    options = {"activation": Activation("clamped", alpha, limit), "is_biased": True}
    block = experts(config, config.num_local_experts, config.intermediate_size, True, **options)
    return LayerSpec(mixer, block)
