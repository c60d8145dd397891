"""Tiny random models of the families that have more than Llama's blocks."""

import copy

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, GptOssConfig

from tests.support.models import make_model

IMAGE, IMAGE_START, IMAGE_END = 290, 291, 292
ROTARY = {"rope_type": "default", "rope_theta": 100.0}
YARN = ROTARY | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "rope_parameters": ROTARY | {"partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
SHARED = EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 28}
SIGMOID = EXPERTS | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
SIGMOID |= {"routed_scaling_factor": 1.5, "n_shared_experts": 2}
LATENT = SIGMOID | {"kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8}
LATENT |= {"v_head_dim": 10, "num_key_value_heads": 4}
WINDOWED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "qwen3_5_text": HYBRID | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_moe_text": HYBRID | SHARED,
    "qwen3_next": HYBRID | SHARED | {"mlp_only_layers": [1], "linear_conv_kernel_dim": 3},
    "glm4_moe": SIGMOID | {"attention_bias": True, "use_qk_norm": True, "head_dim": 24},
    "deepseek_v3": LATENT
    | {"q_lora_rank": 20, "first_k_dense_replace": 1, "attention_bias": True}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_group": 2},
    "gpt_oss": WINDOWED
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
    | ({"swiglu_limit": 1.0} if hasattr(GptOssConfig, "swiglu_limit") else {})  # once fixed at 7
    | {"rope_parameters": YARN | {"truncate": False}},
    "gemma3_text": WINDOWED
    | {"head_dim": 24, "query_pre_attn_scalar": 40, "tie_word_embeddings": True}
    | {"rope_parameters": {"full_attention": ROTARY | {"rope_type": "linear", "factor": 2.0}}},
    "ministral3": {"head_dim": 16}
    | {
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 32, "factor": 32.0, "llama_4_scaling_beta": 0.3}
    },
}
TEXT_ONLY = {"gemma3": "gemma3_text", "mistral3": "ministral3"}  # their towers are not served
GRID = ROTARY | {"mrope_section": [2, 3, 3]}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 14}
TOWER |= {"out_hidden_size": 64, "initializer_range": 0.1}
LATER_TOWER = TOWER | {"num_position_embeddings": 16}
WITH_TOWERS = {
    "qwen2_5_vl": ({"rope_parameters": GRID}, TOWER | {"fullatt_block_indexes": [0]}),
    "qwen3_vl": (
        {"rope_parameters": GRID, "head_dim": 16},
        LATER_TOWER | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_vl_moe": (
        EXPERTS | {"rope_parameters": GRID, "num_experts": 4},
        LATER_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (
        HYBRID | {"rope_parameters": HYBRID["rope_parameters"] | {"mrope_section": [3, 2, 1]}},
        LATER_TOWER,
    ),
}
WITH_TOWERS["qwen3_5_moe"] = (WITH_TOWERS["qwen3_5"][0] | SHARED, LATER_TOWER)
EXPERT_FAMILIES = {
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "mlp_only_layers": [1],
        "num_hidden_layers": 3,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 20},
}


def tiny(family, seed=1, **changes):
    """States fade slowly, and sinks and router biases are large, so that each of them matters."""
    fields = {"max_position_embeddings": 1024, "pad_token_id": None} | CONFIGS[family] | changes
    model = make_model(family, seed, **copy.deepcopy(fields))
    model.set_attn_implementation("eager")
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith(("A_log", "sinks", "e_score_correction_bias")):
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_({"g": noise - 3, "s": noise * (2 if "sinks" in name else 0.2)}[name[-1]])
    return model


def tiny_with_tower(family, seed=1, **changes):
    torch.manual_seed(seed)
    text = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
    own, tower = WITH_TOWERS[family]
    text |= {"bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 1024} | own | changes
    ids = {"image_token_id": IMAGE, "video_token_id": 293}
    ids |= {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
    config = AutoConfig.for_model(
        family, text_config=copy.deepcopy(text), vision_config=dict(tower), **ids
    )
    return AutoModelForImageTextToText.from_config(config).eval()


def tiny_text_only(family, **changes):
    text = tiny(TEXT_ONLY[family], **changes).config.to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    own = {"mm_tokens_per_image": 4} if family == "gemma3" else {}
    config = AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_index=IMAGE, **own
    )
    return AutoModelForImageTextToText.from_config(config).eval()
