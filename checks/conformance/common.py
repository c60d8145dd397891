"""What the checks of the trainers' clients share: tiny models, a server, and the oracle."""

import contextlib
import socket
import subprocess

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

PROMPT = list(range(5, 45))
TEMPERATURE = 0.8


def tiny_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200}
    config = LlamaConfig(
        **sizes,
        max_position_embeddings=32768,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    return AutoModelForCausalLM.from_config(config).eval()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(rollout, flags, port=0):
    """Gives the server's URL."""
    command = [rollout, "serve", *flags, "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@torch.no_grad()
def agreement(model, ids, logprobs):
    """For each token after the prompt, whether transformers gives it the same log-probability."""
    logits = model(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1]
    expected = (logits / TEMPERATURE).log_softmax(-1)[range(len(ids)), ids]
    return (expected - torch.tensor(logprobs)).abs() < 1e-3


def check(passed, what):
    print(("ok      " if passed else "FAILED  ") + what, flush=True)
    if not passed:
        raise SystemExit(1)
