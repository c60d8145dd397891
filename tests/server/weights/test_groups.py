"""Side process groups: their forms of broadcast, and trainers that die."""

import contextlib
import signal
import subprocess
import sys

import pytest
import torch

from tests.support.group import Trainer, describe
from tests.support.server import Server, finish, has_ended, wait_until
from tests.support.updates import DISTRIBUTED, HEAD, PROBE, PROMPT, assert_refused

DYING_TRAINER = """
import os, sys, httpx, safetensors.torch, torch
from tests.support.group import Trainer

url, path, moment, signal = sys.argv[1:]
weights = safetensors.torch.load_file(path + "/model.safetensors")
http = httpx.Client(base_url=url, timeout=None, trust_env=False)
trainer = Trainer(lambda route, **body: http.post(route, json=body))
huge = torch.zeros(2**27)
trainer.announce(weights | {"huge": huge})
for tensor in list(weights.values())[: None if moment == "inside" else 5]:
    trainer.broadcast(tensor)
if moment == "inside":  # a tensor that is too large to have arrived by the time of the signal
    work = trainer.group.broadcast(huge, 0)
    http.get("/server_info")
os.kill(os.getpid(), int(signal))
"""


@pytest.mark.parametrize(
    ("moment", "number"),
    [("between", signal.SIGKILL), ("inside", signal.SIGKILL), ("between", signal.SIGSTOP)],
)
def test_a_trainer_that_dies_in_mid_broadcast_costs_only_its_group(
    server, serving, b, moment, number
):
    command = [sys.executable, "-c", DYING_TRAINER, server.url, b.path, moment, str(int(number))]
    process = subprocess.Popen(command)
    try:
        if number == signal.SIGKILL:
            assert process.wait() == -signal.SIGKILL
            wait_until(lambda: server.info()["weight_update"] is None)
        else:
            wait_until(lambda: server.info()["weight_update"])
            assert server.ok("/interrupt") == {"num_interrupted_requests": 0}
        assert serving() == "A"
        assert Trainer(server.post).send(b.weights).status_code == 200
        assert serving() == "B"
    finally:
        process.kill()
        process.wait()


def test_an_abort_ends_a_receive_whose_sender_has_stopped(server, trainer, serving, b):
    server.ok("/begin_weight_update")
    waiting = trainer.announce(b.weights)
    trainer.broadcast(next(iter(b.weights.values())))
    server.ok("/abort_weight_update")
    assert waiting.result().status_code >= 400 and serving() == "A"
    assert server.post("/update_weights", model_path=b.path).status_code == 200
    assert serving() == "B"


def test_a_flattened_bucket_of_mixed_dtypes(server, trainer, a, b):
    norm = "model.norm.weight"
    bucket = {norm: b.weights[norm].bfloat16(), HEAD: b.weights[HEAD].double()}
    options = {"load_format": "flattened_bucket", "partial": True}
    assert trainer.send(bucket, DISTRIBUTED, **options).status_code == 200
    for name, tensor in bucket.items():
        assert server.ok("/get_weights_by_name", name=name) == tensor[:100].float().tolist()


def test_the_old_form_with_one_tensor(server, b):
    trainer = Trainer(server.post, "weight_update_group")
    body = {key[:-1]: value[0] for key, value in describe({HEAD: b.weights[HEAD]}).items()}
    body["partial"] = True
    answer = trainer.announce({}, DISTRIBUTED, **body, names=None, dtypes=None, shapes=None)
    trainer.broadcast(b.weights[HEAD])
    assert answer.result().status_code == 200
    assert server.ok("/get_weights_by_name", name=HEAD) == b.weights[HEAD][:100].tolist()


def test_a_broadcast_is_received_even_when_another_update_is_under_way(
    server, trainer, serving, a, b
):
    slow = Trainer(server.post, "slow")
    first = slow.announce(b.weights)
    wait_until(lambda: server.info()["weight_update"])
    assert_refused(trainer.send(a.weights), "under way", 409)
    assert finish(server.generate(PROMPT, **PROBE)) == "length"
    for tensor in b.weights.values():
        slow.broadcast(tensor)
    assert first.result().status_code == 200 and serving() == "B"


