"""Time and peak memory of a forward and backward pass: `Policy` beside transformers' padded batch.

python benchmarks/policy.py [--prompt 384] [--output 32] [--samples 8] [--no-checkpointing]
python benchmarks/policy.py --growth 2000 8000 32000

The sides take turns in one process for the times. transformers makes logits only for the outputs'
columns. `--growth` measures memory, each length in a process of its own: four rows that share half
their tokens, on a tiny model unless `--shape` names a real one. On a GPU, weights are bfloat16.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1]))
from checks.shapes import MEASURED, TOY
from trainer_bridge import Policy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
TINY = TOY | {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}


def load(args):
    torch.manual_seed(0)
    if args.shape or args.growth:
        config = MEASURED.get(args.shape, TINY) | {"max_position_embeddings": 65536}
        with DEVICE:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=DTYPE)
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model_path, dtype=DTYPE).to(DEVICE)
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    return model.train()


def passes(model, samples, prompt, output):
    """For each side, a function that runs one forward and backward pass."""
    apart = torch.randint(model.config.vocab_size, (samples, prompt + output), device=DEVICE)
    shared = torch.cat([apart[:1, :prompt].expand(samples, -1), apart[:, prompt:]], 1)
    mask = (torch.arange(prompt + output, device=DEVICE) >= prompt).expand_as(apart)
    policy = Policy(model)

    def padded():
        logits = model(shared, logits_to_keep=output + 1, use_cache=False).logits[:, :-1].float()
        logits.log_softmax(-1).gather(2, shared[:, prompt:, None]).sum().backward()

    def through_policy(ids):
        return lambda: policy(input_ids=ids, loss_mask=mask).logprobs.sum().backward()

    return {
        "transformers": padded,
        "Policy, one prompt": through_policy(shared),
        "Policy, nothing shared": through_policy(apart),
    }


def seconds_of(work):
    began = time.perf_counter()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def report_times(args):
    sides = passes(load(args), args.samples, args.prompt, args.output)
    rounds = [list(map(seconds_of, sides.values())) for _ in range(args.runs + 1)]
    medians = list(map(statistics.median, zip(*rounds[1:], strict=True)))  # the first is a warm-up
    for side, seconds in zip(sides, medians, strict=True):
        print(f"{side}: {seconds:.3f} s, ratio {seconds / medians[0]:.2f}", flush=True)


def peak_bytes(args, side, length):
    """Above what a short pass leaves: the weights, their gradients and the compiled kernels."""
    model = load(args)
    passes(model, 4, 32, 32)[side]()
    work = passes(model, 4, length // 2, length // 2)[side]
    if DEVICE.type == "cpu":
        before = psutil.Process().memory_info().rss
        work()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def report_growth(args):
    for length in args.growth:
        for side in ("transformers", "Policy, one prompt"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    peak = f"{process.submit(peak_bytes, args, side, length).result() / 1e6:.0f} MB"
                except torch.OutOfMemoryError:
                    peak = "out of memory"
            print(f"{length} tokens, {side}: {peak}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=MEASURED, help="random weights, in place of the model")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--growth", type=int, nargs="+", metavar="LENGTH")
    for name, default in (("prompt", 384), ("output", 32), ("samples", 8), ("runs", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    (report_growth if args.growth else report_times)(args)


if __name__ == "__main__":
    main()
