"""Recurrent, latent and windowed mixers and the newer experts: each has all that Llama has."""

import base64
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout.checkpoint.tensors import read_files
from rollout.errors import InvalidInput
from rollout.kernels.cpu import CpuKernels
from rollout.models.config import read_spec
from rollout.protocol.commands import AdapterChanges, Switch
from rollout.protocol.messages import Logprobs
from rollout.protocol.weight_commands import Files, LoadAdapter
from tests.support.device import OWN_KERNELS, cpu_only
from tests.support.families import CONFIGS, ROTARY, tiny
from tests.support.local import Local, ids, values
from tests.support.models import gap, logprobs_of, random_ids, save_model
from tests.support.parity import largest_gap, update
from tests.support.server import Server, pairs
from tests.support.training import adapted
from trainer_bridge import RolloutClient, WeightSync

ONE_OF_EACH = ["qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "gemma3_text"]
PROMPTS = [random_ids(150) + random_ids(length, length) for length in (0, 0, 10, 42, 75)] + [[7]]
LENGTH = 110


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_model(tiny(family), tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize("family", CONFIGS)
def test_it_matches_transformers_from_disk_and_under_live_names(saved, family):
    for kernels in (OWN_KERNELS, "reference"):
        local = Local(saved(family), kernels=kernels, chunked_prefill_size=37)
        assert largest_gap(local, tiny(family), random_ids(170)) < 1e-3
    from_disk = local.staging.digest({})
    update(local, tiny(family, 2).state_dict())
    assert largest_gap(local, tiny(family, 2), random_ids(40)) < 1e-3
    update(local, tiny(family).state_dict())
    assert local.staging.digest({}) == from_disk


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_on_the_triton_kernels(saved, family):
    local = Local(saved(family), kernels="triton", max_total_tokens=64, cuda_graph_max_bs=1)
    tokens = local.generate(prompt := random_ids(21), max_new_tokens=2)
    assert gap(values(tokens), logprobs_of(tiny(family), prompt, ids(tokens))) < 1e-3


def submit(local, index, earlier=()):
    """Half of them may draw only two tokens, so that drafts are often right."""
    params = {"logit_bias": {5: 30.0, 6: 28.0}} if index % 2 else {}
    params |= {"sampling_seed": index, "max_new_tokens": LENGTH - len(earlier)}
    return local.submit(PROMPTS[index] + ids(earlier), None, len(earlier), **params)


def together(local):
    keys = [submit(local, index) for index in range(len(PROMPTS))]
    local.run()
    return [local.tokens[key] for key in keys]


@pytest.mark.parametrize("family", [*ONE_OF_EACH, "glm4_moe"])
def test_the_same_bits_whatever_else_happens(saved, family, monkeypatch):
    path, alone = saved(family), []
    plain = Local(path, disable_radix_cache=True, speculative_algorithm="NONE")
    for index in range(len(PROMPTS)):
        key = submit(plain, index)
        plain.run()
        alone.append(plain.tokens[key])

    local = Local(path, speculative_algorithm="NGRAM")
    assert together(local) == alone, "batched, with drafts"
    totals = local.core.scheduler.totals
    assert 0 < totals.accepted_tokens < totals.drafted_tokens
    assert together(local) == alone and local.last[6].cached_tokens == 144, "cached"
    keys = [submit(local, index, own[:70]) for index, own in enumerate(alone)]
    local.run()
    assert [local.tokens[key] for key in keys] == [own[70:] for own in alone], "resumed"
    assert together(Local(path, chunked_prefill_size=7)) == alone, "chunked"

    local = Local(path, max_total_tokens=512)
    assert together(local) == alone and local.core.scheduler.totals.preemptions, "preempted"
    monkeypatch.setattr(CpuKernels, "is_asynchronous", True)
    local = Local(path, cuda_graph_max_bs=16, speculative_algorithm="NGRAM")
    assert together(local) == alone, "with graphs' buffers and overlap"


def test_a_recurrent_model_computes_little_twice(saved):
    local = Local(saved("qwen3_5_text"), speculative_algorithm="NONE")
    totals, prompt = local.core.scheduler.totals, random_ids(16 * 12 + 9)

    def computed(prompts, new=1):
        before = totals.computed_tokens
        keys = [local.submit(x, max_new_tokens=new, sampling_seed=k) for k, x in enumerate(prompts)]
        local.run()
        return totals.computed_tokens - before, ids(local.tokens[keys[0]])

    assert computed([prompt] * 8)[0] == 16 * 12 + 8 * 9
    assert computed([prompt])[0] == 9
    for length in (1, 44, 45, 46, 47, 150):
        prompt = prompt + computed([prompt], length)[1] + [9]
        assert computed([prompt])[0] <= 64 + 1
    system = random_ids(160, 1)
    counts = [computed([system + random_ids(25, k)] * 4)[0] for k in range(2, 5)]
    assert counts == [176 + 36, 176 + 36, 16 + 36]  # the second leaves a snapshot at the fork
    for length in range(160, 176):  # the next turn leaves out the end of the generation prompt
        computed([asked := random_ids(length, length)])
        assert computed([asked[:-4] + [299] * 10])[0] <= 16 + 8 + 6
    update(local, tiny("qwen3_5_text", 2).state_dict())
    assert (
        computed([prompt])[0] == len(prompt)
        and not local.core.scheduler.side.rows.by_page.keys()
        - local.core.scheduler.cache._nodes.keys()
    )


def test_snapshots_stay_within_their_budget_and_scoring_uses_them(saved):
    path = saved("qwen3_5_text")
    local = Local(path, max_mamba_cache_size=2)
    assert together(local) == together(Local(path))
    assert len(local.core.runner.memory.caches[0].matrices) == 2
    scores = []
    for _ in range(2):
        key = local.submit(random_ids(105, 5), Logprobs(prompt_start=97), max_new_tokens=0)
        local.run()
        scores.append(local.scores[key])
    assert scores[0] == scores[1] != [] and local.last[key].cached_tokens == 96


def test_windowed_layers_give_their_pages_back(saved):
    local = Local(saved("gpt_oss"), max_total_tokens=1024, swa_full_tokens_ratio=0.01)
    assert local.core.scheduler.side.rows.pool.total == 11
    prompt = random_ids(700)
    tokens = local.generate(prompt, max_new_tokens=200, sampling_seed=1)
    assert gap(values(tokens), logprobs_of(tiny("gpt_oss"), prompt, ids(tokens))) < 1e-3
    assert local.core.scheduler.totals.preemptions == 0
    assert together(local) == together(Local(saved("gpt_oss")))


MIXERS = r".*\.(q|k|v|o|q_a|q_b|out)_proj|.*(mqa|in_proj_\w+|_gate)"
MLPS = r"|.*(mlp|shared_experts?)\.\w+_proj"


def load_adapter(local, folder):
    files = [str(folder / "adapter_model.safetensors")]
    local.core.runner.load_adapter(
        LoadAdapter(1, Files(files), 12, False, {}, None), read_files(files)
    )
    local.core.switch(Switch(None, "abort", adapters=AdapterChanges(default=1), changes_base=False))


@pytest.mark.parametrize("family", CONFIGS)
def test_lora_on_the_dense_projections(saved, family, tmp_path):
    base, local = tiny(family), Local(saved(family))
    base.config.model_type = "unknown"  # or PEFT would move an MLP's targets to the routed experts
    model = adapted(base, tmp_path, target_modules=MIXERS + MLPS)
    assert largest_gap(local, model, random_ids(30)) > 0.01
    load_adapter(local, tmp_path)
    assert largest_gap(local, model, random_ids(30)) < 1e-3


def test_an_adapter_on_what_is_no_projection_is_refused(saved, tmp_path):
    adapted(tiny("deepseek_v3"), tmp_path, target_modules=["kv_b_proj"])
    with pytest.raises(InvalidInput, match="kv_b_proj' takes no adapter"):
        load_adapter(Local(saved("deepseek_v3")), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next", "deepseek_v3", "gpt_oss"])
@pytest.mark.slow
def test_pushes_and_routes_on_two_ranks(saved, family):
    with Server(saved(family), "--tp-size", "2") as server, RolloutClient(server.url) as client:
        for seed, transport in enumerate(["distributed", "tensor", "disk"], 2):
            sync = WeightSync(client, model := tiny(family, seed), transport)
            assert sync.push().checksum == server.checksum()
            fields, prompt = {"return_routed_experts": True}, random_ids(60)
            reply = server.generate(prompt, fields, max_new_tokens=5, ignore_eos=True)
            tokens, logprobs = pairs(reply)
            assert gap(logprobs, logprobs_of(model, prompt, tokens)) < 1e-3
        chosen = []
        experts = model.model.layers[-1].mlp.experts
        experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1].sort().values))
        model(torch.tensor([prompt + tokens[:-1]]))
        routes = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
        last = routes.reshape(64, -1, chosen[0].shape[1])[:, -1]
        assert np.sort(last).tolist() == chosen[0].tolist()


