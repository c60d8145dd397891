"""Mistral: one sliding window for all layers, and no biases."""

from typing import Any

from rollout.models.families.common import attention
from rollout.protocol.model_spec import DenseSpec, LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    return LayerSpec(attention(config, config.sliding_window), DenseSpec(config.intermediate_size))
