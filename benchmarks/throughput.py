"""Output tokens/s of rollout and of transformers on the same workloads, one after the other.

python benchmarks/throughput.py rollout transformers [--workloads grpo] [--seed 1]
"""

import argparse
import asyncio
import contextlib
import time

import httpx
import workloads
from serving import MODEL, serving
from transformers import AutoTokenizer


@contextlib.contextmanager
def rollout(model):
    """Default settings, over HTTP, with log-probabilities: one request per sample, all at once."""

    async def sample(client, request):
        params = {"max_new_tokens": request.new_tokens, "ignore_eos": True}
        body = {"input_ids": request.prompt, "return_logprob": True, "sampling_params": params}
        reply = (await client.post("/generate", json=body)).raise_for_status().json()
        return len(reply["meta_info"]["output_token_logprobs"])

    async def run(url, requests):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=url, timeout=900, limits=limits, trust_env=False
        ) as client:
            return await asyncio.gather(*(sample(client, request) for request in requests))

    with serving(model) as (url, _):
        yield lambda requests: asyncio.run(run(url, requests))


@contextlib.contextmanager
def transformers(model):
    """One padded float32 batch through `generate`, as a plain GRPO trainer does it."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def run(requests):
        width, longest = max(len(r.prompt) for r in requests), max(r.new_tokens for r in requests)
        ids = torch.tensor([[-1] * (width - len(r.prompt)) + r.prompt for r in requests])
        lengths = {"min_new_tokens": longest, "max_new_tokens": longest}
        output = network.generate(
            ids.clamp(0),
            attention_mask=ids >= 0,
            do_sample=True,
            top_k=0,
            pad_token_id=0,
            **lengths,
        )
        return [min(request.new_tokens, output.shape[1] - width) for request in requests]

    yield run


ENGINES = {"rollout": rollout, "transformers": transformers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model_path)
    for engine in args.engines:
        with ENGINES[engine](args.model_path) as run:
            run(workloads.build("warm-up", tokenizer))
            for name in args.workloads:
                requests, began = workloads.build(name, tokenizer, args.seed), time.perf_counter()
                made, seconds = run(requests), time.perf_counter() - began
                if made != [request.new_tokens for request in requests]:
                    raise SystemExit(f"{engine} did not make the tokens asked for on {name}")
                print(f"{name:9} {engine:13} {sum(made) / seconds:7.1f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
