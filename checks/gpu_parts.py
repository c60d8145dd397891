"""The checks of `gpu_check` that run kernels or an engine in their own process, and the speeds."""

import statistics
import time
from dataclasses import dataclass

import torch

from checks import gpu_engine, gpu_kernels, gpu_peers, gpu_pushes, gpu_speed
from checks.driver import start_engine
from checks.shapes import (
    LATER_FAMILIES,
    MEASURED,
    QWEN3_06B,
    QWEN3_5_4B,
    QWEN3_30B_A3B,
    TOY,
    gemm_shapes,
)
from rollout.runtime.system import collect_rarely

PEERS_SECONDS = 7 * 60
FAMILIES = [QWEN3_06B, QWEN3_30B_A3B | {"num_hidden_layers": 2, "num_experts": 32}, *LATER_FAMILIES]


@dataclass(frozen=True)
class Workload:
    batches: tuple[int, ...] = (1, 64, 256)
    prompt: int = 256
    steps: int = 64
    group_prompt: int = 1024  # also of the prefill
    group_context: int = 4096
    group_samples: int = 32
    longest: int = 32000
    pool_tokens: int = 112 * 1024
    runs: int = 3
    limits_side: int = 8192


TOY_WORKLOAD = Workload((1, 2), 4, 2, 16, 20, 2, 24, 256, 1, 64)


def kernels(device, is_toy):
    if is_toy:
        yield from gpu_kernels.check_rowwise(device, torch.float16)
        yield from gpu_kernels.check_gemms(device, torch.float16, [("gated", 32, 20)], (3, 9))
        yield from gpu_kernels.check_experts(device, torch.float16, 32, 4, 16, (3, 9))
        yield from gpu_kernels.check_attention(device, torch.float16, 16, 70)
        yield from gpu_kernels.check_sampling(device, 64)
        yield from gpu_kernels.check_delta(device, torch.float16, (1, 16, 1, 16), 20)
        return
    batches = (1, 24, 64, 100, 256, 500, 1500)
    shapes = dict.fromkeys(s for config in MEASURED.values() for s in gemm_shapes(config))
    unaligned = [(kind, 1000, 3000) for kind in ("linear", "gated", "logits")]
    yield from gpu_kernels.check_rowwise(device, torch.bfloat16)
    yield from gpu_kernels.check_gemms(device, torch.bfloat16, shapes, batches)
    yield from gpu_kernels.check_gemms(device, torch.float16, unaligned, batches)
    yield from gpu_kernels.check_experts(device, torch.bfloat16, 1024, 32, 256, (*batches, 4096))
    for dtype, size in [(torch.float16, 128), *((torch.bfloat16, n) for n in (64, 96, 128, 256))]:
        yield from gpu_kernels.check_attention(device, dtype, size, 9000)
        yield from gpu_kernels.check_sharing(device, dtype, size, 64, 9000)
    yield from gpu_kernels.check_sampling(device, QWEN3_06B["vocab_size"])
    for dtype in (torch.bfloat16, torch.float16):
        yield from gpu_kernels.check_delta(device, dtype)


def release(device, is_toy):
    yield from gpu_engine.check_release(TOY if is_toy else QWEN3_06B, device)


def _in_each_family(check, device, is_toy):
    sizes = ([3, 9, 20], 2) if is_toy else ([5, 250, 700], 24)
    for config in [TOY] if is_toy else FAMILIES:
        for passed, what in check(config, device, *sizes):
            yield passed, f"{config['model_type']}: {what}"


def families(device, is_toy):
    yield from _in_each_family(gpu_engine.check_engine, device, is_toy)


def accuracy(device, is_toy):
    yield from _in_each_family(gpu_engine.check_accuracy, device, is_toy)


def pushes(device, is_toy):
    config = TOY if is_toy else QWEN3_06B
    for staging in ("host",) if is_toy else ("device", "host"):
        for passed, what in gpu_pushes.check_pushes(config, device, weight_staging=staging):
            yield passed, f"{staging} staging: {what}"


