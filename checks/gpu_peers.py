"""Decode speed of other engines, on random weights of the same shape."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checks.driver import free_memory, random_prompts
from checks.gpu_speed import seconds_of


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


def peer(name, config, batches, prompt, steps, timeout):
    """SGLang or vLLM, in a process of its own. None if it fails or takes too long."""
    free_memory()
    with tempfile.TemporaryDirectory() as folder:
        architecture = f"{config['model_type'].capitalize()}ForCausalLM"
        AutoConfig.for_model(**config, architectures=[architecture]).save_pretrained(folder)
        job = json.dumps([name, folder, batches, prompt, steps])
        try:
            subprocess.run([sys.executable, "-m", __name__, job], timeout=timeout, check=True)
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
