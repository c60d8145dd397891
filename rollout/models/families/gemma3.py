"""Gemma 3's text models: norms on both sides of each block, and local and global rotary."""

from typing import Any

from rollout.models.families.common import attention, rotary, window_by_layer_type
from rollout.protocol.model_spec import Activation, DenseSpec, LayerSpec


def layer(config: Any, index: int) -> LayerSpec:
    mixer = attention(
        config,
        window_by_layer_type(config, index),
        rotary(config, layer_type=config.layer_types[index]),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norm=True,
        score_factor=(config.head_dim / config.query_pre_attn_scalar) ** 0.5,
    )
    block = DenseSpec(config.intermediate_size, activation=Activation("gelu"))
    return LayerSpec(mixer, block, has_post_norms=True)


def whole_model(config: Any) -> dict[str, Any]:
    return {"norm_offset": 1.0, "embedding_scale": config.hidden_size**0.5}


def lacks(config: Any) -> str | None:
    if config.hidden_activation != "gelu_pytorch_tanh":
        return "hidden_activation"
    keys = ("final_logit_softcapping", "use_bidirectional_attention")
    return next((key for key in keys if getattr(config, key)), None)
