"""Updates of many buckets: between begin and end, or during a pause."""

import hashlib
import random
import threading

import pytest
import safetensors.torch
import torch

from rollout.checkpoint.checksum import (
    copy_with_digest,
    digest_term,
    format_checksum,
    tensor_digest,
)
from tests.support.group import Trainer
from tests.support.server import Server, background, wait_until
from tests.support.updates import DISTRIBUTED, HEAD, PROBE, PROMPT, TENSOR, assert_refused


def halves(weights):
    items = list(weights.items())
    return dict(items[::2]), dict(items[1::2])


def test_one_tensor_per_bucket_in_any_order_from_any_source(server, server_b, trainer, serving, b):
    names = random.Random(0).sample(list(b.weights), len(b.weights))
    other = Trainer(server.post, "two")
    server.ok("/begin_weight_update")
    for index, name in enumerate(names):
        send = [server.upload, trainer.send, other.send][index % 3]
        assert send({name: b.weights[name].double()}).json()["weight_version"] == "a"
    server.ok("/end_weight_update", check_only=True, checksum=server_b.checksum())
    assert serving() == "A"
    switches = server.info()["totals"]["switches"]
    assert server.ok("/end_weight_update")["weight_version"] == str(switches + 1)
    assert serving() == "B"
    assert_refused(server.post("/end_weight_update"), "no update is open")


def test_a_failed_transaction_refuses_its_later_buckets(server, trainer, serving, b):
    first, second = halves(b.weights)
    faults = {
        "twice": lambda: server.upload(first),
        "two labels": lambda: server.upload(second, weight_version="other"),
        "shape": lambda: trainer.send({HEAD: torch.ones(3)}),
    }
    for cause, fault in faults.items():
        server.ok("/begin_weight_update")
        server.upload(first, weight_version="b")
        assert_refused(fault(), cause)
        assert_refused(trainer.send(b.weights), cause)
        assert_refused(server.upload(b.weights, TENSOR), cause)
    assert_refused(server.post("/end_weight_update", partial=True), "shape")
    assert serving() == "A" and server.info()["weight_update"] is None


def test_abort_and_a_refused_end_both_drop_what_was_staged(server, serving, b):
    first, second = halves(b.weights)
    for route, body in [
        ("/abort_weight_update", {}),
        ("/end_weight_update", {"check_only": True}),
        ("/end_weight_update", {"in_flight": 1}),
    ]:
        server.ok("/begin_weight_update")
        assert_refused(server.post("/begin_weight_update"), "under way", 409)
        server.upload(first)
        server.post(route, **body)
        assert_refused(server.upload(second), "missing")
    assert serving() == "A"


def test_partial_updates_and_their_checksums(server, server_b, serving, a, b):
    first, second = halves(b.weights)
    mixed = format_checksum(tensor_digest(*item) for item in (a.weights | first).items())
    assert server.upload(first, partial=True, checksum=mixed).status_code == 200
    assert server.checksum() == server.ok("/weights_checker")["checksum"] == mixed
    assert server.upload(second, TENSOR, partial=True).status_code == 200
    assert serving() == "B"


def test_the_checksum_sees_names_positions_and_bits_and_adds_up():
    tensor = torch.randn(40, 30).bfloat16()
    whole, flipped = tensor_digest("w", tensor), tensor.clone()
    flipped.view(torch.int16)[7, 9] ^= 1
    others = [flipped, tensor.flip(0), tensor.flip(1), -tensor]
    assert whole not in [tensor_digest("v", tensor), *(tensor_digest("w", t) for t in others)]
    blocks = [(tensor[:11], 0, 0), (tensor[11:, :4], 11, 0), (tensor[11:, 4:], 11, 4)]
    assert format_checksum(int(digest_term("w", *block)) for block in blocks) == format_checksum(
        [whole]
    )


