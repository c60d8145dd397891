"""Speed with drafts over speed without, on a tail that edits a function and on the usual workloads.

python benchmarks/speculation.py [--runs 5] [flags of rollout serve]

Two servers take turns at the same seeded requests, and must return the same bits. On a GPU,
that takes a --max-total-tokens that leaves room for both.
"""

import argparse
import statistics
import time

import httpx
import workloads
from serving import MODEL, generate_body, generate_together, serving
from transformers import AutoTokenizer

FUNCTION = '''
def summarise(orders, tax_rate=0.2):
    """Return the total, the tax and the largest order of each customer."""
    result = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        entry = result.setdefault(order["customer"], {"total": 0, "tax": 0, "largest": None})
        amount = sum(line["price"] * line["quantity"] for line in order["lines"])
        entry["total"] += amount
        entry["tax"] += round(amount * tax_rate, 2)
        if entry["largest"] is None or amount > entry["largest"]:
            entry["largest"] = amount
    return result
'''
TASK = "Rewrite this function with the variable `result` renamed to `report`."


def bodies(name, tokenizer, run):
    if name == "edit":  # two samples, each to its own end, whether or not it does as it is told
        chat = [{"role": "user", "content": f"{TASK}\n\n```python{FUNCTION}```"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        params = {"temperature": 0.6, "ignore_eos": False}
        return [generate_body(prompt, 256, sampling_seed=2 * run + i, **params) for i in range(2)]
    return [
        generate_body(request.prompt, request.new_tokens, sampling_seed=1000 * run + index)
        for index, request in enumerate(workloads.build(name, tokenizer, run))
    ]


def timed(url, requests):
    httpx.post(f"{url}/flush_cache", trust_env=False).raise_for_status()
    began = time.perf_counter()
    replies = generate_together(url, requests)
    return time.perf_counter() - began, [r["meta_info"]["output_token_logprobs"] for r in replies]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--workloads", nargs="+", default=["edit", *workloads.NAMES])
    parser.add_argument("--runs", type=int, default=5, help="each has seeds of its own")
    args, flags = parser.parse_known_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model_path)
    with (
        serving(args.model_path, "--speculative-algorithm", "NGRAM", *flags) as (drafting, _),
        serving(args.model_path, "--speculative-algorithm", "NONE", *flags) as (plain, _),
    ):
        for name in args.workloads:
            ratios = []
            for run in range(args.runs):
                order = (plain, drafting) if run % 2 else (drafting, plain)
                results = {url: timed(url, bodies(name, tokenizer, run)) for url in order}
                if results[plain][1] != results[drafting][1]:
                    raise SystemExit(f"drafts changed the output of {name}")
                ratios.append(results[plain][0] / results[drafting][0])
            each = " ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"{name:9} {statistics.median(ratios):.2f} times as fast ({each})", flush=True)


if __name__ == "__main__":
    main()
