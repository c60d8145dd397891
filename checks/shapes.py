"""The configs of real models, for checks that run on random weights."""

from rollout.models.config import read_spec

QWEN3_06B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "dtype": "bfloat16",
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "dtype": "bfloat16",
}
QWEN3_5_4B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
# Real heads, in few and narrow layers. What is left out is transformers' default.
_SMALL = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 512, "dtype": "bfloat16"}
_SMALL |= {"num_hidden_layers": 2, "max_position_embeddings": 8192}
_EXPERTS = {"moe_intermediate_size": 256, "first_k_dense_replace": 1, "n_routed_experts": 32}
LATER_FAMILIES = [
    _SMALL | {"model_type": "qwen3_5_moe_text", "num_experts": 32, "full_attention_interval": 2},
    _SMALL | _EXPERTS | {"model_type": "glm4_moe", "head_dim": 128, "use_qk_norm": True},
    _SMALL
    | _EXPERTS
    | {"model_type": "deepseek_v3", "num_attention_heads": 32, "num_key_value_heads": 32},
    _SMALL | {"model_type": "gpt_oss", "num_local_experts": 16},
    _SMALL | {"model_type": "gemma3_text", "sliding_window": 128, "sliding_window_pattern": 2},
]
MEASURED = {"Qwen3-0.6B": QWEN3_06B, "Llama-3.1-8B": LLAMA_8B, "Qwen3-30B-A3B": QWEN3_30B_A3B}
_WIDE = QWEN3_06B | {"tie_word_embeddings": False}
PUBLISHED = MEASURED | {
    "Qwen3-14B": _WIDE
    | {"hidden_size": 5120, "intermediate_size": 17408}
    | {"num_hidden_layers": 40, "num_attention_heads": 40},
    "Qwen3-32B": _WIDE
    | {"hidden_size": 5120, "intermediate_size": 25600}
    | {"num_hidden_layers": 64, "num_attention_heads": 64},
    "Qwen3.5-9B": QWEN3_5_4B
    | {"hidden_size": 4096, "intermediate_size": 12288}
    | {"max_position_embeddings": 262144, "tie_word_embeddings": False},
    "Qwen3-235B-A22B": QWEN3_30B_A3B
    | {"hidden_size": 4096, "intermediate_size": 12288, "moe_intermediate_size": 1536}
    | {"num_hidden_layers": 94, "num_attention_heads": 64},
}
TOY = QWEN3_06B | {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "dtype": "float16",
}


def gemm_shapes(config):
    """(kind, rows, columns) of a model's GEMMs, apart from those of its experts."""
    spec = read_spec(config, {}, {})
    hidden, mixer = spec.hidden_size, spec.layers[0].mixer
    inner = spec.layers[0].feed_forward.intermediate_size
    queries = mixer.num_attention_heads * mixer.head_dim
    keys = mixer.num_key_value_heads * mixer.head_dim
    yield from [("linear", queries + 2 * keys, hidden), ("linear", hidden, queries)]
    if spec.experts:
        yield "linear", spec.experts.count, hidden
    else:
        yield from [("gated", 2 * inner, hidden), ("linear", hidden, inner)]
    yield "logits", spec.vocab_size, hidden
