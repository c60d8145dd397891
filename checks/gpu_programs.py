"""Checks that run whole programs as a user would, on random weights with a made-up tokenizer."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from checks.shapes import QWEN3_06B, TOY
from rollout.runtime.gpu_memory.plan import GIB
from trainer_bridge import LocalFleet, Policy, RolloutClient, RolloutStream, WeightSync

ROLLOUT = (sys.executable, "-m", "rollout")
LEFT_FREE = 36 * GIB  # of a GPU for two ranks and a server, which is less than they would like


def parity(sample, row):
    return sample.output_ids[0] % 2


@contextlib.contextmanager
def _workspace(is_toy):
    """A folder with `model/` and `prompts.jsonl`."""
    config = (
        TOY | {"vocab_size": 320, "dtype": "float32", "num_key_value_heads": 2}
        if is_toy
        else QWEN3_06B
    )
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    config = AutoConfig.for_model(**config | {"max_position_embeddings": 2048, "eos_token_id": 0})
    with tempfile.TemporaryDirectory(prefix="rollout-check-") as name:
        folder = Path(name)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(
            folder / "model"
        )
        rows = ({"prompt": f"{k} + 1 =", "answer": k + 1} for k in range(16))
        (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        yield folder


def _as_rank(rank, count, port):
    """With too few GPUs the ranks share one, which NCCL allows if it takes them for two hosts."""
    own = {"RANK": rank, "WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    own |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": count, "GLOO_SOCKET_IFNAME": "lo"}
    if 0 < torch.cuda.device_count() < count:
        own |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"rank{rank}"}
    return os.environ | {name: str(value) for name, value in own.items()}


def _on_ranks(count, *command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = list(map(str, command))
    ranks = [subprocess.Popen(command, env=_as_rank(rank, count, port)) for rank in range(count)]
    return not any([each.wait() for each in ranks])


def _gaps(run):
    path = run / "metrics.jsonl"
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [line["logprob_gap"] for line in lines if "logprob_gap" in line]


def readme(device, is_toy):
    with _workspace(is_toy) as folder:
        model, prompts = folder / "model", folder / "prompts.jsonl"
        serve = [*ROLLOUT, "serve", "--model-path", model, "--port", "0"]
        with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1]
                body = {
                    "text": "The sky is",
                    "sampling_params": {"max_new_tokens": 8, "ignore_eos": True},
                }
                reply = httpx.post(f"{url}/generate", json=body, timeout=60, trust_env=False).json()
                yield len(reply["output_ids"]) == 8, "rollout serve answers"
            finally:
                server.terminate()
        run = ["run", "--model-path", model, "--input", prompts, "--n=2", "--max-new-tokens=8"]
        subprocess.run(
            [*ROLLOUT, *run, "--output", (samples := folder / "samples.jsonl")], check=True
        )
        yield len(samples.read_text().splitlines()) == 32, "rollout run samples a file"
        train = ["train", "--model-path", model, "--input", prompts, "--eval-input", prompts]
        train += ["--reward=checks.gpu_programs:parity", "--max-new-tokens=8", "--groups=4"]
        subprocess.run([*ROLLOUT, *train, "--steps=2", "--output", folder / "out"], check=True)
        yield _gaps(folder / "out") == [0, 0], "rollout train has a gap of 0"
        has_run = _on_ranks(
            1, sys.executable, "examples/grpo.py", model, prompts, folder / "own", 2
        )
        yield has_run and _gaps(folder / "own") == [0, 0], "a loop of one's own has a gap of 0"
    with tempfile.TemporaryDirectory(prefix="rollout-check-") as output:
        trl = [
            sys.executable,
            "examples/trl_grpo.py",
            "--output",
            output,
            "--steps",
            "2",
            "--sleep",
        ]
        subprocess.run(trl, check=True)
        lines = json.loads(Path(output, "log.json").read_text())
        gaps = [line["sampling/sampling_logp_difference/max"] for line in lines]
        yield gaps == [0, 0], "TRL's trainer has a gap of 0"


def train_in_tight_memory(device, is_toy):
    """`rollout train` on two ZeRO-3 ranks, which take turns with their servers."""
    devices = [torch.device("cuda", k) for k in range(min(torch.cuda.device_count(), 2))]
    sizes = [max(torch.cuda.mem_get_info(each)[0] - LEFT_FREE, 0) for each in devices]
    ballast = [
        torch.empty(n, dtype=torch.uint8, device=x) for n, x in zip(sizes, devices, strict=True)
    ]
    with _workspace(is_toy) as folder:
        flags = ["--model-path", folder / "model", "--input", folder / "prompts.jsonl"]
        flags += ["--output", folder / "out", "--reward", "checks.gpu_programs:parity"]
        flags += ["--steps=3", "--groups=4", "--zero-stage=3", "--colocated", "--top-p=0.95"]
        flags += [f"--max-new-tokens={8 if is_toy else 256}", "--learning-rate=1e-4"]
        flags += ["--zero-options", '{"reduce_bucket_size": 10000000}']
        has_run = _on_ranks(2, *ROLLOUT, "train", *flags)
        yield has_run and _gaps(folder / "out") == [0, 0, 0], "three steps, each with a gap of 0"
        yield (folder / "out/model/config.json").exists(), "the model is written"
    del ballast


def transports(device, is_toy):
    """Each into a server of two ranks, also while it is released. Then trainers are killed."""
    with _workspace(is_toy) as folder:
        model = AutoModelForCausalLM.from_pretrained(folder / "model").to(device)
        flags = ["--tp-size=2", "--max-total-tokens=8192", "--log-level=warning"]
        flags += ["--gpu-id-step=0"] * (torch.cuda.device_count() == 1)
        options = {"n": 4, "max_new_tokens": 16, "top_k": 50}
        with (
            LocalFleet(1, folder / "model", flags) as fleet,
            RolloutClient(fleet.urls) as client,
            RolloutStream(client, folder / "prompts.jsonl", parity, **options) as stream,
        ):
            ways = [(name, False) for name in ("distributed", "shared", "tensor", "disk")]
            for version, (name, delta) in enumerate([*ways, ("distributed", True)]):
                sync = WeightSync(client, model, name, version=3 * version, delta=delta)
                for state, block in (
                    ("serving", contextlib.nullcontext),
                    ("released", client.released),
                ):
                    with block():
                        for parameter in model.parameters():
                            parameter.data.view(-1)[::50] *= 1.05
                        push = sync.push()
                    batch = stream.next_batch(2).to(device)
                    with torch.no_grad():
                        gap = batch.compare(Policy(model)(batch).logprobs)
                    what = f"{name}{' with deltas' * delta}, {state}: {push.seconds:.2f} s"
                    yield gap == 0 and bool(batch.exact.any()), f"{what}, and a gap of {gap}"
                sync.close()
    killing = [sys.executable, "-m", "checks.nccl_check", *["--gloo"] * is_toy]
    yield subprocess.run(killing).returncode == 0, "a killed trainer, and one that follows it"