@pytest.mark.parametrize("served", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sent", [torch.bfloat16, torch.float32], ids=str)
def test_the_one_pass_casts_as_torch_does_and_follows_the_checksum_s_formula(sent, served):
    def multiplier(label, place):
        key = int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], "little")
        mixed = (key + place * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            mixed = (mixed ^ mixed >> shift) * factor % 2**64
        return mixed | 1

    source = (torch.randn(5, 77) * torch.logspace(-9, 4, 77)).to(sent)
    target = torch.empty_like(source, dtype=served)
    digest, is_finite = copy_with_digest("w", target, source, 3, 9)
    assert torch.equal(target, source.to(served)) and is_finite
    rows = target.view(torch.int32 if served.itemsize == 4 else torch.int16).tolist()
    expected = sum(
        (bits + 1) * multiplier("w/row", row) * multiplier("w/column", column)
        for row, own in enumerate(rows, 3)
        for column, bits in enumerate(own, 9)
    )
    assert format_checksum([int(digest)]) == format_checksum([expected])
    for value in (torch.nan, -torch.inf, 1e5):
        source[4, 76] = value
        assert copy_with_digest("w", target, source)[1] == source.to(served).isfinite().all()


def test_buckets_during_a_pause_switch_together(server, trainer, serving, b):
    before, (first, second) = server.checksum(), halves(b.weights)
    server.ok("/pause_generation")
    assert trainer.send(first, DISTRIBUTED, weight_version="b").status_code == 200
    server.ok("/pause_generation", mode="in_place")
    assert server.upload(second, TENSOR, weight_version="b").status_code == 200
    assert server.checksum() == before
    server.ok("/continue_generation")
    assert serving() == "B" and server.info()["weight_version"] == "b"


def test_after_a_failure_during_a_pause_continue_fails_until_it_is_cleared(
    server, trainer, serving, b
):
    for clearing in ("/pause_generation", "/abort_weight_update"):
        server.ok("/pause_generation")
        trainer.send(halves(b.weights)[0], DISTRIBUTED)
        assert_refused(trainer.send({"unknown": torch.ones(2)}, DISTRIBUTED), "unknown")
        for _ in range(2):
            assert_refused(server.post("/continue_generation"), "unknown")
        assert server.info()["state"] == "paused"
        server.ok(clearing)
        server.ok("/continue_generation")
        assert serving() == "A"


def test_labels(server, trainer, b):
    running = server.start_endless(PROMPT)
    assert server.ok("/update_weight_version", new_version="x")["new_version"] == "x"
    assert running.result()["meta_info"]["weight_version"] == "a"
    assert server.generate(PROMPT, **PROBE)["meta_info"]["weight_version"] == "x"
    server.ok("/pause_generation")
    trainer.send(b.weights, DISTRIBUTED)
    server.ok("/update_weight_version", new_version="y")
    assert server.info()["weight_version"] == "x"  # the old weights never get the new label
    server.ok("/continue_generation")
    assert server.info()["weight_version"] == "y"


def test_an_upload_that_outlives_its_transaction_is_no_new_update(server, serving, b):
    content, go_on = safetensors.torch.save(b.weights), threading.Event()

    def slowly():
        yield content[:1000]
        go_on.wait()
        yield content[1000:]

    headers = {"content-type": "application/octet-stream"}
    upload = background.submit(server.http.post, TENSOR, content=slowly(), headers=headers)
    wait_until(lambda: server.info()["weight_update"])
    assert_refused(server.post("/update_weights", model_path=b.path), "under way", 409)
    server.ok("/abort_weight_update")
    go_on.set()
    assert_refused(upload.result(), "has ended")
    assert serving() == "A"


def test_silence_fails_a_transaction_and_a_broadcast(a, b):
    with Server(a.path, "--weight-update-timeout", "2") as server:
        before, (first, second) = server.checksum(), halves(b.weights)
        server.ok("/begin_weight_update")
        server.upload(first)
        wait_until(lambda: server.info()["weight_update"]["failure"])
        assert_refused(server.upload(second, TENSOR), "--weight-update-timeout")
        server.ok("/abort_weight_update")

        trainer = Trainer(server.post)
        assert_refused(trainer.announce(b.weights).result(), "group is closed")
        assert server.checksum() == before
        assert Trainer(server.post).send(b.weights).status_code == 200


def test_calls_that_race_a_continue(server, b):
    for _ in range(20):
        server.ok("/pause_generation")
        server.upload(b.weights, TENSOR, weight_version="new")
        racing = [background.submit(server.post, "/continue_generation")]
        server.ok("/update_weight_version", new_version="newest")
        racing.pop().result()
        assert server.info()["weight_version"] == "newest"
        server.ok("/pause_generation")
        racing = [background.submit(server.post, "/continue_generation")]
        server.upload(b.weights, TENSOR)
        racing.pop().result()
        assert (server.info()["weight_update"] or {"failure": "none is open"})["failure"]
        server.ok("/abort_weight_update")


def test_a_transaction_id_binds_its_calls(server, b):
    stale = server.ok("/begin_weight_update")["transaction_id"]
    server.ok("/abort_weight_update")
    assert_refused(server.upload(b.weights, transaction_id=stale), "has ended")
    server.ok("/begin_weight_update")
    server.ok(f"/abort_weight_update?transaction_id={stale}")
    assert server.info()["weight_update"]
    assert_refused(server.post("/end_weight_update?checksum=0"), "JSON body")
