import base64

import numpy as np
import pytest
import torch

from checks.kernel_cases import as_matrix
from rollout.kernels import choose_kernels
from tests.support.families import EXPERT_FAMILIES as FAMILIES
from tests.support.local import Local
from tests.support.models import gap, logprobs_of, save_model, weights_of
from tests.support.parity import PROMPTS, batched_gap, make, update
from tests.support.server import Server, pairs
from trainer_bridge import RolloutClient, WeightSync


def test_the_grouped_product_on_the_cpu():
    weight = torch.randn(4 * 96, 50)
    x = torch.randn(80, 50)
    starts = torch.tensor([0, 1, 1, 71, 80])

    def product(name):
        kernels = choose_kernels(name, torch.device("cpu"))
        return kernels.grouped_linear(x, as_matrix(kernels, weight), starts, 70)

    torch.testing.assert_close(product("cpu"), product("reference"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_disk_names_live_names_and_exactness(family, tmp_path):
    old, new = (make(family, seed, **FAMILIES[family]) for seed in (1, 2))
    local = Local(save_model(old, tmp_path), chunked_prefill_size=41)
    assert batched_gap(local, old) < 1e-3
    batched = list(local.tokens.values())
    local.core.flush()
    assert sorted(map(str, batched)) == sorted(
        str(local.generate(p, max_new_tokens=12, sampling_seed=1)) for p in PROMPTS
    )
    assert any(name.endswith("gate_up_proj") for name in weights_of(new))
    update(local, weights_of(new))
    assert batched_gap(local, new) < 1e-3


def test_routes_also_of_cached_prefixes_and_pushes_on_two_ranks(tmp_path):
    models = [
        make("qwen3_moe", seed, **FAMILIES["qwen3_moe"], norm_topk_prob=True) for seed in (1, 2)
    ]
    prompt = PROMPTS[2]
    flags = ["--tp-size", "2", "--enable-return-routed-experts"]
    with (
        Server(save_model(models[0], tmp_path), *flags) as server,
        RolloutClient(server.url) as client,
    ):
        for turn, transport in enumerate(["distributed", "tensor", "disk"], 1):
            WeightSync(client, model := models[turn % 2], transport)
            server.generate(prompt, max_new_tokens=1)
            reply = server.generate(
                prompt, {"return_routed_experts": True}, max_new_tokens=5, ignore_eos=True
            )
            (tokens, logprobs), meta = pairs(reply), reply["meta_info"]
            assert (
                meta["cached_tokens"] == 64
                and gap(logprobs, logprobs_of(model, prompt, tokens)) < 1e-3
            )
            routes = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32).reshape(
                74, 3, 3
            )
            logits = model(
                torch.tensor([prompt + tokens[:-1]]), output_router_logits=True
            ).router_logits
            assert [routes[:, layer].tolist() for layer in (0, 2)] == [
                each.topk(3).indices.tolist() for each in logits
            ]
