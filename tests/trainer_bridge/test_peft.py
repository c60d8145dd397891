"""Each option of PEFT's LoRA gives PEFT's own log-probabilities, or is refused by name."""

import copy
import dataclasses
import json

import peft
import pytest
import torch

from rollout.checkpoint.lora_fields import check_fields
from rollout.errors import InvalidInput
from tests.support.families import EXPERT_FAMILIES
from tests.support.models import gap, logprobs_of, make_model, random_ids, save_model
from tests.support.server import Server, pairs
from tests.support.training import adapted, gap_to, nudge
from trainer_bridge import RolloutClient, WeightSync

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha")

PROMPT = random_ids(40)
FIXED = {"max_new_tokens": 8, "ignore_eos": True, "sampling_seed": 1}
PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"layers\.1\..*_proj": 6},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 40, "[qv]_proj": 3, "proj": 99, "o.proj": 0},
}
PLAIN = [
    PATTERNS,
    PATTERNS | {"use_rslora": True},
    {"lora_alpha": 0},
    {"lora_dropout": 0.5, "task_type": "CAUSAL_LM", "ensure_weight_tying": True},
    {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
    {"target_modules": r"(?!.*mlp).*_proj", "exclude_modules": ["k_proj"]},
    {"target_modules": ["up_proj"], "bias": "lora_only", "fan_in_fan_out": True},
    *({"init_lora_weights": init} for init in (False, "gaussian", "orthogonal", "mica", "nora")),
]
CHANGE_THE_BASE = [{"init_lora_weights": init} for init in ("pissa", "pissa_niter_2", "olora")]
ONLY_MERGED = [
    ({"bias": "all"}, "bias"),
    ({"lora_bias": True, "target_modules": ["v_proj"]}, "lora_bias"),
    ({"modules_to_save": ["lm_head", "norm"]}, "modules_to_save"),
    ({"trainable_token_indices": PROMPT[-3:]}, "trainable_token_indices"),
    ({"target_modules": [], "target_parameters": ["v_proj.weight"]}, "target_parameters"),
    ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ({"target_modules": ["lm_head"]}, "lm_head"),
]
REFUSED = [
    {"use_dora": True},
    {"layer_replication": [(0, 2), (1, 2)]},
    {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"},
    {"use_qalora": True},
    {"monteclora_config": {"num_samples": 2}},
    {"kasa_config": peft.KasaConfig()},
]


def load(server, folder):
    return server.post("/load_lora_adapter", lora_name="x", lora_path=str(folder))


def folder_gap(server, model, folder):
    response = load(server, folder)
    assert response.status_code == 200, response.text
    ids, logprobs = pairs(server.generate(PROMPT, {"lora_path": "x"}, **FIXED))
    server.ok("/unload_lora_adapter", lora_name="x")
    return gap(logprobs, logprobs_of(model, PROMPT, ids))


def refusal(server, folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    response = load(server, folder)
    assert response.status_code == 400
    return response.text


def pushed_gap(server, model, **options):
    """After the first push and after training, whichever is larger."""
    with RolloutClient(server.url) as client:
        sync = WeightSync(client, model, "tensor", **options)
        first = gap_to(model, client)
        nudge(model)
        sync.push()
        return max(first, gap_to(model, client))


@pytest.mark.parametrize("options", PLAIN, ids=str)
def test_plain_options_on_every_path(server, a, tmp_path, options):
    model = adapted(a.model, tmp_path, **options)
    assert folder_gap(server, model, tmp_path) < 1e-3
    assert pushed_gap(server, model) < 1e-3
    assert pushed_gap(server, model, adapter_only=True) < 1e-3


@pytest.mark.parametrize("options", CHANGE_THE_BASE, ids=str)
def test_an_init_that_changes_the_base(server, a, tmp_path, options):
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", **options)
    model = peft.get_peft_model(copy.deepcopy(a.model), config).eval()
    model.save_pretrained(first := tmp_path / "first")
    assert "init_lora_weights" in refusal(server, first)
    nudge(model)
    copy.deepcopy(model).save_pretrained(tmp_path, path_initial_model_for_weight_conversion=first)
    assert folder_gap(server, model, tmp_path) < 1e-3
    assert pushed_gap(server, model, adapter_only=True) < 1e-3
    assert pushed_gap(server, model) < 1e-3


@pytest.mark.parametrize(("options", "cause"), ONLY_MERGED, ids=str)
def test_what_only_a_merge_can_serve(server, client, a, tmp_path, options, cause):
    model = adapted(a.model, tmp_path, **options)
    assert cause in refusal(server, tmp_path)
    with pytest.raises(InvalidInput, match=f"adapter_only.*{cause}"):
        WeightSync(client, model, adapter_only=True)
    assert pushed_gap(server, model) < 1e-3
    if "bias" not in options:  # PEFT cannot disable those
        with model.disable_adapter():
            WeightSync(client, model, "tensor")
        assert gap_to(a.model, client) < 1e-3


def test_velora_is_pushed_as_plain_lora(server, a):
    model = adapted(a.model, velora_config={"num_groups": 4})
    assert max(pushed_gap(server, model), pushed_gap(server, model, adapter_only=True)) < 1e-3


@pytest.mark.parametrize("options", REFUSED, ids=lambda options: next(iter(options)))
def test_what_no_path_serves(server, client, a, tmp_path, options):
    model, field = adapted(a.model, tmp_path, **options), next(iter(options))
    assert field in refusal(server, tmp_path)
    with pytest.raises(InvalidInput, match=field):
        WeightSync(client, model)


def test_a_field_of_a_later_peft_is_refused_only_if_it_is_set(server, client, a, tmp_path):
    model = adapted(a.model, tmp_path)
    assert "use_new" in refusal(server, tmp_path, use_new=True, old=None, off=False)
    model.peft_config["default"].use_new = True
    with pytest.raises(InvalidInput, match="sets 'use_new', which"):
        WeightSync(client, model)
    check_fields(dataclasses.asdict(peft.LoraConfig()) | {"use_new": False}, can_merge=False)


@pytest.mark.parametrize(
    "changes",
    [
        {"r": 8},
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"(": 2}},
        {"target_modules": ["q_proj"]},
        {"exclude_modules": ".*q_proj"},
        {"layers_to_transform": [0]},
        {"init_lora_weights": "loftq"},
        {"peft_type": "IA3"},
    ],
    ids=str,
)
def test_a_config_that_does_not_describe_its_tensors(server, a, tmp_path, changes):
    adapted(a.model, tmp_path, target_modules=["q_proj", "v_proj"])
    assert next(iter(changes)) in refusal(server, tmp_path, **changes)


def test_what_cannot_be_merged_names_its_cause(client, a):
    with pytest.raises(InvalidInput, match="up_proj: lora_bias"):
        WeightSync(client, adapted(a.model, lora_bias=True, target_modules=["up_proj"]))
    model = adapted(a.model)
    base = model.get_base_model().model.layers[0].mlp.up_proj.base_layer
    base.weight.data = base.weight.data.to(torch.int8)
    with pytest.raises(InvalidInput, match="quantized"):
        WeightSync(client, model)


def test_adapters_outside_a_peft_model(server, a, policy):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    policy.add_adapter(config)
    injected = peft.inject_adapter_in_model(config, copy.deepcopy(a.model))
    assert max(pushed_gap(server, policy), pushed_gap(server, injected)) < 1e-3


def test_an_adapter_that_peft_has_merged_may_be_of_any_variant(client, a):
    model = adapted(a.model, use_dora=True)
    model.merge_adapter()
    WeightSync(client, model, "tensor")
    assert gap_to(model, client) < 1e-3


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods_of_peft_are_refused(client, policy, config):
    with pytest.raises(InvalidInput, match=config.peft_type.value):
        WeightSync(client, peft.get_peft_model(policy, config))


def test_adapter_only_sends_the_base_again_when_it_changes(client, a, b):
    sync = WeightSync(client, model := adapted(b.model), "tensor", adapter_only=True)
    for layer in model.modules():  # as ReLoRA folds an adapter into the base
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.base_layer.weight.data += layer.get_delta_weight("default")
    sync.push()
    assert gap_to(model, client) < 1e-3
    WeightSync(client, other := adapted(a.model), "tensor", adapter_only=True)
    assert gap_to(other, client) < 1e-3


TRAINED_APART = [
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"modules_to_save": ["lm_head"]},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["embed_tokens", "lm_head"]},
]


