"""Tensor parallelism and replicas, with real processes over gloo."""

import time
from types import SimpleNamespace

import pytest
import torch

from rollout.checkpoint.checksum import format_checksum, tensor_digest
from rollout.checkpoint.tensors import read_files
from tests.support.group import Trainer
from tests.support.launch import rollout
from tests.support.models import gap, logprobs_of, make_model, random_ids, save_model, weights_of
from tests.support.server import ENDLESS, Server, background, finish, has_ended, pairs, wait_until
from trainer_bridge import RolloutClient, WeightSync

pytestmark = pytest.mark.slow

PROMPTS = [random_ids(40) + random_ids(length, length) for length in (1, 9, 30, 77)]
FIXED = {"max_new_tokens": 20, "ignore_eos": True, "sampling_seed": 3}
# Ranks, replicas and KV heads. With one KV head, or with four ranks, the heads are copied.
LAYOUTS = {"tp2": (2, 1, 1), "dp2": (1, 2, 2), "tp2-dp2": (2, 2, 2), "tp4": (4, 1, 2)}


def checkpoint(folder, seed, kv_heads):
    shape = {
        "num_key_value_heads": kv_heads,
        "vocab_size": 301,
        "tie_word_embeddings": kv_heads == 1,
    }
    model = make_model("llama", seed, attention_bias=True, mlp_bias=True, **shape)
    weights = weights_of(model)
    checksum = format_checksum(tensor_digest(*item) for item in weights.items())
    return SimpleNamespace(
        model=model, path=save_model(model, folder), weights=weights, checksum=checksum
    )


@pytest.fixture(scope="module", params=LAYOUTS)
def _running(request, tmp_path_factory):
    ranks, replicas, kv_heads = LAYOUTS[request.param]
    old, new = (checkpoint(tmp_path_factory.mktemp("model"), seed, kv_heads) for seed in (1, 2))
    flags = ["--tp-size", str(ranks), "--dp-size", str(replicas), "--chunked-prefill-size", "50"]
    with Server(old.path, *flags) as server:
        yield SimpleNamespace(server=server, old=old, new=new, ranks=ranks, replicas=replicas)


@pytest.fixture
def layout(_running):
    _running.server.reset(_running.old.path)
    return _running


def assert_serves(server, expected):
    """All prompts at once, so that every replica gets some."""
    assert server.checksum() == expected.checksum
    for prompt, reply in zip(PROMPTS, server.generate(PROMPTS, **FIXED), strict=True):
        ids, logprobs = pairs(reply)
        assert gap(logprobs, logprobs_of(expected.model, prompt, ids)) < 1e-3


def test_it_matches_transformers_and_is_exact(layout):
    server, alone = layout.server, []
    for prompt in PROMPTS:
        server.ok("/flush_cache")
        alone.append(pairs(server.generate(prompt, **FIXED)))
    for _ in range(2):  # batched and chunked otherwise, on all replicas; then cached
        assert [pairs(reply) for reply in server.generate(PROMPTS, **FIXED)] == alone
    ids, logprobs = alone[0]
    rest = server.generate(
        PROMPTS[0] + ids[:7], {"resumed_tokens": 7}, **FIXED | {"max_new_tokens": 13}
    )
    assert pairs(rest) == (ids[7:], logprobs[7:])
    assert_serves(server, layout.old)
    for name, tensor in layout.old.weights.items():
        assert (
            server.ok("/get_weights_by_name", name=name, truncate_size=200) == tensor[:200].tolist()
        )


def test_updates_from_every_source_are_atomic(layout, tmp_path):
    server, old, new = layout.server, layout.old, layout.new
    trainer = Trainer(server.post, ranks=layout.ranks * layout.replicas)
    name = "model.layers.1.mlp.down_proj.weight"
    damaged = new.weights | {name: new.weights[name].clone()}
    damaged[name][0, -1] = torch.nan  # only the last rank holds this column

    def from_disk(weights, **options):
        new.model.save_pretrained(tmp_path, state_dict=dict(weights))
        return server.post("/update_weights", model_path=str(tmp_path), **options)

    for send in (from_disk, server.upload, trainer.send):
        assert "not finite" in send(damaged).json()["message"]
        assert_serves(server, old)
        assert send(new.weights, checksum=new.checksum).status_code == 200
        assert_serves(server, new)
        server.reset(old.path)
    with RolloutClient(server.url) as client:
        WeightSync(client, new.model, bucket_bytes=50000)
    assert_serves(server, new)


