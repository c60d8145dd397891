"""Releasing memory, and the gates that hold requests meanwhile."""

from tests.support.models import make_model, random_ids
from tests.support.server import Server, pairs
from tests.updates.conftest import PROBE, PROMPT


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


def test_released_memory_returns_to_the_system(tmp_path):
    wide = {"num_key_value_heads": 4, "head_dim": 512, "intermediate_size": 30000}
    model = make_model("llama", **wide)
    model.config.save_pretrained(tmp_path)
    with Server(tmp_path, "--load-format", "dummy", "--skip-tokenizer-init") as server:
        server.generate([random_ids(64, seed) for seed in range(32)], max_new_tokens=1)
        kv_bytes = 64 * 32 * 2 * 2 * 4 * 512 * 4
        for tag, size in [("kv_cache", kv_bytes), ("weights", 4 * model.num_parameters())]:
            before = server.worker.memory_info().rss
            server.ok("/release_memory_occupation", tags=[tag])
            assert before - server.worker.memory_info().rss > 0.9 * size
