"""How far 16-bit KV or arithmetic moves a CPU's log-probabilities from those in float32.

python benchmarks/kv_dtype.py
"""

import argparse
import random
import statistics

import workloads
from serving import MODEL
from transformers import AutoTokenizer

from rollout import Engine

SETTINGS = [("kv_cache_dtype", "bfloat16"), ("kv_cache_dtype", "float16"), ("dtype", "bfloat16")]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    prompt = workloads.story(random.Random(0), AutoTokenizer.from_pretrained(MODEL), 512)
    with Engine(model_path=MODEL, device="cpu") as engine:
        samples = engine.generate(prompt, n=8, max_new_tokens=64, ignore_eos=True, sampling_seed=0)
    for flag, dtype in SETTINGS:
        with Engine(model_path=MODEL, device="cpu", **{flag: dtype}) as engine:
            whole = [prompt + sample.output_ids for sample in samples]
            scored = engine.generate(whole, max_new_tokens=0, score_prompt=True)
        gaps = [
            abs(ours - theirs)
            for sample, again in zip(samples, scored, strict=True)
            for ours, theirs in zip(again.prompt_logprobs[-64:], sample.logprobs, strict=True)
        ]
        print(f"{flag} {dtype}: mean gap {statistics.fmean(gaps):.1e}, largest {max(gaps):.1e}")


if __name__ == "__main__":
    main()