@cpu_only
def test_a_router_s_bias_keeps_its_bits_in_a_bfloat16_server(saved):
    model, name = tiny("glm4_moe"), "model.layers.1.mlp.gate.e_score_correction_bias"
    with Server(saved("glm4_moe"), "--dtype", "bfloat16") as server:
        with RolloutClient(server.url) as client:
            sync = WeightSync(client, model)
            model.get_buffer(name).add_(1e-4)
            assert sync.push().checksum == server.checksum()
        found = server.ok("/get_weights_by_name", name=name, truncate_size=12)
    assert found == model.get_buffer(name).tolist()


def as_published(folder, config, more):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: torch.ones(3) for name in more}, folder / "model.safetensors")
    own = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(own | config))


DEEPSEEK = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
OLD_YARN = {"rope_parameters": None, "rope_theta": 100.0}
OLD_YARN["rope_scaling"] = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
OLD_YARN["rope_scaling"] |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
OLD_GEMMA = {"rope_parameters": None, "rope_theta": 100.0, "rope_local_base_freq": 10000.0}
OLD_GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
OLD_GEMMA |= {"layer_types": None, "sliding_window_pattern": 2}
MTP = ["model.layers.2.eh_proj.weight", "model.layers.2.shared_head.head.weight"]
QWEN = {"attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32"}


