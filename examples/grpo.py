"""GRPO with the decoupled PPO objective, on DeepSpeed, sampling asynchronously from rollout.

torchrun --nproc-per-node 2 examples/grpo.py --config configs/grpo-tiny.yaml --output DIR
"""

import contextlib
import shutil

import deepspeed
import torch
import torch.distributed as dist
from grpo_setup import load_policy, plot_rewards, read_config, servers
from grpo_tasks import load_task

from trainer_bridge import Policy, RolloutClient, RolloutStream, RunLog, WeightSync


def train_on(engine, policy, batch, config):
    """Three policies meet here. The sampler's made the tokens, and may be some versions old.
    The proximal one, as of this step's start, anchors the clipping. The current one learns.
    """
    parts, total = batch.micro_batches(config.micro_batch, keep_groups=True), 0.0
    per_update = -(-len(parts) // config.updates_per_batch)
    # A mean over all ranks' tokens. DeepSpeed divides by the ranks and by its accumulation steps.
    usual_parts = engine.gradient_accumulation_steps() * config.updates_per_batch
    scale = dist.get_world_size() * usual_parts / max(batch.stats["tokens"], 1)
    anchors = [None] * len(parts)
    if config.updates_per_batch > 1:
        with torch.no_grad():
            anchors = [policy(part).logprobs for part in parts]

    for done, (part, anchor) in enumerate(zip(parts, anchors, strict=True), 1):
        engine.set_gradient_accumulation_boundary(done % per_update == 0 or done == len(parts))
        current = policy(part).logprobs
        proximal = current.detach() if anchor is None else anchor
        part.compare(proximal)
        advantage = part.advantages[:, None]
        ratio = ((current - proximal) * part.loss_mask).exp()
        clipped = torch.minimum(
            ratio * advantage, ratio.clamp(1 - config.clip, 1 + config.clip) * advantage
        )
        staleness_weight = (proximal - part.logprobs).exp().clamp(max=config.max_weight)
        loss = -(staleness_weight * clipped * part.loss_mask).sum() * scale
        engine.backward(loss)
        engine.step()
        total += loss.item() / usual_parts
    return total


def make_engine(config):
    model = load_policy(config)
    rows = config.groups * config.n // dist.get_world_size()
    parts, leftover = divmod(rows, config.micro_batch * config.updates_per_batch)
    if leftover:
        raise SystemExit(f"micro_batch x updates_per_batch must divide a rank's {rows} samples")
    settings = {
        "train_micro_batch_size_per_gpu": config.micro_batch,
        "gradient_accumulation_steps": parts,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": config.zero_stage} | config.zero_options,
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": config.dtype == "bfloat16"},
    }
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, weight_decay=0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def save_checkpoint(engine, config, step, stream):
    folder = config.output / "checkpoints"
    state = {"next_step": step, "position": stream.position()}
    engine.save_checkpoint(folder, f"step-{step}", state, save_latest=False)
    dist.barrier()
    if dist.get_rank() == 0:  # by renaming, so that a kill never leaves `latest` half written
        (folder / "latest.new").write_text(f"step-{step}")
        (folder / "latest.new").replace(folder / "latest")
        for older in set(folder.glob("step-*")) - {folder / f"step-{step}"}:
            shutil.rmtree(older)


def main():
    config = read_config()
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    engine, task = make_engine(config), load_task(config)
    policy = Policy(engine)
    state = {"next_step": 0, "position": None}
    if config.resume and (config.output / "checkpoints" / "latest").exists():
        state = engine.load_checkpoint(config.output / "checkpoints")[1]
    first = state["next_step"]

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        log = enter(
            RunLog(config.output, resume_at=first if config.resume else None, wandb=config.wandb)
        )
        client = enter(RolloutClient(enter(servers(config))))
        sync = enter(
            contextlib.closing(
                WeightSync(client, engine, config.transport, version=first, delta=config.delta)
            )
        )
        stream = enter(
            RolloutStream(
                client,
                task.train,
                task.reward,
                n=config.n,
                max_staleness=config.max_staleness,
                seed=config.seed,
                position=state["position"],
                temperature=config.temperature,
                max_new_tokens=config.max_new_tokens,
                **task.sampling,
            )
        )

        def held_out(name):
            return {name: stream.evaluate(task.held_out).stats["reward"]} if task.held_out else {}

        for step in range(first, config.steps):
            figures = held_out("held_out_before") if step == 0 else {}
            batch = stream.next_batch(config.groups).to(engine.device)
            with client.released() if config.colocated else contextlib.nullcontext():
                figures["loss"] = train_on(engine, policy, batch, config)
                push = sync.push() if config.push else None
            is_last = step + 1 == config.steps
            figures |= held_out("held_out_after") if is_last else {}
            line = log.step(step, batch, push, **figures)
            if dist.get_rank() == 0:
                shown = ("reward", "staleness_max", "logprob_gap", "tokens_per_second", *figures)
                values = [f"{key} {line[key]:.3g}" for key in shown if line[key] is not None]
                print(f"step {step:3}", *values, sep="  ", flush=True)
            if config.save_every and (is_last or (step + 1) % config.save_every == 0):
                save_checkpoint(engine, config, step + 1, stream)
    if dist.get_rank() == 0:
        plot_rewards(config.output)
        print(f"Metrics, samples and the plot are in {config.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
