"""The text decoder of Qwen3-VL: Qwen3 or Qwen3-MoE, without windows."""

from typing import Any

from rollout.models.families.common import attention
from rollout.models.families.qwen import qwen3_moe
from rollout.protocol.model_spec import DenseSpec, LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    bias = config.attention_bias
    mixer = attention(config, qkv_bias=bias, output_bias=bias, head_norm=True)
    if config.model_type == "qwen3_vl_text":
        return LayerSpec(mixer, DenseSpec(config.intermediate_size))
    return LayerSpec(mixer, qwen3_moe.feed_forward(config, index, normalises=True))
