"""Mistral: one sliding window for all layers, and no biases. Ministral 3's queries also grow."""

from typing import Any

from rollout.models.families.common import attention
from rollout.protocol.model_spec import DenseSpec, LayerSpec, QueryGrowth


def layer(config: Any, index: int) -> LayerSpec:
    rope, growth = config.rope_parameters, None
    if beta := rope.get("llama_4_scaling_beta"):
        growth = QueryGrowth(beta, rope.get("original_max_position_embeddings"))
    mixer = attention(config, config.sliding_window, query_growth=growth)
    return LayerSpec(mixer, DenseSpec(config.intermediate_size))
