"""Mixtral: Mistral with experts in every layer. `models/names.py` has its names for them."""

from typing import Any

from rollout.models.families.common import attention, experts
from rollout.protocol.model_spec import LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    block = experts(config, config.num_local_experts, config.intermediate_size, normalises=True)
    return LayerSpec(attention(config, config.sliding_window), block)
