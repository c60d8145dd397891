"""Qwen3: a norm on each query head and key head, and a window in some layers."""

from typing import Any

from rollout.models.families.common import attention, window_by_layer_type
from rollout.protocol.model_spec import DenseSpec, LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    window = window_by_layer_type(config, index)
    bias = config.attention_bias
    mixer = attention(config, window, qkv_bias=bias, output_bias=bias, head_norm=True)
    return LayerSpec(mixer, DenseSpec(config.intermediate_size))
