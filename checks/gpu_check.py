"""Check the GPU path on a GPU, then measure it. Needs no network, tokenizer or HTTP package.

python -m checks.gpu_check          # random weights shaped as Qwen3-0.6B and Llama-3.1-8B
python -m checks.gpu_check --toy    # the same logic on a CPU, under TRITON_INTERPRET=1
"""

import argparse
import os
import statistics
import time
from typing import get_args

os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checks import gpu_speed
from checks.driver import Driver, free_memory, random_prompts
from checks.shapes import LLAMA_8B, QWEN3_06B, TOY
from rollout.kernels import choose_kernels
from rollout.kernels.interface import Matrix
from rollout.messages import MemoryTag
from tests.kernels.cases import attention_case, filters, run_attention

TIME_LIMIT = 8 * 60
ALL_MEMORY = list(get_args(MemoryTag))
failures = []


def check(passed, what):
    print(("ok      " if passed else "FAILED  ") + what, flush=True)
    failures.extend([] if passed else [what])


def check_kernels(device, dtype, sizes, longest):
    fast, exact = (choose_kernels("triton", device, dtype, is_exact) for is_exact in (False, True))
    plain = choose_kernels("reference", device)

    def compare(what, ours, expected):
        error = float((ours.float() - expected).abs().max() / expected.abs().max())
        check(error < 8 * torch.finfo(dtype).eps, f"{what} in {dtype}: relative error {error:.1e}")

    x, residual, weight = torch.randn(3, 70, 200, device=device).to(dtype)
    matrix, bias = Matrix(weight, 70, 200), x[:, 0].contiguous()
    compare("matmul", exact.linear(x, matrix, bias), plain.linear(x.float(), matrix, bias.float()))
    compare("activation", fast.gated_silu(x), plain.gated_silu(x.float()))
    expected = plain.add_norm(x.float(), residual.float(), weight[0].float(), 1e-6)
    compare("norm", fast.add_norm(x, residual, weight[0], 1e-6), expected)
    batches = {
        "mixed": [(0, 37), (longest, longest + 1), (17, 33)],
        "decode": [(0, 1), (longest, longest + 1)],
    }
    for size in sizes:
        for name, spans in batches.items():
            case, window = attention_case(4, 1, size, spans), longest * 3 // 4
            ours = run_attention(fast, case, window)
            compare(
                f"{name} attention, head size {size},", ours, run_attention(plain, case, window)
            )


def check_tilings(device, dtype, columns):
    """Each of these batches gets another tiling."""
    exact = choose_kernels("triton", device, dtype, is_exact=True)
    x, weight = torch.randn(2, 4096, columns, device=device).to(dtype)
    for product in (exact.linear, exact.logits):
        *parts, whole = (product(x[:n], Matrix(weight, 4096, columns)) for n in (3, 300, 4096))
        is_equal = all(torch.equal(part, whole[: len(part)]) for part in parts)
        check(is_equal, f"{product.__name__} in {dtype} gives the same bits in every tiling")


def check_sampling(device, vocabulary):
    fast, plain = (choose_kernels(name, device) for name in ("triton", "reference"))
    logits = torch.randn(8, vocabulary, device=device) * 4
    temperatures = torch.rand(8, device=device) + 0.5
    expected = plain.log_softmax(logits, temperatures)
    check((fast.log_softmax(logits, temperatures) - expected).abs().max() < 1e-4, "log-softmax")
    for limits in [(vocabulary, 1, 0), (1, 1, 0), (20, 0.9, 0.01)]:
        chosen = filters(8, *limits, device=device)
        tokens = [kernels.sample(expected, chosen)[0] for kernels in (fast, plain)]
        check(torch.equal(*tokens), f"draws with top-k, top-p and min-p of {limits}")


def check_release(config, tokens=4096):
    """With nothing else on the GPU: torch keeps a block of memory while any tensor is in it."""
    driver = Driver(config, max_total_tokens=tokens, cuda_graph_max_bs=4)
    driver.generate([[1, 2, 3]], 4)
    free_memory()
    held, model = torch.cuda.memory_reserved(), driver.core.runner.model
    driver.core.release(ALL_MEMORY)
    freed = held - torch.cuda.memory_reserved()
    due = 2 * model.weights.own_bytes + tokens * model.cache_bytes_per_token
    check(freed > 0.95 * due, f"a release frees {freed / 1e6:.0f} MB ({due / 1e6:.0f} are due)")


@torch.no_grad()
def gap_to_transformers(config, weights, prompts, samples, device):
    with device:
        oracle = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=torch.float32
        )
    oracle.load_state_dict(weights, strict=False)
    gaps = []
    for prompt, tokens in zip(prompts, samples, strict=True):
        ids = [token.id for token in tokens]
        logits = oracle(torch.tensor([prompt + ids], device=device)).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(ids)), ids].tolist()
        gaps += [abs(token.logprob - value) for token, value in zip(tokens, expected, strict=True)]
    return max(gaps)


