"""DeepSeek-V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and GLM-4.5's experts."""

import math
from typing import Any

from rollout.models.families.common import rotary
from rollout.models.families.glm4_moe import feed_forward, whole_model
from rollout.protocol.model_spec import LatentSpec, LayerSpec

__all__ = ["layer", "whole_model"]


def layer(config: Any, index: int) -> LayerSpec:
    rope = rotary(config)
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.rope_type != "default":  # a longer context scales the whole score, not only RoPE's
        scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))) ** 2
    mixer = LatentSpec(
        config.num_attention_heads,
        config.q_lora_rank,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.qk_rope_head_dim,
        config.v_head_dim,
        rope,
        bool(config.rope_interleave),
        scale,
        config.attention_bias,
    )
    if config.model_type == "glm4_moe_lite":
        return LayerSpec(mixer, feed_forward(config, config.mlp_layer_types[index] != "sparse"))
    return LayerSpec(mixer, feed_forward(config, index < (config.first_k_dense_replace or 0)))
