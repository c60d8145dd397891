"""What a stream costs besides sampling: its start on ten million rows, and the gap's check.

python benchmarks/stream.py [--rows N] [--model-path MODEL]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
from datasets import Dataset

from trainer_bridge import LocalFleet, RolloutClient, RolloutStream
from trainer_bridge.stream.gap import SCORED_TOKENS


def containers(rows, folder):
    prompts = [f"What is {number} + 1?" for number in range(rows)]
    yield "a list", prompts
    table = pyarrow.table({"prompt": prompts, "answer": np.arange(rows) + 1})
    yield "a datasets.Dataset", Dataset(table, fingerprint="benchmark")
    pyarrow.parquet.write_table(table, folder / "rows.parquet")
    yield "a Parquet file", folder / "rows.parquet"
    with open(folder / "rows.jsonl", "w") as file:
        file.writelines(f'{{"prompt": "{prompt}"}}\n' for prompt in prompts)
    yield "a JSONL file", folder / "rows.jsonl"


def time_start(client, prompts):
    """Up to the first batch, which is one token."""
    before, began = psutil.Process().memory_info(), time.perf_counter()
    with RolloutStream(client, prompts, lambda *_: 0, n=1, max_new_tokens=1) as stream:
        stream.next_batch(1)
        after = psutil.Process().memory_info()
        grown = (after.rss - after.shared) - (before.rss - before.shared)
        return time.perf_counter() - began, grown / 2**20


def time_gap(client, prompt_tokens=256):
    """The check of one row, over the sampling of 4 groups of 8 such rows."""
    seconds = []
    prompts = np.random.default_rng(0).integers(100, 10_000, (7, prompt_tokens)).tolist()
    began = time.perf_counter()
    with RolloutStream(
        client, prompts[:4], lambda *_: 0, max_new_tokens=SCORED_TOKENS, ignore_eos=True
    ) as stream:
        batch = stream.next_batch(4)
        sampling = time.perf_counter() - began
    output = batch.groups[0].samples[0].output_ids
    for prompt in prompts[4:]:
        began = time.perf_counter()
        client.loop.run(client.inner.sampler.score(prompt, output, 1.0, skips_queue=True))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), sampling


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**7)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    with (
        LocalFleet(1, args.model_path, ["--log-level=warning"]) as fleet,
        RolloutClient(fleet.urls) as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        time_start(client, ["A warm-up."])
        for name, prompts in containers(args.rows, Path(folder)):
            print("{}: {:.2f} s, {:.0f} MiB".format(name, *time_start(client, prompts)), flush=True)
        print("the gap's check: {:.2f} s; sampling the batch: {:.1f} s".format(*time_gap(client)))


if __name__ == "__main__":
    main()
