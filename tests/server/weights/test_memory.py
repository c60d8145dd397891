"""Releasing memory, and the gates that hold requests meanwhile."""

import pytest
import torch

from rollout.errors import Conflict
from tests.support.device import cpu_only
from tests.support.local import Local
from tests.support.models import make_model, random_ids, save_model
from tests.support.server import Server, pairs
from tests.support.updates import PROBE, PROMPT


def test_each_gate_holds_requests_and_waking_keeps_the_newest_weights(server, server_b, push_b):
    running = server.start_endless(PROMPT)
    assert server.post("/release_memory_occupation").status_code == 400
    server.ok("/pause_generation")
    running.result()
    held = server.start_held(PROMPT, **PROBE)
    assert server.post("/release_memory_occupation").text == "null"
    assert server.http.get("/health").status_code == 200
    assert push_b("distributed").status_code == 200
    server.ok("/continue_generation")
    for tag in ("weights", "cuda_graph", "kv_cache"):
        assert (server.info()["state"], server.info()["num_held_reqs"]) == ("released", 1)
        server.ok("/resume_memory_occupation", tags=[tag])
    assert pairs(held.result()) == pairs(server_b.generate(PROMPT, **PROBE))
    assert server.post("/release_memory_occupation", tags=["all"]).status_code == 400


@cpu_only
@pytest.mark.slow
def test_released_memory_returns_to_the_system(tmp_path):
    wide = {"num_key_value_heads": 4, "head_dim": 512, "intermediate_size": 30000}
    model = make_model("llama", **wide)
    model.config.save_pretrained(tmp_path)
    with Server(tmp_path, "--load-format", "dummy", "--skip-tokenizer-init") as server:
        server.ok(
            "/update_weights", model_path=save_model(model, tmp_path / "new")
        )  # fills staging
        server.generate([random_ids(64, seed) for seed in range(32)], max_new_tokens=1)
        kv_bytes = 64 * 32 * 2 * 2 * 4 * 512 * 4
        for tag, size in [("kv_cache", kv_bytes), ("weights", 4 * model.num_parameters())]:
            before = server.worker.memory_info().rss
            server.ok("/release_memory_occupation", tags=[tag])
            assert before - server.worker.memory_info().rss > 0.9 * size


def test_a_release_inside_a_transaction_keeps_only_what_is_staged(a, b):
    local, name = Local(a.path), "model.norm.weight"
    local.staging.open(1)
    with local.staging.bucket(1) as put:
        put(name, b.weights[name])
    local.core.release(["weights"])
    assert local.staging._staged[name].untyped_storage().nbytes() == b.weights[name].nbytes
    local.core.restore(["weights"])
    local.staging.apply()
    assert torch.equal(local.staging.live.read(name, slice(64)).cpu(), b.weights[name])


def test_a_resume_without_enough_memory_can_be_tried_again(a, monkeypatch):
    def no_room(*sizes):
        raise torch.OutOfMemoryError

    local = Local(a.path)
    expected = local.generate(PROMPT, sampling_seed=1)
    local.core.release(["weights", "kv_cache"])
    with monkeypatch.context() as patch, pytest.raises(Conflict, match="free memory"):
        patch.setattr(local.core.runner.model, "new_caches", no_room)
        local.core.restore(["weights", "kv_cache"])
    assert local.core.status().released == ["kv_cache", "weights"]
    local.core.restore(["weights", "kv_cache"])
    assert local.generate(PROMPT, sampling_seed=1) == expected
