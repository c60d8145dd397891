"""Decode speed against this device's measured limits, and against peers."""

import importlib.util
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checks.driver import free_memory, random_prompts


def seconds_of(work, device, repeats=1):
    def synchronise():
        if device.type == "cuda":
            torch.cuda.synchronize()

    synchronise()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronise()
    return (time.perf_counter() - began) / repeats


def measure_limits(device, side):
    """Bytes per second of a copy, and operations per second of a square product."""
    square = torch.randn(side, side, device=device).bfloat16()
    source, target = torch.zeros(2, 8 * side * side, dtype=torch.bfloat16, device=device)
    works = (lambda: target.copy_(source), lambda: square @ square)
    copy, product = (min(seconds_of(work, device, 5) for _ in range(3)) for work in works)
    return 2 * source.nbytes / copy, 2 * side**3 / product


def ideal_step(model, batch, context, limits):
    """The longer of reading the weights and KV once, and of the products with the weights."""
    sizes = {name: math.prod(shape) for name, shape in model.weights.full_shapes.items()}
    unread = 0 if model.spec.tie_word_embeddings else sizes["model.embed_tokens.weight"]
    weights = sum(sizes.values()) - unread
    read = weights * model.weights.dtype.itemsize + batch * context * model.cache_bytes_per_token
    return max(read / limits[0], 2 * weights * batch / limits[1])


def ours(driver, device, batches, prompt, steps, limits):
    """Tokens per second and the share of the limit, for each batch size."""
    core, results = driver.core, {}
    for batch in batches:
        driver.submit(random_prompts([prompt] * batch, driver.spec.vocab_size), 2 * steps + 8)
        while core.scheduler.waiting or not core.scheduler.running[-1].new_tokens:
            core.step()
        seconds = seconds_of(core.step, device, steps)
        if len(core.scheduler.running) != batch:
            raise SystemExit(f"the KV pool cannot hold {batch} sequences")
        ideal = ideal_step(core.runner.model, batch, prompt + steps / 2, limits)
        results[batch] = batch / seconds, ideal / seconds
        core.interrupt()
    return results


def decode_speed(generate, batch, steps):
    """From the difference between a long and a short run, so that the prefill cancels."""
    generate(2)
    short, long = (seconds_of(lambda n=n: generate(n), torch.device("cpu")) for n in (2, 2 + steps))
    return batch * steps / max(long - short, 1e-9)


def transformers(config, device, batches, prompt, steps):
    free_memory()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each length, so each step
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()

    def speed(batch):
        ids = torch.tensor(random_prompts([prompt] * batch, config["vocab_size"]), device=device)
        options = {
            "attention_mask": torch.ones_like(ids),
            "do_sample": True,
            "top_k": 0,
            "pad_token_id": 0,
        }
        return decode_speed(
            lambda n: model.generate(ids, min_new_tokens=n, max_new_tokens=n, **options).tolist(),
            batch,
            steps,
        )

    return {batch: speed(batch) for batch in batches}


def installed_peer():
    return next(filter(importlib.util.find_spec, ("sglang", "vllm")), None)


def peer(name, config, batches, prompt, steps, patience):
    """SGLang or vLLM, in a process of its own. None if it fails or takes too long."""
    free_memory()
    with tempfile.TemporaryDirectory() as folder:
        architecture = f"{config['model_type'].capitalize()}ForCausalLM"
        AutoConfig.for_model(**config, architectures=[architecture]).save_pretrained(folder)
        job = json.dumps([name, folder, batches, prompt, steps])
        try:
            subprocess.run([sys.executable, "-m", __name__, job], timeout=patience, check=True)
        except subprocess.SubprocessError:
            return None
        return dict(zip(batches, json.loads(Path(folder, "speeds").read_text()), strict=True))


def _run_peer(name, folder, batches, prompt, steps):
    shared = {"load_format": "dummy", "skip_tokenizer_init": True}
    if name == "sglang":
        import sglang

        engine = sglang.Engine(
            model_path=folder, disable_radix_cache=True, context_length=4096, **shared
        )

        def generate(prompts, count):
            engine.generate(
                input_ids=prompts, sampling_params={"max_new_tokens": count, "ignore_eos": True}
            )
    else:
        import vllm

        engine = vllm.LLM(folder, enable_prefix_caching=False, max_model_len=4096, **shared)

        def generate(prompts, count):
            params = vllm.SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False)
            engine.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)

    speeds = [
        decode_speed(
            lambda n, b=batch: generate(random_prompts([prompt] * b, 1000), n), batch, steps
        )
        for batch in batches
    ]
    Path(folder, "speeds").write_text(json.dumps(speeds))


if __name__ == "__main__":
    _run_peer(*json.loads(sys.argv[1]))
