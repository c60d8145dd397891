"""Whatever is wrong with an update, the old weights go on serving, bit for bit."""

import base64
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support.models import make_model, save_model, weights_of
from tests.support.server import Server
from tests.support.updates import EMBEDDING, HEAD, assert_refused

DAMAGE = {
    "shape": lambda w: w | {HEAD: w[HEAD][:-1]},
    "no parameter 'extra'": lambda w: {"extra": w[HEAD].clone()} | w,
    "missing 'lm_head.weight'": lambda w: {k: v for k, v in w.items() if k != HEAD},
    "not finite": lambda w: w | {HEAD: w[HEAD].index_fill(0, torch.tensor(150), torch.nan)},
    "not finite in torch.float32": lambda w: w | {HEAD: w[HEAD].double() * 1e300},
    "not a float": lambda w: w | {HEAD: w[HEAD].int()},
    "gather": lambda w: w | {EMBEDDING: torch.empty(0)},
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_bad_tensors_from_each_source(server, trainer, serving, b, tmp_path, cause):
    weights = DAMAGE[cause](b.weights)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert_refused(server.post("/update_weights", model_path=str(tmp_path)), cause)
    assert_refused(server.upload(weights), cause)
    assert_refused(trainer.send(weights), cause)
    assert serving() == "A" and server.info()["weight_version"] == "a"
    assert trainer.send(b.weights).status_code == 200  # the group is still in step
    assert serving() == "B"


def test_damaged_checkpoints(server, serving, b, tmp_path):
    def update(path):
        return server.post("/update_weights_from_disk", model_path=str(path))

    save_model(b.model, tmp_path / "sharded", max_shard_size="100KB")
    last = sorted((tmp_path / "sharded").glob("*.safetensors"))[-1]
    last.write_bytes(last.read_bytes()[:-10])
    assert_refused(update(last.parent), last.name)
    last.unlink()
    assert_refused(update(last.parent), last.name)
    assert_refused(update(tmp_path / "absent"), "absent")
    assert_refused(update("a\0b"), "neither a folder")
    torch.save(b.weights, tmp_path / "pytorch_model.bin")
    assert_refused(update(tmp_path), "--load-format pt")
    other = make_model("llama", attention_bias=True, rms_norm_eps=0.1)
    assert_refused(update(save_model(other, tmp_path / "other")), "rms_norm_eps")
    assert serving() == "A" and server.get("/model_info")["model_path"] != str(tmp_path)


def test_a_checkpoint_may_be_deleted_as_soon_as_the_update_answers(server, serving, b, tmp_path):
    folder = save_model(b.model, tmp_path / "step", max_shard_size="100KB")
    server.ok("/pause_generation")
    server.ok("/update_weights_from_disk", model_path=folder)
    held = [each.path for each in server.worker.open_files() + server.worker.memory_maps()]
    assert not [path for path in held if path.startswith(folder)]
    shutil.rmtree(folder)
    server.ok("/continue_generation")
    assert serving() == "B" and server.get("/model_info")["model_path"] == folder


def test_a_pickle_is_refused_and_never_loaded(server, tmp_path):
    class Harmless:
        def __reduce__(self):
            return Path.touch, (tmp_path / "loaded",)

    payload = pickle.dumps({"weights": Harmless()})
    for route in ("/update_weights", "/update_weights_from_tensor"):
        encoded = [base64.b64encode(payload).decode()]
        assert_refused(server.post(route, serialized_named_tensors=encoded), "safetensors")
        headers = {"content-type": "application/octet-stream"}
        assert_refused(server.http.post(route, content=payload, headers=headers), "safetensors")
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("source", ["disk", "tensor", "distributed"])
def test_bad_options_and_checksums(server_b, serving, push_b, source):
    assert_refused(push_b(source, in_flight="later"), "in_flight")
    assert_refused(push_b(source, check_sum="0"), "check_sum")
    assert_refused(push_b(source, checksum="0" * 16), server_b.checksum())
    assert serving() == "A"
    assert push_b(source, checksum=server_b.checksum()).status_code == 200


def test_tied_weights(tmp_path):
    old, new = (make_model("qwen3", seed, tie_word_embeddings=True).bfloat16() for seed in (1, 2))
    body = weights_of(new)
    matrix, from_disk = body.pop(EMBEDDING), save_model(new, tmp_path / "new")
    with Server(save_model(old, tmp_path / "old")) as server:
        server.ok("/update_weights", model_path=from_disk)
        expected = server.checksum()
        for names in ([EMBEDDING], [HEAD], [EMBEDDING, HEAD], [HEAD, EMBEDDING]):
            server.upload(weights_of(old))
            server.ok("/begin_weight_update")
            for bucket in [body] + [{name: matrix.float()} for name in names]:
                assert server.upload(bucket).status_code == 200
            server.ok("/end_weight_update")
            assert server.checksum() == expected
        assert_refused(server.upload(body | {EMBEDDING: matrix, HEAD: -matrix}), "tied")
        assert server.ok("/get_weights_by_name", name=HEAD, truncate_size=2) == matrix[:2].tolist()
