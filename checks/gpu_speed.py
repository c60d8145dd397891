"""The engine's speed, as a share of what this device's memory and tensor cores allow."""

import math
import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch

from checks.driver import Driver, free_memory, random_prompts
from rollout.checkpoint.tensors import dummy_tensors
from rollout.engine.execution.runner import Runner
from rollout.engine.scheduling.core import EngineCore
from rollout.engine.scheduling.kv.snapshots import Snapshots
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.kernels import choose_kernels
from rollout.models.config import read_spec
from rollout.models.decoder import Decoder
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import AttentionSpec

GROUP = 8
TOKEN_BUDGET = 8192  # a server's default


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    operations_per_second: float

    def seconds(self, read, operations):
        return max(read / self.bytes_per_second, operations / self.operations_per_second)


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    share: float  # of the limit
    note: str = ""


def seconds_of(work, device, repeats=1):
    def synchronise():
        if device.type == "cuda":
            torch.cuda.synchronize()

    synchronise()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronise()
    return (time.perf_counter() - began) / repeats


def measure_limits(device, side):
    """Bytes per second of a copy, and operations per second of a square GEMM."""
    square = torch.randn(side, side, device=device).bfloat16()
    source, target = torch.zeros(2, 8 * side * side, dtype=torch.bfloat16, device=device)
    works = (lambda: target.copy_(source), lambda: square @ square)
    copy, gemm = (min(seconds_of(work, device, 5) for _ in range(3)) for work in works)
    return Limits(2 * source.nbytes / copy, 2 * side**3 / gemm)


def random_model(config, device):
    """Without a staging copy, for which the largest model leaves no room."""
    free_memory()
    spec = read_spec(config, {}, {})
    model = Decoder(spec, choose_kernels("triton", device, getattr(torch, spec.dtype)))
    for name, tensor in dummy_tensors(model.weights.full_shapes, device):
        model.weights.write(name, tensor)
    return model


def serve(model, is_exact, pool_tokens, largest_batch):
    """With graphs and overlap, as a server has them by default."""
    free_memory()
    model.kernels.is_exact = is_exact
    pages = pool_tokens // PAGE_SIZE
    states = 2 * largest_batch * model.spec.has_recurrent_state
    runner = Runner(model, None, pages, graph_rows=largest_batch, side_rows=states)
    side = Snapshots(states) if states else None
    scheduler = Scheduler(pages, TOKEN_BUDGET, largest_batch, side=side)
    return Driver(EngineCore(runner, scheduler, overlaps=True))


def count_weights(model):
    """The head's, the others that every token meets, and one expert's of each layer."""
    spec = model.spec
    sizes = {name: math.prod(shape) for name, shape in model.weights.full_shapes.items()}
    common = sum(n for name, n in sizes.items() if ".layers." in name and ".experts." not in name)
    expert = sum(n for name, n in sizes.items() if ".experts.0." in name)
    return spec.vocab_size * spec.hidden_size, common, expert


def experts_used(driver, steps):
    """By one layer in one of the last `steps` steps, on average."""
    if driver.model.routes is None:
        return 0
    kv_indices = [
        driver.runner._batches.kv_indices(
            each.slot, np.arange(each.computed - steps, each.computed)
        )
        for each in driver.core.scheduler.running
    ]
    routes = driver.model.routes[torch.from_numpy(np.stack(kv_indices))]
    routes = routes.permute(1, 2, 0, 3).flatten(2).sort().values  # [steps, layers, choices]
    return 1 + (routes.diff() > 0).sum(2).float().mean().item()


def _time_decodes(driver, prompts, steps, adapter):
    """Seconds per step, those in which the host was at work, and the experts used."""
    core, runner, host = driver.core, driver.runner, torch.device("cpu")
    stepping, waiting = [], []
    # The first sequences decode while the last are still being prefilled.
    head_start = sum(map(len, prompts)) // TOKEN_BUDGET + 10
    driver.submit(prompts, steps + head_start, [adapter] * len(prompts), range(len(prompts)))
    while core.scheduler.waiting or not core.scheduler.running[-1].new_tokens:
        core.step()

    def collect(launched):
        waiting.append(seconds_of(launched.wait, host))
        return Runner.collect(runner, launched)

    def step():
        stepping.append(seconds_of(core.step, host))

    runner.collect = collect
    seconds = seconds_of(step, driver.model.kernels.device, steps)
    del runner.collect
    if len(core.scheduler.running) != len(prompts):
        raise SystemExit(f"the KV pool cannot hold {len(prompts)} sequences")
    experts = experts_used(driver, steps)
    core.interrupt()
    return seconds, (sum(stepping) - sum(waiting)) / steps, experts


def decode(driver, limits, steps, batch, length, shared=0, adapter=None, runs=3):
    """After prompts of `length` tokens, of which the samples of a group have `shared` in common.

    The limit is the longer of one read of the KV and of the weights that a step uses, and of the
    GEMMs with those weights. Shared KV counts once, and a recurrent state is read and written.
    """
    model = driver.model
    prompts = random_prompts([length] * batch, model.spec.vocab_size)
    prompts = [prompts[i - i % GROUP][:shared] + own[shared:] for i, own in enumerate(prompts)]
    timings = [_time_decodes(driver, prompts, steps, adapter) for _ in range(runs)]
    seconds, host_seconds, experts = statistics.median_low(timings)

    head, common, expert = count_weights(model)
    per_token = model.spec.experts.per_token if model.spec.experts else 0
    context = batch * (length + steps / 2 - shared) + math.ceil(batch / GROUP) * shared
    read = (head + common + experts * expert) * model.weights.dtype.itemsize
    ideal = limits.seconds(
        read + context * model.cache_bytes_per_token + batch * model.side_row_bytes,
        2 * batch * (head + common + per_token * expert),
    )
    note = f"step {seconds * 1e3:.2f} ms, host {host_seconds * 1e3:.2f} ms"
    return Speed(
        batch / seconds, ideal / seconds, note + f", {experts:.0f} experts" * bool(experts)
    )


def prefill(driver, limits, batch, length, runs=3):
    """The limit is that of the GEMMs with the layers' weights, and of causal attention."""
    model, spec, times = driver.model, driver.model.spec, []
    prompts = random_prompts([length] * batch, spec.vocab_size)
    for _ in range(runs + 1):  # the first may compile
        driver.core.flush()
        times.append(seconds_of(lambda: driver.generate(prompts, 1), model.kernels.device))
    _, common, expert = count_weights(model)
    weights = common + expert * (spec.experts.per_token if spec.experts else 0)
    mixers = (layer.mixer for layer in spec.layers if isinstance(layer.mixer, AttentionSpec))
    attention = length * sum(x.num_attention_heads * x.head_dim for x in mixers)
    seconds = statistics.median(times[1:])
    ideal = limits.seconds(0, 2 * batch * length * (weights + attention))
    return Speed(batch * length / seconds, ideal / seconds)
