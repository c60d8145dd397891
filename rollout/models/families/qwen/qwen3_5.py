"""Qwen3.5 and Qwen3-Next: mostly gated delta rule layers, and gated attention in the others."""

from typing import Any

from rollout.models.families.common import attention, experts, rotary, unsupported
from rollout.protocol.model_spec import (
    CONVOLUTION_TAPS,
    AttentionSpec,
    DeltaSpec,
    DenseSpec,
    ExpertsSpec,
    LayerSpec,
    SharedExpert,
)


def _mixer(config: Any, kind: str) -> AttentionSpec | DeltaSpec:
    if kind == "full_attention":
        biases = dict.fromkeys(("qkv_bias", "output_bias"), config.attention_bias)
        rope = rotary(config, may_be_partial=True)
        return attention(config, None, rope, head_norm=True, is_gated=True, **biases)
    if kind != "linear_attention":
        raise unsupported("layer_types", kind)
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if keys < 1 or values % keys:
        raise unsupported("linear_num_key_heads", keys, f" with {values} value heads")
    if (taps := config.linear_conv_kernel_dim) > CONVOLUTION_TAPS:
        raise unsupported("linear_conv_kernel_dim", taps, f": the most is {CONVOLUTION_TAPS}")
    sizes = config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    return DeltaSpec(keys, values, *sizes, is_fused=config.model_type == "qwen3_next")


def _feed_forward(config: Any, index: int) -> DenseSpec | ExpertsSpec:
    is_next = config.model_type == "qwen3_next"
    if config.model_type == "qwen3_5_text" or (
        is_next and (index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step)
    ):
        return DenseSpec(config.intermediate_size)
    shared = SharedExpert("shared_expert", config.shared_expert_intermediate_size, is_gated=True)
    normalises = config.norm_topk_prob if is_next else True
    size = config.moe_intermediate_size
    return experts(config, config.num_experts, size, normalises, shared=shared)


def layer(config: Any, index: int) -> LayerSpec:
    return LayerSpec(_mixer(config, config.layer_types[index]), _feed_forward(config, index))


def whole_model(config: Any) -> dict[str, Any]:
    # A config for the text alone is often saved beside all of the published weights.
    return {"norm_offset": 1.0, "unused_weights": [r"^mtp\.", r"^model\.visual\."]}
