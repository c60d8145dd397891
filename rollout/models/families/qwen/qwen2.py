"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a window in some layers."""

from typing import Any

from rollout.models.families.common import attention, window_by_layer_type
from rollout.protocol.model_spec import DenseSpec, LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    mixer = attention(config, window_by_layer_type(config, index), qkv_bias=True)
    return LayerSpec(mixer, DenseSpec(config.intermediate_size))
