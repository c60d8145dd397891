"""On two ranks: sharded trainers step and push, and every token must keep the sampler's bits."""

import copy
import random
import tempfile

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from rollout import RolloutError
from tests.support.images import SLOT, encoded, noise, save_with_images
from tests.support.policy import PROMPTS, draw_sampling, for_eight_ranks
from tests.support.training import adapted, enable_checkpointing, parity
from trainer_bridge import LocalFleet, Policy, RolloutClient, RolloutStream, WeightSync, ranks

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
generator = random.Random(0)


class Collectives(TorchDispatchMode):
    """Records each one's name, and whether it is on the trainer's own group."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operations on plain tensors
        if op.namespace == "c10d":
            group = dist.ProcessGroup.unbox(
                next(x for x in args if isinstance(x, torch.ScriptObject))
            )
            self.seen.append((str(op), group.group_name == dist.group.WORLD.group_name))
        elif op.namespace == "_c10d_functional":
            self.seen.append((str(op), True))
        return op(*args, **kwargs or {})


def optimizer_of(model):
    return torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 1e-2)


def under_zero_3(model):
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000}
    config = settings | {"zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=optimizer_of(model), config=config)[0]
    return engine, lambda loss: (engine.backward(loss), engine.step())


def under_fsdp2(model):
    for unit in [*model.get_decoder().layers, model]:
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = optimizer_of(model)
    return model, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


def check(client, model, wrap, lora, rows):
    torch.manual_seed(0)
    model = adapted(model, target_modules=["q_proj", "o_proj"]) if lora else copy.deepcopy(model)
    model, step = wrap(enable_checkpointing(model))
    sync, policy = WeightSync(client, model, "tensor", adapter_only=lora == "apart"), Policy(model)
    # The filters leave a choice, or there would be no gradient.
    sampling = draw_sampling(generator) | {"top_k": 40, "top_p": 0.99, "min_p": 0, "temperature": 2}
    with RolloutStream(client, rows, parity, n=2, **sampling) as stream:
        for pushes in (True, False):
            with Collectives() as waiting:
                batch = stream.next_batch(2)
            assert waiting.seen and not any(is_own for _, is_own in waiting.seen)
            out = policy(batch)
            assert torch.equal(batch.exact, batch.loss_mask)
            assert torch.equal(out.logprobs, batch.logprobs), sampling
            step(-out.logprobs.sum())
            with torch.no_grad():  # the weights have moved on, so nothing is owed
                assert batch.compare(policy(batch).logprobs) > 0
            if pushes:
                sync.push()
        with pytest.raises(RolloutError, match=r"Call push\(\)"), torch.no_grad():
            policy(stream.next_batch(2))
    sync.close()


deepspeed.init_distributed("gloo")
with_and_without = [
    {"input_ids": [7, *SLOT, 8], "images": [encoded(noise(112, 56, 0))]},
    {"input_ids": PROMPTS[0]},
]
for family, tp_size, dtype, rows in [
    ("qwen3_moe", 8, "bfloat16", PROMPTS),
    ("qwen3_5_text", 4, "float16", PROMPTS),
    ("qwen3_vl", 2, "bfloat16", with_and_without),
]:
    plain = for_eight_ranks(family)
    with tempfile.TemporaryDirectory() as own:
        folder = ranks.on_rank_zero(lambda: save_with_images(plain, own))  # noqa: B023
        flags = [f"--tp-size={tp_size}", f"--dtype={dtype}", "--max-total-tokens=4096"]
        with LocalFleet(1, folder, flags) as fleet, RolloutClient(fleet.urls) as client:
            for wrap in (under_zero_3, under_fsdp2):
                for lora in (None, "merged", "apart"):
                    check(client, plain, wrap, lora, rows)
                if rows is with_and_without:  # so the ranks' work differs most
                    with Collectives() as recorded:
                        check(client, plain, wrap, None, rows)
                    first, second = ranks.all_gather(recorded.seen)
                    assert first == second and sum(is_own for _, is_own in first) > 50
dist.destroy_process_group()