def test_a_name_returns_after_it_is_destroyed(server, trainer, b):
    server.ok("/destroy_weights_update_group", group_name="trainer")
    assert_refused(server.post("/destroy_weights_update_group", group_name="trainer"), "no group")
    assert_refused(trainer.announce(b.weights).result(), "no group")
    assert Trainer(server.post).send(b.weights).status_code == 200


def test_a_restarted_trainer_may_begin_again(server, trainer, serving, b):
    server.ok("/begin_weight_update")
    trainer.send({HEAD: b.weights[HEAD]})
    restarted = Trainer(server.post)
    assert server.info()["weight_update"] is None
    server.ok("/begin_weight_update")
    restarted = Trainer(server.post)  # this time it died before its first bucket
    server.ok("/begin_weight_update")
    restarted.send(b.weights)
    server.ok("/end_weight_update")
    assert serving() == "B"


@pytest.mark.skipif(torch.cuda.is_available(), reason="the server would be on the GPU")
def test_bad_joins_and_announcements(server, trainer):
    join = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
    for change, cause in [
        ({}, "gloo"),
        ({"rank_offset": 2}, "rank_offset"),
        ({"master_port": "x"}, "master_port"),
    ]:
        assert_refused(server.post("/init_weights_update_group", **join | change), cause)
    for change, cause in [
        ({"dtypes": ["load"]}, "dtypes"),
        ({"shapes": []}, "same length"),
        ({"shapes": [[2**40] * 2]}, "--max-update-bytes"),
    ]:
        assert_refused(trainer.announce({HEAD: torch.ones(1)}, **change).result(), cause)
        # Its broadcast may be on the way, and must not be taken for the next bucket's.
        assert_refused(trainer.announce({HEAD: torch.ones(1)}).result(), "no group")
        trainer = Trainer(server.post)


def test_a_broadcast_that_is_shorter_than_declared_is_refused(server, trainer, serving, b):
    answer = trainer.announce({HEAD: b.weights[HEAD]}, partial=True)
    trainer.broadcast(b.weights[HEAD].bfloat16())
    assert_refused(answer.result(), "not finite")
    assert serving() == "A"


@pytest.mark.parametrize("load_format", [None, "flattened_bucket"])
def test_a_broadcast_that_is_longer_than_declared_fails_only_its_update(
    server, trainer, serving, b, load_format
):
    running = server.start_endless(PROMPT)
    answer = trainer.announce({HEAD: b.weights[HEAD]}, partial=True, load_format=load_format)
    with contextlib.suppress(RuntimeError):  # the sender may notice that its peer has gone
        trainer.broadcast(b.weights[HEAD].double())
    assert_refused(answer.result(), "longer than declared")
    assert serving() == "A" and not running.done()
    assert Trainer(server.post).send(b.weights).status_code == 200
    assert serving() == "B"


def test_the_processes_that_receive_broadcasts_end_with_a_killed_server(a):
    with Server(a.path) as server:
        trainer = Trainer(server.post)
        trainer.announce(a.weights)
        wait_until(lambda: server.info()["weight_update"])
        relays = server.worker.children(recursive=True)
        server.worker.kill()
        wait_until(lambda: all(map(has_ended, relays)))
    assert len(relays) == 2


def test_a_short_bucket_is_refused_also_if_it_ends_with_a_skipped_tensor(a, b):
    norm = "model.norm.weight"
    with Server(a.path, "--is-embedding") as server:  # which has no use for the head
        before, trainer = server.checksum(), Trainer(server.post)
        bucket = {name: b.weights[name] for name in (norm, HEAD)}
        answer = trainer.announce(bucket, partial=True, load_format="flattened_bucket")
        trainer.broadcast(b.weights[norm][:10].clone())
        assert_refused(answer.result(), "shorter than declared")
        assert server.checksum() == before
