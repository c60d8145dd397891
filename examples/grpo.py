"""A training loop of one's own: GRPO on DeepSpeed, sampling one version ahead.

    torchrun --nproc-per-node 1 examples/grpo.py MODEL prompts.jsonl out [STEPS]

Each row has a prompt and a numeric `answer`. `rollout train` is this loop with all its options.
"""

import sys

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from trainer_bridge import LocalFleet, Policy, RolloutClient, RolloutStream, RunLog, WeightSync

GROUPS, MAX_NEW_TOKENS, LEARNING_RATE = 8, 64, 1e-6
MAX_WEIGHT = 2.0  # of a token that older weights sampled
DEEPSPEED = {
    "train_micro_batch_size_per_gpu": 1,  # the loop decides where an update ends
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2},
    "zero_allow_untested_optimizer": True,
}
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do on a CPU


def train_on(engine, policy, batch):
    micro_batches, total = batch.micro_batches(tokens=4096), 0.0
    for micro_batch in micro_batches:
        engine.set_gradient_accumulation_boundary(micro_batch is micro_batches[-1])
        logprobs = policy(micro_batch).logprobs  # [rows, width], 0 outside the loss mask
        micro_batch.compare(logprobs)
        weights = (logprobs.detach() - micro_batch.logprobs).exp().clamp(max=MAX_WEIGHT)
        loss = -(weights * micro_batch.advantages[:, None] * logprobs).sum() / batch.stats["tokens"]
        engine.backward(loss * dist.get_world_size())  # DeepSpeed takes the mean over ranks
        engine.step()
        total += loss.item()
    return total


def main(model_path, prompts, output, steps=100):
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=DEEPSPEED)[0]
    policy = Policy(engine)
    flags = ["--mem-fraction-static=0.5", "--log-level=warning"]
    options = {"max_staleness": 1, "max_new_tokens": MAX_NEW_TOKENS}
    with (
        LocalFleet(1, model_path, flags) as fleet,
        RolloutClient(fleet.urls) as client,
        RolloutStream(client, prompts, "numeric", **options) as stream,
        RunLog(output) as log,
    ):
        sync = WeightSync(client, engine, "shared")
        for step in range(int(steps)):
            batch = stream.next_batch(GROUPS).to(engine.device)
            loss = train_on(engine, policy, batch)
            line = log.step(step, batch, sync.push(), loss=loss)
            if dist.get_rank() == 0:
                print(f"step {step}  reward {line['reward']:.3f}  gap {line['logprob_gap']}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
