"""Mistral: one sliding window for all layers, and no biases."""

from typing import Any

from rollout.models.families.common import EXPERT_KEYS, attention
from rollout.protocol.model_spec import DenseSpec, LayerSpec

UNSUPPORTED = (*EXPERT_KEYS, "layer_types", "attention_bias", "mlp_bias")


def layer(config: Any, index: int) -> LayerSpec:
    return LayerSpec(attention(config, config.sliding_window), DenseSpec(config.intermediate_size))
