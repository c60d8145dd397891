"""Check the GPU path on a GPU, then measure it. Needs no network, tokenizer or HTTP package.

python -m checks.gpu_check          # random weights in the shapes of three real models
python -m checks.gpu_check --toy    # the same logic on a CPU, under TRITON_INTERPRET=1
"""

import argparse
import os
import statistics
import time
from dataclasses import dataclass

os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}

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

TIME_LIMIT = 8 * 60
PARTS = ("kernels", "engine", "families", "pushes", "speed", "switch", "peers")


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


def kernel_checks(device, is_toy):
    if is_toy:
        yield from gpu_kernels.check_rowwise(device, torch.float16)
        yield from gpu_kernels.check_gemms(device, torch.float16, [("gated", 32, 20)], (3, 9))
        yield from gpu_kernels.check_experts(device, torch.float16, 32, 4, 16, (3, 9))
        yield from gpu_kernels.check_attention(device, torch.float16, 16, 70)
        yield from gpu_kernels.check_sampling(device, 64)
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


def engine_checks(device, is_toy):
    if is_toy:
        yield from gpu_engine.check_engine(TOY, device, [3, 9, 20], 2)
        return
    yield from gpu_engine.check_release(QWEN3_06B)
    few_experts = QWEN3_30B_A3B | {"num_hidden_layers": 2, "num_experts": 32}
    yield from family_checks(device, [QWEN3_06B, few_experts])


def family_checks(device, configs):
    for config in configs:
        for passed, what in gpu_engine.check_engine(config, device, [5, 250, 700], 24):
            yield passed, f"{config['model_type']}: {what}"


def push_checks(device, config):
    for staging in ("device", "host") if device.type == "cuda" else ("host",):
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
    model, default = gpu_speed.random_model(config, device), {}
    for is_exact in (False, True):
        driver = gpu_speed.serve(model, is_exact, work.pool_tokens, work.batches[-1])
        for case, speed in measure(driver, limits, work):
            rate = speed.tokens_per_second
            cost = 1 - rate / default.setdefault(case, rate)
            mode = f"exact, costs {cost:4.0%}" if is_exact else "default"
            print(
                f"{name:14}{case:16}{mode:18}{rate:9.1f} tokens/s {speed.share:6.1%} of the limit"
                f"  {speed.note}",
                flush=True,
            )
        del driver  # two KV pools would not fit


def report_switch(name, config):
    driver = start_engine(config, max_total_tokens=1024, disable_cuda_graph=True)
    stall = statistics.median(driver.update(driver.weights()).stall_seconds for _ in range(3))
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args, deadline = parser.parse_args(), time.monotonic() + TIME_LIMIT - 20
    if not args.toy and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(
        torch.cuda.get_device_name() if device.type == "cuda" else "CPU", "torch", torch.__version__
    )
    torch.manual_seed(0)
    failures = 0
    checks = {
        "kernels": kernel_checks(device, args.toy),
        "engine": engine_checks(device, args.toy),
        "families": family_checks(device, [] if args.toy else LATER_FAMILIES),
        "pushes": push_checks(device, TOY if args.toy else QWEN3_06B),
    }
    for part, results in checks.items():
        for passed, what in results if part in args.only else ():
            print(("ok      " if passed else "FAILED  ") + what, flush=True)
            failures += not passed

    models, work = ({"toy": TOY}, TOY_WORKLOAD) if args.toy else (MEASURED, Workload())
    dense = {name: config for name, config in models.items() if "num_experts" not in config}
    collect_rarely()  # as an engine's process does
    if "speed" in args.only:
        limits = gpu_speed.measure_limits(device, work.limits_side)
        print(
            f"limits: {limits.bytes_per_second / 1e9:.0f} GB/s, "
            f"{limits.operations_per_second / 1e12:.3g} TFLOP/s"
        )
        for name, config in (models if args.toy else models | {"Qwen3.5-4B": QWEN3_5_4B}).items():
            report_speed(name, config, device, limits, work)
    for name, config in dense.items() if "switch" in args.only else ():
        report_switch(name, config)
    if "peers" in args.only:
        report_peers(dense, device, work, deadline)
    raise SystemExit(f"{failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
