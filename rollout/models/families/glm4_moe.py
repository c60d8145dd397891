"""GLM-4.5 to 4.7: partial rotary, and after some dense layers, experts with sigmoid routing."""

from typing import Any

from rollout.models.families.common import attention, experts, rotary, unsupported
from rollout.protocol.model_spec import (
    DenseSpec,
    ExpertsSpec,
    LayerSpec,
    SharedExpert,
    SigmoidRouting,
)


def feed_forward(config: Any, is_dense: bool) -> DenseSpec | ExpertsSpec:
    if is_dense:
        return DenseSpec(config.intermediate_size)
    count, groups, kept = config.n_routed_experts, config.n_group, config.topk_group
    if not groups or groups < 1 or count % groups or count < 2 * groups:
        raise unsupported("n_group", groups, f" with {count} experts")
    if not kept or kept > groups or kept * count // groups < (config.num_experts_per_tok or 0):
        raise unsupported("topk_group", kept, " with this n_group and num_experts_per_tok")
    if not config.n_shared_experts:
        raise unsupported("n_shared_experts", config.n_shared_experts)
    size = config.moe_intermediate_size
    return experts(
        config,
        count,
        size,
        bool(config.norm_topk_prob),
        sigmoid=SigmoidRouting(groups, kept, config.routed_scaling_factor),
        shared=SharedExpert("shared_experts", size * config.n_shared_experts),
    )


def layer(config: Any, index: int) -> LayerSpec:
    rope = rotary(config, may_be_partial=True)
    options = {"qkv_bias": config.attention_bias, "head_norm": config.use_qk_norm}
    block = feed_forward(config, index < config.first_k_dense_replace)
    return LayerSpec(attention(config, None, rope, **options), block)


def whole_model(config: Any) -> dict[str, Any]:
    # Multi-token heads are stored as further layers.
    first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0) or 0
    return {"unused_weights": [rf"^model\.layers\.{first + k}\." for k in range(count)]}