def measure(driver, limits, work):
    def decode(*shape, **options):
        return gpu_speed.decode(driver, limits, work.steps, *shape, runs=work.runs, **options)

    for batch in work.batches:
        yield f"batch {batch}", decode(batch, work.prompt)
    adapter = driver.load_adapter(rank=16, seed=0)
    yield f"batch {work.batches[1]}, LoRA", decode(work.batches[1], work.prompt, adapter=adapter)
    length = work.group_context - work.steps // 2
    yield f"groups at {work.group_context}", decode(work.group_samples, length, work.group_prompt)
    yield f"one at {work.longest}", decode(1, work.longest - work.steps // 2)
    batch = min(gpu_speed.GROUP, work.batches[-1])
    yield "prefill", gpu_speed.prefill(driver, limits, batch, work.group_prompt, work.runs)


def report_speed(name, config, device, limits, work):
    """Returns the most that exactness costs a decode."""
    model, default, costs = gpu_speed.random_model(config, device), {}, []
    for is_exact in (False, True):
        driver = gpu_speed.serve(model, is_exact, work.pool_tokens, work.batches[-1])
        for case, found in measure(driver, limits, work):
            rate = found.tokens_per_second
            cost = 1 - rate / default.setdefault(case, rate)
            mode = f"exact, costs {cost:4.0%}" if is_exact else "not exact"
            costs += [cost] * (case != "prefill")
            print(
                f"{name:14}{case:16}{mode:18}{rate:9.1f} tokens/s {found.share:6.1%} of the limit"
                f"  {found.note}",
                flush=True,
            )
        del driver  # two KV pools would not fit
    return max(costs)


def report_switch(name, config):
    driver = start_engine(config, max_total_tokens=1024, disable_cuda_graph=True)
    stalls = (driver.update(driver.weights()) and driver.core.stall.seconds for _ in range(3))
    stall = statistics.median(each.result() for each in stalls)
    print(f"{name:14}a switch of all weights takes {stall * 1e3:.1f} ms")


def report_peers(models, device, work, deadline):
    workload = (work.batches, work.prompt, work.steps)
    installed = gpu_peers.installed_peer() if device.type == "cuda" else None
    for peer in filter(None, ("transformers", installed)):
        for name, config in models.items():
            if (timeout := deadline - time.monotonic()) < 60:
                return print("no time is left for the peers")
            if peer == "transformers":
                speeds = gpu_peers.transformers(config, device, *workload)
            elif not (speeds := gpu_peers.peer(peer, config, *workload, timeout)):
                print(f"{peer} failed or ran out of time on {name}")
                continue
            for batch, rate in speeds.items():
                print(f"{name:14}batch {batch:<10}{peer:18}{rate:9.1f} tokens/s", flush=True)


def speed(device, is_toy):
    models = {"toy": TOY} if is_toy else MEASURED | {"Qwen3.5-4B": QWEN3_5_4B}
    work = TOY_WORKLOAD if is_toy else Workload()
    collect_rarely()  # as an engine's process does
    limits = gpu_speed.measure_limits(device, work.limits_side)
    print(
        f"limits: {limits.bytes_per_second / 1e9:.0f} GB/s, "
        f"{limits.operations_per_second / 1e12:.3g} TFLOP/s"
    )
    for name, config in models.items():
        cost = report_speed(name, config, device, limits, work)
        if not is_toy:  # the interpreter's times say nothing
            yield round(cost, 2) <= 0.06, f"{name}: exactness costs a decode at most {cost:.1%}"
        if "num_experts" not in config:
            report_switch(name, config)


def peers(device, is_toy):
    """Only figures, with nothing to pass."""
    dense = {name: config for name, config in MEASURED.items() if "num_experts" not in config}
    models, work = ({"toy": TOY}, TOY_WORKLOAD) if is_toy else (dense, Workload())
    report_peers(models, device, work, time.monotonic() + PEERS_SECONDS)
    return []
