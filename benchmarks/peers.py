"""The engines that throughput.py times. Each yields `run(requests)`, which counts tokens."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
from serving import generate_body, generate_together, post_together, serving

LLAMA_FLAGS = "-np 64 -c 40960 -fa on -kvu --cache-ram 0 --threads-http 80"
VLLM_FLAGS = "--max-model-len 2560"
# Without instructions for bfloat16, the peers are faster in float32.
HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
VLLM_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "3",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def _peer(command, environment=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    url, environment = f"http://127.0.0.1:{port}", os.environ | (environment or {})
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} ended at start-up:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


@contextlib.contextmanager
def rollout(options, *flags):
    def run(requests):
        replies = generate_together(url, [generate_body(r.prompt, r.new_tokens) for r in requests])
        return [len(reply["meta_info"]["output_token_logprobs"]) for reply in replies]

    with serving(options.model_path, *flags, *options.rollout_flags.split()) as (url, _):
        yield run


@contextlib.contextmanager
def llama_cpp(options):
    """Without log-probabilities, which would slow it."""

    def count(reply, request):
        if reply.status_code == 500 and "parse" in reply.text:
            return request.new_tokens  # it made them all, and then refused their broken UTF-8
        return reply.raise_for_status().json()["tokens_predicted"]

    def run(requests):
        shared = {"samplers": ["temperature"], "temperature": 1.0, "ignore_eos": True}
        bodies = [{"prompt": r.prompt, "n_predict": r.new_tokens} | shared for r in requests]
        return list(map(count, post_together(f"{url}/completion", bodies), requests))

    if not options.gguf:
        raise SystemExit("llama.cpp needs --gguf, the model in float16")
    command = [options.llama_server, "-m", options.gguf, "-t", str(os.cpu_count())]
    with _peer(command + LLAMA_FLAGS.split()) as url:
        yield run


@contextlib.contextmanager
def vllm(options):
    def run(requests):
        shared = {"temperature": 1.0, "top_p": 1.0, "ignore_eos": True, "logprobs": 0}
        bodies = [{"prompt": r.prompt, "max_tokens": r.new_tokens} | shared for r in requests]
        replies = post_together(f"{url}/v1/completions", bodies)
        return [r.raise_for_status().json()["usage"]["completion_tokens"] for r in replies]

    command = [options.vllm, "serve", options.model_path, *VLLM_FLAGS.split()]
    command += ["--dtype", "bfloat16" if HAS_BFLOAT16 else "float32"]
    with _peer(command, VLLM_ENVIRONMENT) as url:
        yield run


@contextlib.contextmanager
def openvino(options):
    """With 16-bit weights and KV, but without HTTP or log-probabilities."""

    def run(requests):
        workload = [{"prompt": r.prompt, "new_tokens": r.new_tokens} for r in requests]
        print(json.dumps(workload), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    if not options.openvino_env:
        raise SystemExit("openvino needs --openvino-env, with openvino-genai and optimum-intel")
    programs, quiet = Path(options.openvino_env, "bin"), os.environ | {"CI": "true"}  # no telemetry
    properties = json.dumps({"KV_CACHE_PRECISION": "bf16" if HAS_BFLOAT16 else "f16"})
    with tempfile.TemporaryDirectory() as folder:
        export = ["export", "openvino", "--model", options.model_path, "--weight-format=fp16"]
        export += ["--task=text-generation-with-past", folder]
        subprocess.run(
            [programs / "optimum-cli", *export], env=quiet, check=True, capture_output=True
        )
        command = [
            programs / "python",
            Path(__file__).with_name("openvino_peer.py"),
            folder,
            properties,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=quiet, **pipes) as process:
            yield run


@contextlib.contextmanager
def transformers(options):
    """One padded float32 batch through `generate`, as a plain GRPO trainer does it."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(options.model_path, dtype=torch.float32)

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


ENGINES = {
    "rollout": rollout,
    "rollout-bf16": lambda options: rollout(options, "--dtype=bfloat16"),
    "llama.cpp": llama_cpp,
    "vllm": vllm,
    "openvino": openvino,
    "transformers": transformers,
}
