"""The families that our decoder runs, by their `model_type`. `other.py` has all the rest.

A family's file has `layer(config, index)`, which describes a layer from transformers' config
object. It reads only the keys that transformers' model of that family reads.
"""

from rollout.models.families import llama, mistral, mixtral, qwen2, qwen3, qwen3_moe

FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "mixtral": mixtral,
}
