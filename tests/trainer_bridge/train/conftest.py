"""`rollout train` on a toy task: repeat the token that follows the prompt's first one."""

import itertools
import json
import multiprocessing
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.launch import ENVIRONMENT
from tests.support.server import Server

USER = "tests.support.user_code"
SIZES = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.05}


@pytest.fixture(scope="package")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES)).save_pretrained(
        folder / "model"
    )
    rows = [
        {"input_ids": [a, b], "answer": (a + 1) % 8}
        for a, b in itertools.product(range(8), repeat=2)
    ]
    for name, own in (("train", rows), ("held_out", rows[::3])):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    flags = ["--model-path", folder / "model", "--skip-tokenizer-init", "--ignore-eos"]
    flags += ["--max-new-tokens", 2, "--groups", 8, "--learning-rate", 0.003, "--warmup-steps", 2]
    inputs = ["--input", folder / "train.jsonl", "--eval-input", folder / "held_out.jsonl"]
    reward = ["--reward", f"{USER}:successor"]
    return SimpleNamespace(
        folder=folder,
        model=folder / "model",
        bare=flags,
        inputs=inputs,
        reward=reward,
        flags=flags + inputs + reward,
    )


@pytest.fixture(scope="package")
def toy_server(toy):
    with Server(toy.model, "--skip-tokenizer-init") as running:
        yield running


def _command(arguments, printed, before):
    with open(printed, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    from trainer_bridge.train.__main__ import main

    if before:
        before()
    status = main(arguments)
    sys.stdout.flush()
    sys.exit(status)


class Run:
    def __init__(self, context, output, flags, before):
        self.output, self._printed = output, output.with_suffix(".txt")
        arguments = [*map(str, flags), "--output", str(output)]
        self.process = context.Process(target=_command, args=(arguments, self._printed, before))
        self.process.start()

    def ended(self, status=0):
        self.process.join()
        self.text = self._printed.read_text()
        assert self.process.exitcode == status, self.text[-5000:]
        return self

    def lines(self, figure="reward"):
        found = map(json.loads, (self.output / "metrics.jsonl").read_text().splitlines())
        return [line for line in found if figure in line]

    def curve(self, figure):
        return [line[figure] for line in self.lines(figure)]

    def samples(self, step):
        return list(
            map(json.loads, (self.output / f"samples/{step:06}.jsonl").read_text().splitlines())
        )

    def weights(self):
        return (self.output / "model/model.safetensors").read_bytes()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts the command in a process that is forked after the slow imports."""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["trainer_bridge.train.loop", "transformers.models.llama.modeling_llama", "peft", __name__]
    )
    runs = []

    def start(*flags, name="out", before=None):
        runs.append(Run(context, tmp_path / name, flags, before))
        return runs[-1]

    yield start
    for run in runs:
        run.process.kill()


@pytest.fixture
def train(start, toy, toy_server):
    """The toy task on a shared server, to its end."""

    def train(*flags, status=0, **options):
        return start(*toy.flags, "--servers", toy_server.url, *flags, **options).ended(status)

    return train
