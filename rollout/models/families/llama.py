"""Llama, and the models that share its config, such as SmolLM2."""

from typing import Any

from rollout.models.families.common import attention
from rollout.protocol.model_spec import DenseSpec, LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    bias = config.attention_bias
    mixer = attention(config, qkv_bias=bias, output_bias=bias)
    return LayerSpec(mixer, DenseSpec(config.intermediate_size, config.mlp_bias))
