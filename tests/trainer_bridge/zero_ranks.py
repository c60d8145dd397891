"""Run by torchrun from test_deepspeed.py: `zero_ranks.py CHECKPOINT URL`. Every rank checks."""

import sys

import deepspeed
import httpx
import peft
import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from rollout import RolloutError
from tests.support.training import ROWS, SHORT, parity, trainer_logprobs
from trainer_bridge import RolloutClient, RolloutStream, WeightSync
from trainer_bridge.ranks import all_gather
from trainer_bridge.weights.sender import Sender
from trainer_bridge.weights.transports import Transport

path, url = sys.argv[1:]
BUCKET = 40000


def make_engine(stage, with_lora=False):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(path)
    if with_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_and_compare(client, engine, transport, **options):
    sync, checksums = WeightSync(client, engine, transport, bucket_bytes=BUCKET, **options), set()
    with RolloutStream(client, ROWS, parity, temperature=0.7, **SHORT) as stream:
        for _ in range(3):
            batch = stream.next_batch(groups=4)
            shares = all_gather(set(batch.group_ids.tolist()))
            assert len(batch) == 6 and not shares[0] & shares[1]
            logprobs = trainer_logprobs(engine, batch, 0.7)
            assert batch.compare(logprobs) < 1e-3
            engine.backward(-(logprobs * batch.loss_mask).mean())
            engine.step()
            checksums.add(sync.push().checksum)
    assert len(checksums) == 3
    return sync


def count_switches():
    count = httpx.get(f"{url}/server_info", trust_env=False).json()["totals"]["switches"]
    dist.barrier()  # rank 0 must not push before the other has asked
    return count


def check_one_bucket_at_a_time(engine, sync):
    def whole_bytes():
        return sum(parameter.nbytes for parameter in engine.parameters())

    taken, sent, take, send = [], [], Transport.fill, Sender.send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transport, "fill", lambda *args: taken.append(whole_bytes()) or take(*args))
        patch.setattr(Sender, "send", lambda *args: sent.append(whole_bytes()) or send(*args))
        sync.push()
    if dist.get_rank() == 0:
        largest = max(4 * parameter.ds_numel for parameter in engine.parameters())
        assert len(taken) > 5 and max(taken) <= max(BUCKET, largest)
        assert set(sent) == {0}  # no gather is open during a broadcast


def check_that_errors_reach_every_rank(client, engine):
    with pytest.raises(RolloutError, match="no parameter 'wrong"):
        WeightSync(client, engine, rename=lambda name: f"wrong.{name}")
    WeightSync(client, engine)
    with RolloutStream(client, ROWS, lambda *_: 1 / 0, **SHORT) as stream:
        with pytest.raises(ValueError, match="multiple of the 2 ranks"):
            stream.next_batch(groups=3)
        with pytest.raises(RolloutError, match="ZeroDivisionError"):
            stream.next_batch(groups=2)
    with (
        RolloutClient("127.0.0.1:1", timeout=0.5) as lonely,
        pytest.raises(RolloutError, match="no server"),
    ):
        WeightSync(lonely, engine)


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # as in the example
deepspeed.init_distributed("gloo")
with RolloutClient(url) as client:
    for stage, transport in enumerate(["disk", "tensor", "distributed"]):
        train_and_compare(client, make_engine(stage), transport)
    train_and_compare(client, make_engine(3, with_lora=True), "tensor")
    switches = count_switches()
    train_and_compare(client, make_engine(3, with_lora=True), "tensor", adapter_only=True)
    assert count_switches() == switches + 1  # the base's shards are found unchanged
    sharded = make_engine(3)
    check_one_bucket_at_a_time(sharded, train_and_compare(client, sharded, "distributed"))
    check_that_errors_reach_every_rank(client, sharded)
assert httpx.get(f"{url}/server_info", trust_env=False).json()["weight_update"] is None
print(f"rank {dist.get_rank()} passed")
dist.destroy_process_group()
