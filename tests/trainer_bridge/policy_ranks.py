"""On two ranks: two steps of SGD through `Policy`, against transformers' autograd on one."""

import copy
import json
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

from tests.support.policy import random_batch, tiny, total_logprob
from tests.support.training import adapted, enable_checkpointing
from trainer_bridge import Policy
from trainer_bridge.policy import targets

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
targets.LOGITS_AT_ONCE = 300 * 17  # so that the ranks differ in their number of chunks too


def error_of(model, stage):
    """The error of the weights' change, relative to that change."""
    batch, expected = random_batch(), copy.deepcopy(model)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000}
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    settings |= {"zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    plain, own = (
        torch.optim.SGD([x for x in each.parameters() if x.requires_grad], 1e-3)
        for each in (expected, model)
    )
    engine = deepspeed.initialize(model=model, optimizer=own, config=settings)[0]
    policy, micro = Policy(engine), batch.micro_batches(7, keep_groups=True)[dist.get_rank()]
    for _ in range(2):
        with torch.no_grad():
            reference = policy(micro).logprobs
        out = policy(micro)
        assert torch.equal(out.logprobs, reference)
        engine.backward(out.logprobs.sum() * 2)
        engine.step()
        total_logprob(expected, batch).backward()
        plain.step()
        plain.zero_grad()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        found, wanted = (
            torch.nn.utils.parameters_to_vector(x.parameters()) for x in (model, expected)
        )
    return float((found - wanted).norm() / (wanted - before).norm())


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
errors = {f"stage {stage}": error_of(tiny("qwen3"), stage) for stage in range(4)}
errors["checkpointed"] = error_of(enable_checkpointing(tiny("qwen3")), 3)
errors["LoRA"] = error_of(enable_checkpointing(adapted(tiny("llama"))), 3)
errors["Qwen3.5"] = error_of(tiny("qwen3_5_moe_text"), 3)
if dist.get_rank() == 0:
    Path(sys.argv[1]).write_text(json.dumps(errors))
dist.destroy_process_group()