def check_engine(config, device, lengths, new_tokens):
    prompts = random_prompts(lengths, config["vocab_size"])
    small = {"max_total_tokens": 4 * (sum(lengths) + 32), "cuda_graph_max_bs": 4}
    exact = small | {"enable_deterministic_inference": True}
    plain = {
        "disable_cuda_graph": True,
        "disable_overlap_schedule": True,
        "disable_radix_cache": True,
    }
    eager = Driver(config, **exact, **plain)
    alone = [eager.generate([prompt], new_tokens)[0] for prompt in prompts]
    check(eager.generate(prompts, new_tokens) == alone, "exact: batched equals alone")
    graphs = Driver(config, **exact, chunked_prefill_size=max(lengths) // 3)
    check(
        graphs.generate(prompts, new_tokens) == alone,
        "exact: graphs and overlap equal eager",
    )
    check(graphs.generate(prompts, new_tokens) == alone, "exact: cached equals computed")

    old = dict(eager.weights())
    new = {name: weight.flip(-1) for name, weight in old.items()}
    eager.update(new.items())
    graphs.update(new.items())
    expected = eager.generate(prompts, new_tokens)
    check(graphs.generate(prompts, new_tokens) == expected != alone, "graphs follow an update")
    graphs.core.release(ALL_MEMORY)
    graphs.core.restore(ALL_MEMORY)
    check(graphs.generate(prompts, new_tokens) == expected, "the same after release and resume")

    # The sampler is allowed the rounding of its 16-bit activations. Other weights are far beyond.
    samples = Driver(config, **small).generate(prompts, new_tokens)
    near, far = (gap_to_transformers(config, each, prompts, samples, device) for each in (old, new))
    check(
        near < far / 10,
        f"default kernels: {near:.1e} from transformers ({far:.1e} on other weights)",
    )


def report_speed(models, device, batches, prompt, steps, side, deadline):
    limits = gpu_speed.measure_limits(device, side)
    print(
        f"limits: {limits[0] / 1e9:.0f} GB/s, {limits[1] / 1e12:.3g} TFLOP/s; prompts of {prompt}"
    )
    workload = (batches, prompt, steps)

    def show(model, engine, speeds):
        for batch, speed in speeds.items():
            share = f"  {speed[1]:.0%} of the limit" if isinstance(speed, tuple) else ""
            rate = speed[0] if share else speed
            print(
                f"{model:13} batch {batch:3}  {engine:12} {rate:9.1f} tokens/s{share}", flush=True
            )

    def measure(name, config, is_exact):
        driver = Driver(
            config, max_running_requests=max(batches), enable_deterministic_inference=is_exact
        )
        speeds = gpu_speed.ours(driver, device, *workload, limits)
        show(name, "exact" if is_exact else "rollout", speeds)
        if not is_exact:
            stall = statistics.median(
                driver.update(driver.weights()).stall_seconds for _ in range(3)
            )
            print(f"{name:13} a switch of all weights takes {stall * 1e3:.1f} ms")

    for name, config in models.items():
        for is_exact in (False, True):
            measure(name, config, is_exact)
    for name, config in models.items():
        if deadline - time.monotonic() < 60:
            return print("no time is left for the peers")
        show(name, "transformers", gpu_speed.transformers(config, device, *workload))
    if device.type == "cuda" and (peer := gpu_speed.installed_peer()):
        for name, config in models.items():
            speeds = gpu_speed.peer(peer, config, *workload, max(deadline - time.monotonic(), 0))
            show(name, peer, speeds) if speeds else print(
                f"{peer} failed or ran out of time on {name}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    is_toy, deadline = parser.parse_args().toy, time.monotonic() + TIME_LIMIT - 20
    if not is_toy and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(
        torch.cuda.get_device_name() if device.type == "cuda" else "CPU", "torch", torch.__version__
    )
    torch.manual_seed(0)
    if is_toy:
        check_kernels(device, torch.float16, [16], 70)
        check_sampling(device, 64)
        check_engine(TOY, device, [3, 9, 20], 3)
        report_speed({"toy": TOY}, device, [1, 3], 4, 2, 64, deadline)
    else:
        check_kernels(device, torch.bfloat16, [64, 96, 128, 256], 5000)
        check_kernels(device, torch.float16, [128], 5000)
        check_tilings(device, torch.bfloat16, 1024)
        check_tilings(device, torch.float16, 1000)  # unaligned, so it compiles otherwise
        check_release(QWEN3_06B)
        check_sampling(device, QWEN3_06B["vocab_size"])
        check_engine(QWEN3_06B, device, [5, 130, 700], 24)
        models = {"Qwen3-0.6B": QWEN3_06B, "Llama-3.1-8B": LLAMA_8B}
        report_speed(models, device, [1, 64, 256], 256, 64, 8192, deadline)
    raise SystemExit(f"{len(failures)} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
