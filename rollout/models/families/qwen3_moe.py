"""Qwen3-MoE: Qwen3's attention, with experts in some layers or in all."""

from typing import Any

from rollout.models.families.common import attention, experts
from rollout.protocol.model_spec import DenseSpec, LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    window, bias = config.sliding_window, config.attention_bias
    mixer = attention(config, window, qkv_bias=bias, output_bias=bias, head_norm=True)
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return LayerSpec(mixer, DenseSpec(config.intermediate_size))
    block = experts(config, config.num_experts, config.moe_intermediate_size, config.norm_topk_prob)
    return LayerSpec(mixer, block)
