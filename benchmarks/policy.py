"""Time and peak memory of a forward and backward pass: `Policy` beside transformers' padded batch.

python benchmarks/policy.py [--prompt 384] [--output 32] [--samples 8]

Each side runs in a process of its own. transformers makes logits only for the outputs' columns.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from serving import MODEL
from transformers import AutoModelForCausalLM

from trainer_bridge import Batch, Policy


def make_batch(args, shares):
    ids = torch.randint(1000, 40000, (args.samples, args.prompt + args.output))
    if shares:
        ids[:, : args.prompt] = ids[0, : args.prompt]
    mask = (torch.arange(ids.shape[1]) >= args.prompt).expand_as(ids)
    rows = torch.arange(args.samples)
    return Batch(
        ids,
        torch.ones_like(ids),
        mask,
        mask * 0.0,
        mask.long() - 1,
        rows,
        rows,
        rows,
        [],
        0,
        [],
        {},
    )


def measure(args, side, shares):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model_path, dtype=torch.float32).train()
    policy, batch, times = Policy(model), make_batch(args, shares), []

    def padded():
        logits = model(batch.input_ids, logits_to_keep=args.output + 1, use_cache=False).logits
        return logits[:, :-1].log_softmax(-1).gather(2, batch.input_ids[:, args.prompt :, None])

    before = psutil.Process().memory_info().rss
    for _ in range(args.runs + 1):  # the first is a warm-up
        began = time.perf_counter()
        (policy(batch).logprobs if side == "Policy" else padded()).sum().backward()
        times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return statistics.median(times[1:]), peak / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=MODEL)
    for name, default in (("prompt", 384), ("output", 32), ("samples", 8), ("runs", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    for side, shares in (("transformers", True), ("Policy", True), ("Policy", False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, gigabytes = process.submit(measure, args, side, shares).result()
        shape = "one prompt" if shares else "nothing shared"
        print(f"{side}, {shape}: {seconds:.2f} s, {gigabytes:.2f} GB above the weights", flush=True)


if __name__ == "__main__":
    main()
