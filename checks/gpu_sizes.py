"""Checks at real sizes: `Policy` on long rows, a full KV pool, and the memory plan."""

import torch

from checks.driver import free_memory, random_prompts, start_engine
from checks.gpu_engine import in_transformers
from checks.shapes import LLAMA_8B, QWEN3_06B, QWEN3_5_4B, QWEN3_30B_A3B, TOY
from rollout.engine.process.startup import largest_step
from rollout.models.config import read_spec
from rollout.models.footprint import plan_for
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import Logprobs, Request
from rollout.protocol.sampling import SamplingParams
from rollout.protocol.settings import Settings
from rollout.runtime import cuda
from rollout.runtime.gpu_memory.dry_run import Gpu
from rollout.runtime.gpu_memory.plan import GIB
from trainer_bridge import Policy

LONG_TOY = TOY | {"max_position_embeddings": 1024}
ON_CPU = {"kernels": "cpu", "threads": 1}


def long_policy(device, is_toy):
    """Four samples of a prompt, with activation checkpointing."""
    config, longest, new = (LONG_TOY, 640, 24) if is_toy else (QWEN3_06B, 16000, 600)
    driver = start_engine(config, max_total_tokens=2 * longest, **ON_CPU if is_toy else {})
    model = in_transformers(config, dict(driver.weights()), device).train()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, config["dtype"]))
        parameter.grad = torch.zeros_like(parameter)
    model.gradient_checkpointing_enable()
    policy, peaks = Policy(model), []
    for length in (longest // 4, longest):
        (prompt,) = random_prompts([length - new], config["vocab_size"])
        samples = driver.generate([prompt] * 4, new, seeds=range(4))
        ids = torch.tensor([prompt + [token.id for token in own] for own in samples], device=device)
        mask = (torch.arange(length, device=device) >= len(prompt)).expand_as(ids)
        found = []

        def step(ids=ids, mask=mask, found=found):
            logprobs = policy(input_ids=ids, loss_mask=mask).logprobs[mask]
            logprobs.sum().backward()
            found += logprobs.tolist()

        peaks.append(step() if is_toy else cuda.peak_bytes(step, device))
        is_equal = found == [token.logprob for own in samples for token in own]
        is_finite = all(x.grad.isfinite().all() and x.grad.any() for x in model.parameters())
        yield is_equal and is_finite, f"{length} tokens: the gap is 0, and the gradients are finite"
    if not is_toy:
        yield peaks[1] < 4 * peaks[0], f"memory: {peaks[0] / GIB:.1f} and {peaks[1] / GIB:.1f} GiB"


def full_pool(device, is_toy):
    """The default share of the GPU, and more long samples with top-p than the pool holds."""
    config, settings = (LONG_TOY, ON_CPU | {"max_total_tokens": 512}) if is_toy else (QWEN3_06B, {})
    driver = start_engine(config, **settings)
    total, count = driver.core.status().pages.total * PAGE_SIZE, 4 if is_toy else 256
    length, new = min(total // count, config["max_position_embeddings"] // 2), 64 if is_toy else 256
    prompts = random_prompts([length - new // 2] * (count + 1), config["vocab_size"])
    params, wanted = SamplingParams(top_p=0.95), Logprobs(replay=True)

    def sample(keys):
        driver.core.submit([Request(k, prompts[k], params, k, new, logprobs=wanted) for k in keys])
        while driver.core.can_step:
            driver.core.step()
        return {output.key: output.tokens for output in driver.core.take_outputs()}

    together = sample(range(len(prompts)))
    preemptions = driver.core.status().totals.preemptions
    is_whole = [len(together[key]) for key in range(len(prompts))] == [new] * len(prompts)
    yield (
        is_whole and preemptions > 0,
        f"{total} tokens were filled, with {preemptions} preemptions",
    )
    driver.core.flush()
    yield all(sample([key])[key] == together[key] for key in (0, count)), "each is as it is alone"


def planner(device, is_toy):
    """The dry run's plan beside a real start, and the estimate of a step beside its real peak."""
    configs = [TOY] if is_toy else [LLAMA_8B, QWEN3_5_4B, QWEN3_30B_A3B]
    for config in configs:
        free_memory()
        small = {"max_total_tokens": 256, "max_running_requests": 2} if is_toy else {}
        settings, spec = Settings(model_path="random", **small), read_spec(config, {}, {})
        gpu = Gpu.named("1GB" if is_toy else None)
        plan, driver = plan_for(settings, spec, gpu.capacity(0.9, 1)), start_engine(config, **small)
        runner, name = driver.runner, config["model_type"]
        planned, found = plan.rules.footprint, runner.rules.footprint
        is_equal = (planned.weights, planned.page, planned.side_row) == (
            found.weights,
            found.page,
            found.side_row,
        )
        yield is_equal, f"{name}: weights of {found.weights / GIB:.1f} GiB, as planned"
        share = runner.memory.pools.pages / plan.pools.pages
        yield 0.9 < share < 1.05, f"{name}: the pool has {share:.1%} of the dry run's pages"
        if not is_toy:
            step = largest_step(plan.rules.token_budget, 256, spec.context_length)
            peak = cuda.peak_bytes(lambda r=runner, s=step: r.collect(r.launch(s)), device)
            sizes = f"{peak / GIB:.2f} GiB, and {planned.step / GIB:.2f} were planned"
            yield peak < 1.25 * planned.step, f"{name}: the largest step takes {sizes}"
        del driver, runner
