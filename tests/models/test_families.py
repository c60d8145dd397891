"""Our decoder against transformers in float32, and the configs that it must refuse."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout.errors import InvalidInput
from tests.support.device import OWN_KERNELS, cpu_only
from tests.support.local import Local
from tests.support.models import make_model, random_ids, save_model
from tests.support.parity import largest_gap

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = {"rope_type": "default", "rope_theta": 10000.0}
STRETCHED = PLAIN | {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = STRETCHED | {"rope_type": "yarn"}
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}

# A family, its config, and an override that takes the feature under test away again.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}, None),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}, None),
    "linear": ("llama", {"rope_parameters": PLAIN | {"rope_type": "linear", "factor": 4.0}}, PLAIN),
    "llama3": ("llama", {"rope_parameters": LLAMA3}, PLAIN),
    "mistral": (
        "mistral",
        {"sliding_window": 20, "num_key_value_heads": 1},
        {"sliding_window": None},
    ),
    "qwen2": ("qwen2", WINDOWED, {"use_sliding_window": False}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0}}, PLAIN),
    "qwen3": ("qwen3", WINDOWED | {"head_dim": 32}, {"use_sliding_window": False}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN, "head_dim": 16}, PLAIN),
}


@pytest.mark.parametrize("name", CASES)
def test_families_match_transformers(name, tmp_path):
    family, changes, undo = CASES[name]
    model, prompt = make_model(family, max_position_embeddings=128, **changes), random_ids(90)
    path = save_model(model, tmp_path, max_shard_size="100KB")
    for kernels in (OWN_KERNELS, "reference"):
        local = Local(path, kernels=kernels, chunked_prefill_size=37)
        assert largest_gap(local, model, prompt) < 1e-3
    if undo:
        overrides = json.dumps({"rope_parameters": undo} if undo is PLAIN else undo)
        assert largest_gap(Local(path, json_model_override_args=overrides), model, prompt) > 0.1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@cpu_only
def test_half_precision_weights_are_computed_in_float32(dtype, tmp_path):
    path = save_model(make_model().to(getattr(torch, dtype)), tmp_path)
    oracle = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    assert largest_gap(Local(path), oracle, random_ids(60)) < 1e-3


@cpu_only
def test_smollm2_matches_transformers():
    local = Local(SMOL, skip_tokenizer_init=False, threads=None)
    question = "Tom has 3 boxes of 12 pencils and gives 7 away. How many are left? Explain."
    prompt = local.builder.encode([{"role": "user", "content": question}])
    oracle = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert largest_gap(local, oracle, prompt) < 1e-3


def test_dummy_weights_need_only_a_config(tmp_path):
    make_model().config.save_pretrained(tmp_path)
    first, second = (Local(tmp_path, load_format="dummy") for _ in range(2))
    assert first.generate([5], sampling_seed=1) == second.generate([5], sampling_seed=1)
    with pytest.raises(InvalidInput, match="no safetensors weights"):
        Local(tmp_path)
    with pytest.raises(InvalidInput, match="no tokenizer"):
        Local(tmp_path, load_format="dummy", skip_tokenizer_init=False)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "t5"}, "t5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "beta": 3}}, "beta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hiden_size": 8}, "hiden_size"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(a, overrides, named):
    with pytest.raises(InvalidInput, match=named):
        Local(a.path, json_model_override_args=json.dumps(overrides))


def test_pickled_checkpoints_load_only_when_asked(a, tmp_path):
    a.model.config.save_pretrained(tmp_path)
    torch.save(a.weights, tmp_path / "pytorch_model.bin")
    with pytest.raises(InvalidInput, match="--load-format pt"):
        Local(tmp_path)
    assert largest_gap(Local(tmp_path, load_format="pt"), a.model, random_ids(20)) < 1e-3