def test_control_reaches_every_replica_and_is_answered_once(layout):
    server = layout.server
    running = [server.start_endless(prompt) for prompt in PROMPTS[:3]]
    assert server.ok("/interrupt") == {"num_interrupted_requests": 3}
    assert [finish(each.result()) for each in running] == ["abort"] * 3

    running = server.start_endless(PROMPTS[0])  # on one replica, while any other is idle
    assert server.post("/release_memory_occupation").status_code == 400
    server.ok("/pause_generation", mode="in_place")
    assert (
        server.post("/update_weights", model_path=layout.new.path, in_flight="wait").status_code
        == 409
    )
    server.ok("/continue_generation")
    assert_serves(server, layout.old)

    assert server.ok("/update_weights", model_path=layout.new.path)["num_interrupted_requests"] == 1
    server.ok("/release_memory_occupation")
    held = [server.start_held(prompt, **FIXED) for prompt in PROMPTS[:2]]
    server.ok("/resume_memory_occupation")
    assert [finish(each.result()) for each in held] == ["length"] * 2
    assert_serves(server, layout.new)
    assert (
        server.info()["kv_pages"]["total"] * 16
        == server.get("/get_memory_pool_size") * layout.replicas
    )


def test_a_group_is_prefilled_once(layout):
    server, prompts = layout.server, [random_ids(65, seed) for seed in range(10, 14)]
    replies = server.generate(prompts, n=4, max_new_tokens=2)
    assert sum(reply["meta_info"]["cached_tokens"] for reply in replies) == 4 * 3 * 64


def test_a_dead_rank_ends_the_whole_server(layout):
    """This ends the layout's server, so it comes last."""
    server = layout.server
    waiter = background.submit(server.post, "/generate", **server.body([5], **ENDLESS))
    server.await_tokens()
    began = time.monotonic()
    server.workers[-1].kill()
    assert waiter.result().status_code == 503 and time.monotonic() - began < 5
    assert server.process.wait() == 1 and all(map(has_ended, server.workers))


def test_ranks_with_graphs_and_overlap_take_a_broadcast_between_steps(tmp_path):
    old, new = (checkpoint(tmp_path / str(seed), seed, 2) for seed in (1, 2))
    flags = [
        "--tp-size",
        "2",
        "--kernels",
        "triton",
        "--context-length",
        "256",
        "--cuda-graph-max-bs",
        "2",
    ]
    with Server(old.path, *flags) as server:
        running = background.submit(server.generate, [5, 6], max_new_tokens=250, ignore_eos=True)
        server.await_tokens(2)
        assert (
            Trainer(server.post, ranks=2).send(new.weights, in_flight="recompute").status_code
            == 200
        )
        server.await_tokens(3)
        server.ok("/interrupt")
        (ids, logprobs) = pairs(running.result())
        cut = running.result()["meta_info"]["weight_versions"][0]["end"]
        expected = (
            logprobs_of(old.model, [5, 6], ids)[:cut] + logprobs_of(new.model, [5, 6], ids)[cut:]
        )
        assert cut < len(ids) and gap(logprobs, expected) < 1e-3
        server.kill()
        wait_until(lambda: all(map(has_ended, server.workers)))


def test_a_size_that_does_not_divide_names_those_that_do(a):
    result = rollout("serve", "--model-path", a.path, "--port", 0, "--tp-size", 3)
    assert result.returncode == 2 and "use 1, 2, 4" in result.stderr


def test_a_rank_reads_only_its_rows_from_disk_and_many_at_once(a, monkeypatch):
    import os

    monkeypatch.setattr("rollout.checkpoint.tensors.READ_BYTES", 1000)
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: read.append(preadv(*args)) or read[-1])
    for name, stored in read_files([f"{a.path}/model.safetensors"]):
        halves = [slice(size // 2, size) for size in stored.shape]
        for index in (tuple(halves), (halves[0], *(slice(0, size) for size in stored.shape[1:]))):
            read.clear()
            assert torch.equal(block := stored[index], a.weights[name][index])
            assert sum(read) == len(block) * a.weights[name][0].nbytes  # its rows, whole
            assert len(read) == -(-len(block) // max(1000 // a.weights[name][0].nbytes, 1)) or (
                len(read) == 1 and block.shape[1:] == stored.shape[1:]
            )
