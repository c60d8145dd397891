"""Qwen3-MoE: Qwen3's attention, with experts in some layers or in all."""

from typing import Any

from rollout.models.families.common import attention, experts
from rollout.protocol.model_spec import DenseSpec, ExpertsSpec, LayerSpec


def feed_forward(config: Any, index: int, normalises: bool) -> DenseSpec | ExpertsSpec:
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return DenseSpec(config.intermediate_size)
    return experts(config, config.num_experts, config.moe_intermediate_size, normalises)


def layer(config: Any, index: int) -> LayerSpec:
    window, bias = config.sliding_window, config.attention_bias
    mixer = attention(config, window, qkv_bias=bias, output_bias=bias, head_norm=True)
    return LayerSpec(mixer, feed_forward(config, index, config.norm_topk_prob))
