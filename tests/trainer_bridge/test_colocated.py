"""Shared memory, deltas, released servers, and servers that join in mid-run."""

import asyncio
import copy
import os
import struct
from unittest.mock import Mock

import msgspec
import pyarrow
import pytest
import torch

from rollout.checkpoint.delta import SUFFIX, bits_of, decode_delta, encode_delta
from rollout.checkpoint.shared_memory import SharedBuffer
from rollout.client.transaction import FleetTransaction
from rollout.errors import InvalidInput
from tests.support.device import gpu_only
from tests.support.families import tiny
from tests.support.models import make_model, save_model
from tests.support.server import Server, background, wait_until
from tests.support.training import nudge
from trainer_bridge import RolloutClient, WeightSync
from trainer_bridge.weights import catch_up
from trainer_bridge.weights.transports import Transport, choose_fillers

NORM = "model.norm.weight"


def step_some(model, share=0.01, seed=0):
    """Move that share of the elements by one step in the last place."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        bits_of(parameter.data).add_(torch.rand(parameter.shape, generator=generator) < share)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("share", [0, 0.01, 0.3])
def test_a_delta_is_lossless(dtype, share):
    old = torch.randn(300, 70, generator=torch.Generator().manual_seed(0)).to(dtype)
    new = torch.where(torch.rand(old.shape) < share, -old * 1.5, old)
    old[0, 0], new[0, 0] = 0.0, -0.0 if share else 0.0
    delta, changed = encode_delta(old, new)
    flips = decode_delta("x", delta, old.numel(), dtype, old.device).view(old.shape)
    assert torch.equal(bits_of(old) ^ flips, bits_of(new)) and changed == flips.count_nonzero()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    model = make_model(hidden_size=256, intermediate_size=1024).bfloat16()
    with Server(save_model(model, tmp_path_factory.mktemp("wide")), "--tp-size", "2") as running:
        yield model, running


@pytest.mark.parametrize("transport", ["tensor", "distributed", "disk"])
def test_deltas_on_two_ranks(wide, transport):
    model, server = copy.deepcopy(wide[0]), wide[1]
    size = sum(each.nbytes for each in model.parameters())
    with RolloutClient(server.url) as client:
        pusher = WeightSync(client, model, transport, delta=True, bucket_bytes=2**20)
        step_some(model)
        push = pusher.push()
        assert push.bytes_sent < 0.015 * size and 0.009 < push.changed_share < 0.011
        assert push.checksum == server.checksum()
        model.model.layers[0].mlp.up_proj.weight.data.normal_()
        assert pusher.push().bytes_sent == pytest.approx(256 * 1024 * 2, rel=0.01)
        server.upload({NORM: torch.zeros(256)}, partial=True).raise_for_status()  # another base
        push = pusher.push()
        assert (push.bytes_sent, push.checksum) == (size, server.checksum())
        pusher.close()


def test_a_bad_delta_leaves_the_old_weights(server, a):
    old, before = a.weights[NORM], server.checksum()
    new = old.clone()
    new[3] += 1
    good, _ = encode_delta(old, new)
    past_the_end = bytes([len(old)] + [0] * 7 + [1] * 4)
    content = struct.pack("<QQB", len(old), 1, 4) + pyarrow.compress(past_the_end, "zstd", True)
    bad_index = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    assert "base_checksum" in server.upload({NORM + SUFFIX: good}, partial=True).text
    assert server.post("/begin_weight_update", base_checksum="0" * 16).status_code == 409
    for delta, cause in ((good[:-3], "cut off"), (good[:5], "cut off"), (bad_index, "index")):
        server.ok("/begin_weight_update", base_checksum=before)
        assert cause in server.upload({NORM + SUFFIX: delta}).text
        assert server.post("/end_weight_update", partial=True).status_code >= 400
        assert server.checksum() == before


def test_a_push_in_shared_memory_while_released(server, client, policy):
    pusher = WeightSync(client, policy, "shared", bucket_bytes=2**15)
    options = {"max_new_tokens": 1500, "ignore_eos": True, "sampling_seed": 1}
    expected = client.generate([5], **options)
    sample = background.submit(client.generate, [5], **options)
    wait_until(lambda: server.info()["num_used_tokens"] > 32)
    with pytest.raises(KeyError), client.released():
        pusher.push()
        assert server.info()["state"] == "released" and not sample.done()
        raise KeyError
    assert sample.result().logprobs == expected.logprobs
    assert set(sample.result().versions) == {"0", "1"}
    with client.released():
        with client.released(), pytest.raises(InvalidInput, match="released"):
            client.add_server("http://127.0.0.1:1")
        assert server.info()["state"] == "released"
        nudge(policy)
        push = pusher.push()
    assert (server.info()["state"], server.checksum()) == ("serving", push.checksum)
    pusher.close()
    descriptors = (f"/proc/{pid}/fd" for pid in (os.getpid(), server.worker.pid))
    links = [os.path.realpath(x.path) for folder in descriptors for x in os.scandir(folder)]
    assert not any("rollout-bucket" in link for link in links)


@pytest.mark.parametrize("transport", ["shared", "tensor"])
def test_a_bucket_is_filled_while_the_one_before_is_staged(
    server, client, policy, transport, monkeypatch
):
    pusher = WeightSync(client, policy, transport, bucket_bytes=2**15)
    stage, fill, filled, overlaps = FleetTransaction.stage, Transport.fill, [], []

    async def late_stage(self, body):
        if not overlaps:  # hold the first bucket back until the second has been filled
            overlaps.append(await asyncio.to_thread(wait_until, lambda: len(filled) == 2))
        await stage(self, body)

    monkeypatch.setattr(FleetTransaction, "stage", late_stage)
    monkeypatch.setattr(Transport, "fill", lambda *x: filled.append(fill(*x)) or filled[-1])
    nudge(policy)
    assert pusher.push().checksum == server.checksum() and overlaps == [True]


def test_a_handle_names_only_a_buffer_on_this_host(server, a, tmp_path):
    buffer, before = SharedBuffer(4096, torch.device("cpu")), server.checksum()
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for change, shape, cause in (
        ({"host": "elsewhere"}, a.weights[NORM].shape, "this server's host"),
        ({"secret": "0"}, a.weights[NORM].shape, "no buffer for weights"),
        ({"gpu": "another"}, a.weights[NORM].shape, "this server's host"),
        ({"descriptor": pipe}, a.weights[NORM].shape, "no buffer for weights"),
        ({}, [2000], "past the end"),
    ):
        handle = msgspec.to_builtins(buffer.handle) | change
        body = {"buffers": [handle], "dtype": "torch.float32", "shapes": {NORM: list(shape)}}
        assert cause in server.post("/update_weights", partial=True, **body).text
    os.close(pipe)
    assert server.checksum() == before


@pytest.mark.parametrize(
    ("servers_gpus", "expected"),
    [
        (["g1", "some-host/g3", "g1"], (True, {0, 1, 3})),
        (["g1", "g9"], (False, {0, 2})),  # no rank is on g9
        ([], (False, {0, 2})),
    ],
)
def test_which_ranks_fill_a_shared_buffer(servers_gpus, expected):
    places = [("a", "g0"), ("a", "g1"), ("b", "g2"), ("b", "g3")]
    assert choose_fillers(places, servers_gpus) == expected


@gpu_only
def test_a_shared_push_stays_on_the_gpu(server, client, policy):
    pusher = WeightSync(client, policy.cuda(), "shared", bucket_bytes=2**15)
    with client.released():
        nudge(policy)
        push = pusher.push()
    assert server.checksum() == push.checksum
    assert [bool(handle.gpu) for handle in pusher._transport.handles] == [True]
    assert not any(pusher._transport._buffers)


def test_ctrl_c_in_a_push_leaves_nothing_behind(server, client, policy, tmp_path, monkeypatch):
    pusher = WeightSync(client, policy, "disk", folder=tmp_path)
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(pusher._sender, "commit", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        pusher.push()
    assert set(tmp_path.iterdir()) <= before and not client.fleet.updating.locked()


def test_deltas_are_refused_where_they_save_nothing(client, policy):
    with pytest.raises(InvalidInput, match="delta"):
        WeightSync(client, policy, "shared", delta=True)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_a_server_that_joins_catches_up_from_a_peer(family, tmp_path, monkeypatch):
    monkeypatch.setattr(catch_up, "BUCKET_BYTES", 2**16)
    path, flags = save_model(model := tiny(family), tmp_path), ["--skip-tokenizer-init"]
    with (
        Server(path, *flags, "--tp-size", "2") as peer,
        Server(path, *flags, "--load-format", "dummy") as new,
        RolloutClient(peer.url) as client,
    ):
        earlier = WeightSync(client, model, "tensor")
        pusher = WeightSync(client, model, "tensor", delta=True)
        earlier.close()
        step_some(model)
        push = pusher.push()
        assert push.changed_share < 0.02
        new.ok("/update_weight_version", new_version="500")  # from another run
        client.add_server(new.url)
        wait_until(lambda: new.info()["weight_version"] == "1")
        assert new.checksum() == push.checksum
        client.remove_server(peer.url)
        assert client.generate([5], max_new_tokens=2).weight_version == "1"
        assert pusher.push().servers == [new.url] and peer.info()["weight_version"] == "1"
        with pytest.raises(InvalidInput, match="only server"):
            client.remove_server(new.url)


def test_catching_up_tries_again_after_a_peer_s_passing_failure(
    server, second, client, policy, caplog
):
    push = WeightSync(client, policy, "tensor").push()
    # A peer whose weights are not the pushed ones fails the checksum of the first try.
    server.upload({NORM: torch.zeros(64)}, partial=True, weight_version="1").raise_for_status()
    client.add_server(second.url)
    wait_until(lambda: "could not catch up" in caplog.text)
    mended = {NORM: policy.model.norm.weight.detach()}
    server.upload(mended, partial=True, weight_version="1").raise_for_status()
    wait_until(lambda: second.checksum() == push.checksum)
