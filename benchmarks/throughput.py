"""Output tokens/s of rollout and its peers on the same workloads, one engine after the other.

python benchmarks/throughput.py rollout rollout-bf16 vllm openvino --openvino-env DIR [--runs 3]
"""

import argparse
import collections
import statistics
import time

import workloads
from limit import Limit
from peers import ENGINES
from serving import MODEL
from transformers import AutoTokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=1, help="each starts every engine anew")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--gguf", help="the model in float16, for llama.cpp")
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--openvino-env", help="a Python environment that has OpenVINO GenAI")
    parser.add_argument("--rollout-flags", default="", help="for rollout serve")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model_path)
    built = {name: workloads.build(name, tokenizer, args.seed) for name in args.workloads}
    speeds = collections.defaultdict(list)

    def note(name, engine, seconds):
        speeds[name, engine].append(sum(r.new_tokens for r in built[name]) / seconds)
        print(f"{name:9} {engine:13} {speeds[name, engine][-1]:7.1f} tokens/s", flush=True)

    for _ in range(args.runs):
        limit = Limit(args.model_path)
        print(f"{limit.flops / 1e9:.0f} GFLOP/s, {limit.bandwidth / 1e9:.1f} GB/s")
        for name, requests in built.items():
            note(name, "the limit", limit.seconds(requests))
        for engine in args.engines:
            with ENGINES[engine](args) as run:
                run(workloads.build("warm-up", tokenizer))
                for name, requests in built.items():
                    began = time.perf_counter()
                    if run(requests) != [request.new_tokens for request in requests]:
                        raise SystemExit(f"{engine} did not make the tokens asked for on {name}")
                    note(name, engine, time.perf_counter() - began)
    for name in built if args.runs > 1 else ():
        medians = (f"{e} {statistics.median(v):.1f}" for (n, e), v in speeds.items() if n == name)
        print(f"medians on {name}: {', '.join(medians)}")


if __name__ == "__main__":
    main()
