"""Models that transformers runs, with our attention plugged in."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout.errors import InvalidInput
from tests.support.device import cpu_only
from tests.support.group import Trainer
from tests.support.local import Local, ids, values
from tests.support.models import gap, logprobs_of, save_model, weights_of
from tests.support.parity import PROMPTS, SHORT, batched_gap, make, update
from tests.support.server import Server, pairs
from trainer_bridge import RolloutClient, WeightSync

FAMILIES = {
    "gpt2": {"tie_word_embeddings": True, "scale_attn_by_inverse_layer_idx": True},
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 20,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 24,
        "tie_word_embeddings": True,
    },
    "olmo2": {},
    "phi3": {"sliding_window": 20},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_transformers_before_and_after_an_update(family, tmp_path):
    old, new = (make(family, seed, **FAMILIES[family]) for seed in (1, 2))
    local = Local(save_model(old, tmp_path), chunked_prefill_size=41)
    assert batched_gap(local, old) < 1e-3
    update(local, weights_of(new))
    assert batched_gap(local, new) < 1e-3


@pytest.mark.parametrize("kernels", ["reference", "triton"])
def test_the_other_kernels_cap_scores_too(kernels, tmp_path):
    model = make("gemma2", 1, **FAMILIES["gemma2"] | {"num_hidden_layers": 1})
    tokens = Local(save_model(model, tmp_path), kernels=kernels).generate(
        PROMPTS[1], max_new_tokens=2
    )
    assert gap(values(tokens), logprobs_of(model, PROMPTS[1], ids(tokens))) < 1e-3


@cpu_only
def test_a_real_gpt2_checkpoint():
    name = "distilbert/distilgpt2"
    assert (
        batched_gap(Local(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
        < 1e-3
    )


def test_a_server_takes_updates_from_all_sources(tmp_path):
    models = [make("gemma2", seed, **FAMILIES["gemma2"]) for seed in (1, 2)]
    with Server(save_model(models[0], tmp_path)) as server, RolloutClient(server.url) as client:
        for turn, transport in enumerate(["distributed", "tensor", "disk"], 1):
            WeightSync(client, models[turn % 2], transport)
            tokens, logprobs = pairs(server.generate(PROMPTS[1], max_new_tokens=5))
            assert gap(logprobs, logprobs_of(models[turn % 2], PROMPTS[1], tokens)) < 1e-3
        other = save_model(
            make("gemma2", 1, **FAMILIES["gemma2"] | {"sliding_window": 9}), tmp_path / "other"
        )
        assert "another model" in server.post("/update_weights", model_path=other).text
        server.ok("/update_weights", model_path=save_model(models[1], tmp_path / "same"))
        assert Trainer(server.post).send({"model.norm.weight": torch.ones(3)}).status_code == 400


@pytest.mark.parametrize(
    ("family", "changes", "settings", "cause"),
    [
        ("mamba", {}, {}, "mamba"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "conv"),
        ("deepseek_v2", {"n_routed_experts": 2, "num_experts_per_tok": 1}, {}, "deepseek_v2"),
        ("bloom", {}, {}, "bloom is not supported"),
        ("olmo2", {}, {"tp_size": 2}, "--tp-size"),
        ("olmo2", {}, {"enable_lora": True}, "--enable-lora"),
        ("olmo2", {}, {"enable_deterministic_inference": True}, "deterministic"),
        ("llama", {}, {"enable_return_routed_experts": True}, "routed-experts"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(family, changes, settings, cause, tmp_path):
    sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {} if family == "mamba" else {"num_attention_heads": 4, "num_key_value_heads": 2}
    AutoConfig.for_model(family, **sizes, **heads, **SHORT, **changes).save_pretrained(tmp_path)
    with pytest.raises(InvalidInput, match=cause):
        Local(tmp_path, load_format="dummy", **settings)


@cpu_only
def test_it_takes_16_bit_kv(tmp_path):
    local = Local(save_model(model := make("olmo2", 1), tmp_path), kv_cache_dtype="bfloat16")
    assert 0 < batched_gap(local, model) < 0.1