def test_a_tied_head(tmp_path):
    base = make_model("qwen2", tie_word_embeddings=True)
    with Server(save_model(base, tmp_path)) as server, RolloutClient(server.url) as client:
        assert pushed_gap(server, adapted(base, trainable_token_indices=PROMPT[-3:])) < 1e-3
        for options in TRAINED_APART:
            tied = adapted(base, **copy.deepcopy(options), ensure_weight_tying=True)
            assert pushed_gap(server, tied) < 1e-3, options
            config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | options)
            with pytest.raises(InvalidInput, match="train them apart"):
                WeightSync(client, peft.get_peft_model(copy.deepcopy(base), config), "tensor")


def test_a_tied_head_that_trains_apart_on_an_untied_server(tmp_path):
    base = make_model("qwen2", tie_word_embeddings=True)
    untie = ["--json-model-override-args", '{"tie_word_embeddings": false}']
    with Server(save_model(base, tmp_path), "--load-format", "dummy", *untie) as server:
        for options in TRAINED_APART:
            assert pushed_gap(server, adapted(base, **options)) < 1e-3, options


@pytest.mark.slow
def test_all_linear_on_experts_is_merged(tmp_path):
    base = make_model("qwen3_moe", **EXPERT_FAMILIES["qwen3_moe"])
    model = adapted(base, tmp_path / "adapter")
    assert any("experts" in name and "lora_A" in name for name in model.state_dict())
    with Server(save_model(base, tmp_path / "base")) as server:
        assert pushed_gap(server, model) < 1e-3
        assert "target_parameters" in refusal(server, tmp_path / "adapter")
        with pytest.raises(InvalidInput, match="target_parameters"):
            pushed_gap(server, model, adapter_only=True)
