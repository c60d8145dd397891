"""SGLang's routes serve a version only when it is whole, or is said to be partial."""

import pytest
import torch

from tests.support.families import tiny
from tests.support.models import gap, logprobs_of, make_model, save_model, weights_of
from tests.support.server import Server, pairs
from tests.support.updates import PROBE, PROMPT

TENSOR, DISTRIBUTED = "/update_weights_from_tensor", "/update_weights_from_distributed"


def thirds(weights):
    return [dict(list(weights.items())[start::3]) for start in range(3)]


def test_buckets_outside_a_pause_switch_with_the_last(server, trainer, serving, b):
    *early, last = thirds(b.weights)
    for bucket in early:
        reply = trainer.send(bucket, DISTRIBUTED, weight_version="b").json()
        assert serving() == "A" and reply["weight_version"] == "a"
        assert reply["message"].endswith("have come")
    assert server.upload(last, TENSOR, weight_version="b").json()["weight_version"] == "b"
    assert serving() == "B" and server.info()["weight_update"] is None


def test_the_rest_of_a_failed_update_never_joins_the_next(server, serving, a, b):
    first, *rest = thirds(b.weights)
    assert server.upload(first | {"unknown": torch.ones(1)}, TENSOR).status_code == 400
    for bucket in (*rest, thirds(a.weights)[0]):
        assert "/abort_weight_update" in server.upload(bucket, TENSOR).text
        assert serving() == "A"
    assert server.upload(b.weights, TENSOR).is_success and serving() == "B"
    assert all(server.upload(bucket, TENSOR).is_success for bucket in thirds(a.weights))
    assert serving() == "A"


@pytest.mark.parametrize("declared_at", [None, "bucket", "continue"])
def test_a_pause_ends_on_half_an_update_only_if_that_is_declared(server, serving, b, declared_at):
    server.ok("/pause_generation")
    assert server.upload(thirds(b.weights)[0], TENSOR, partial=declared_at == "bucket").is_success
    reply = server.post("/continue_generation", partial=declared_at == "continue")
    if declared_at is None:
        assert reply.status_code == 400 and "incomplete" in reply.text and "partial" in reply.text
        assert server.info()["state"] == "paused"
        server.ok("/abort_weight_update")
        server.ok("/continue_generation")
    assert serving() == ("a mixture" if declared_at else "A")


def test_buckets_on_both_sides_of_a_pause_are_judged_at_its_end(server, b):
    first, second, _ = thirds(b.weights)
    assert server.upload(first, TENSOR).is_success
    server.ok("/pause_generation")
    assert server.upload(second, TENSOR).is_success
    assert "incomplete" in server.post("/continue_generation").text


def computes(server, model):
    ids, logprobs = pairs(server.generate(PROMPT, **PROBE))
    return gap(logprobs, logprobs_of(model, PROMPT, ids)) < 1e-3


def test_a_tied_head_may_trail_its_update(tmp_path):
    old, *later = (make_model("qwen2", seed, tie_word_embeddings=True) for seed in range(3))
    with Server(save_model(old, tmp_path)) as server:
        for version, model in enumerate(later, 1):
            head = {"lm_head.weight": model.lm_head.weight.detach()}
            for bucket in (*thirds(weights_of(model)), head):
                assert server.upload(bucket, TENSOR, weight_version=version).is_success
            assert computes(server, model) and server.info()["weight_update"] is None
            assert server.info()["totals"]["switches"] == version


def test_a_trainer_may_leave_out_its_routers_buffers(tmp_path):
    old, new = tiny("glm4_moe", 0), tiny("glm4_moe", 1)
    buffers = {name: x for name, x in old.named_buffers() if "e_score" in name}
    assert buffers and not new.load_state_dict(buffers, strict=False).unexpected_keys
    with Server(save_model(old, tmp_path)) as server:
        server.ok("/pause_generation")
        assert server.upload(weights_of(new), TENSOR).is_success
        server.ok("/continue_generation")
        assert computes(server, new)