@pytest.mark.parametrize(
    ("family", "config", "more"),
    [
        ("deepseek_v3", DEEPSEEK | OLD_YARN | {"num_nextn_predict_layers": 1}, MTP),
        ("deepseek_v3", DEEPSEEK | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}, []),
        ("glm4_moe", {"num_nextn_predict_layers": 1, "partial_rotary_factor": 0.5}, MTP),
        ("glm4_moe_lite", {"num_nextn_predict_layers": 1, "topk_method": "noaux_tc"}, MTP),
        ("qwen3_5_text", QWEN, ["mtp.fc.weight", "model.visual.merger.norm.bias"]),
        ("gemma3_text", OLD_GEMMA, []),
    ],
)
def test_the_keys_and_the_spare_weights_of_published_checkpoints(family, config, more, tmp_path):
    path = save_model(tiny(family), tmp_path)
    as_published(tmp_path, config, more)
    assert largest_gap(Local(path), tiny(family), random_ids(50)) < 1e-3


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("gpt_oss", {"attention_multiplier": 0.5}, "attention_multiplier"),
        ("gemma3_text", {"use_qk_norm": True}, "use_qk_norm"),
        ("deepseek_v3", {"index_topk": 2048}, "index_topk"),
        ("glm4_moe", {"rope_parameters": ROTARY | {"alpha": 2.0}}, "rope_parameters.alpha"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("glm4_moe", {"n_group": 5}, "n_group"),
        ("glm4_moe", {"hidden_act": "relu"}, "hidden_act"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, config, named, tmp_path):
    path = save_model(tiny(family), tmp_path)
    as_published(tmp_path, config, [])
    with pytest.raises(InvalidInput, match=named):
        Local(path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [("glm4_moe", "partial_rotary_factor", 0.25), ("gemma3_text", "rope_theta", 50.0)],
)
def test_a_rotary_override_in_the_published_spelling_takes_effect(
    saved, family, key, value, caplog
):
    raw = json.loads(Path(saved(family), "config.json").read_text())
    layers = read_spec(raw, {}, {key: value}).layers
    unwindowed = [layer.mixer for layer in layers if not layer.mixer.sliding_window]
    assert {getattr(mixer.rope_parameters, key) for mixer in unwindowed} == {value}
    read_spec(raw | {key: value}, {}, {})
    assert "no effect" not in caplog.text
