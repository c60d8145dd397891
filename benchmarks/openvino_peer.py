"""OpenVINO GenAI for `peers.py`, in that package's own environment.

It reads a workload from each line of its input, and prints how many tokens each request got.
"""

import json
import sys

import numpy as np
import openvino
import openvino_genai


def main(folder, properties):
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = 3  # GB
    scheduler.max_num_batched_tokens = 512
    engine = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    sampling = {"do_sample": True, "temperature": 1.0, "top_p": 1.0, "ignore_eos": True}
    for workload in map(json.loads, sys.stdin):
        prompts, configs = [], []
        for seed, request in enumerate(workload):
            prompts.append(openvino.Tensor(np.array(request["prompt"], np.int64)[None]))
            own = {"max_new_tokens": request["new_tokens"], "rng_seed": seed}
            configs.append(openvino_genai.GenerationConfig(**sampling, **own))
        results = engine.generate(prompts, configs)
        print([len(each.m_generation_ids[0]) for each in results], flush=True)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
