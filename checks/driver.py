"""An engine's core on random weights, in this process: no tokenizer, no sockets."""

import gc
import itertools
import random
import tempfile

import torch
from safetensors.torch import save_file

from rollout.checkpoint.tensors import read_files
from rollout.engine.process.startup import build_core, build_runner
from rollout.models.config import read_spec
from rollout.protocol.commands import Start, Switch
from rollout.protocol.messages import AdapterRef, Placement, Request
from rollout.protocol.sampling import SamplingParams
from rollout.protocol.settings import Settings
from rollout.protocol.weight_commands import Files, LoadAdapter


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def random_prompts(lengths, vocabulary):
    generator = random.Random(0)
    return [generator.choices(range(vocabulary), k=length) for length in lengths]


def start_engine(config, **settings):
    """As a server starts one."""
    free_memory()
    options = {"model_path": "random", "load_format": "dummy", "kernels": "triton"} | settings
    start = Start(Settings(**options), read_spec(config, {}, {}), [], None)
    runner, started = build_runner(start, Placement())
    return Driver(build_core(start, runner, started, runner.rules))


class Driver:
    def __init__(self, core):
        self.core, self.runner, self.model = core, core.runner, core.runner.model
        self._keys = itertools.count(1)

    def submit(self, prompts, new_tokens, adapters=None, seeds=None):
        """By default a prompt's seed is its length, so that it is the same in any batch."""
        rows = zip(
            prompts, seeds or map(len, prompts), adapters or [None] * len(prompts), strict=True
        )
        requests = [
            Request(next(self._keys), prompt, SamplingParams(), seed, new_tokens, adapter=adapter)
            for prompt, seed, adapter in rows
        ]
        self.core.submit(requests)
        return [request.key for request in requests]

    def generate(self, prompts, new_tokens, adapters=None, seeds=None):
        keys = self.submit(prompts, new_tokens, adapters, seeds)
        while self.core.can_step:
            self.core.step()
        outputs = {output.key: output.tokens for output in self.core.take_outputs()}
        return [outputs[key] for key in keys]

    def weights(self):
        """Copies, one at a time."""
        live = self.model.weights
        return ((name, live.read(name, slice(None))) for name in live.blocks)

    def stage(self, weights, takes_deltas=False, with_digest=True):
        self.runner.staging.open(1, takes_deltas)
        with self.runner.staging.bucket(1) as put:
            for name, tensor in weights:
                put(name, tensor)
        return self.runner.staging.check(is_partial=False, with_digest=with_digest)

    def switch(self):
        return self.core.switch(Switch(None, "recompute")).result()

    def update(self, weights):
        self.stage(weights, with_digest=False)
        return self.switch()

    def load_adapter(self, rank, seed):
        """A random one, on every projection that LoRA covers."""
        generator, tensors = torch.Generator().manual_seed(seed), {}
        for name, shape in self.model.weights.full_shapes.items():
            if name.endswith("_proj.weight") and ".experts." not in name and "kv_b" not in name:
                for half, sides in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                    noise = torch.randn(sides, generator=generator) * 0.03
                    tensors[name.replace(".weight", f".lora_{half}.weight")] = noise
        key = next(self._keys)
        with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
            save_file(tensors, file.name)
            self.runner.load_adapter(
                LoadAdapter(key, Files([file.name]), rank, False, {}, None), read_files([file.name])
            )
        return AdapterRef(key)
