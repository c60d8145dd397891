"""Checkpoints whose names or configs differ from the live model's, against `from_pretrained`."""

import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checks.families import examine
from rollout import Settings
from rollout.checkpoint import Checkpoint
from rollout.checkpoint.network import NetworkLoader
from rollout.errors import InvalidInput
from rollout.frontend.model import resolve_model
from tests.support.device import cpu_only
from tests.support.local import Local
from tests.support.models import save_model
from tests.support.parity import batched_gap, make, update

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


def saved_with(folder, family, changes):
    save_model(make(family, 1, head_dim=16), folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(folder)


@cpu_only
@pytest.mark.parametrize("family", ["gpt_neox", "granitemoe", "phimoe", "hrm_text", "stablelm"])
def test_the_check_finds_a_match(family):
    verdict = examine(family)
    assert verdict.outcome == "matches", verdict


@pytest.mark.parametrize(
    ("family", "reason"), [("bert", "its head"), ("gpt_neo", "bypasses"), ("youtu", "latent")]
)
def test_a_refusal_gives_the_reason(family, reason):
    verdict = examine(family)
    assert verdict.outcome == "refused" and reason in verdict.detail


@pytest.mark.parametrize("family", ["gpt_neox", "granitemoe", "phimoe"])
def test_an_update_by_the_names_on_disk(family, tmp_path):
    local = Local(save_model(make(family, 1), tmp_path / "old"))
    save_model(new := make(family, 2), tmp_path)
    update(local, load_file(tmp_path / "model.safetensors"))
    assert batched_gap(local, new) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", ALTERNATING),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}),
        ("llama", {"sliding_window": 9, "partial_rotary_factor": 0.5, "clip_qkv": 0.1}),
        ("llama", {"rope_parameters": YARN | {"rope_theta": 1e4, "finetuned": True}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"unsloth_fixed": True, "use_flash_attn": True, "mlp_dropout": 0.1}),
        ("llama", {"tie_word_embeddings": True}),
        ("olmo2", {"tie_word_embeddings": True}),
    ],
)
def test_a_config_means_what_it_means_to_transformers(family, changes, tmp_path):
    path = saved_with(tmp_path, family, changes)
    local = Local(path)
    assert batched_gap(local, AutoModelForCausalLM.from_pretrained(path)) < 1e-3
    assert batched_gap(local, NetworkLoader(Checkpoint(path)).load(torch.float32)) < 1e-3


@pytest.mark.parametrize(
    ("more", "length"), [({}, 1024), ({"original_max_position_embeddings": 64}, 256)]
)
def test_linear_scaling_lengthens_the_context(more, length, tmp_path):
    rotary = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0} | more
    path = saved_with(tmp_path, "llama", {"rope_parameters": rotary})
    assert resolve_model(Settings(model_path=path)).spec.context_length == length


def test_a_revision_picks_the_model_and_the_tokenizer(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    snapshot = repository / "snapshots" / ("a" * 40)
    saved_with(snapshot, "llama", {})
    (repository / "refs").mkdir()
    (repository / "refs" / "second").write_text(snapshot.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = resolve_model(Settings(model_path="some/model", revision="second"))
    assert model.files == [str(snapshot / "model.safetensors")] and model.tokenizer.eos_id == 1
    for location, revision in (("some/model", "third"), (str(snapshot), "second")):
        with pytest.raises(InvalidInput, match="--revision"):
            resolve_model(Settings(model_path=location, revision=revision))
