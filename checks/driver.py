"""An engine's core on random weights, in this process: no tokenizer, no sockets."""

import gc
import itertools
import random

import torch

from rollout.commands import Start, Switch
from rollout.config import Settings
from rollout.engine.startup import build_core, build_runner
from rollout.messages import Place, Request
from rollout.model_spec import read_spec
from rollout.sampling import SamplingParams


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def random_prompts(lengths, vocabulary):
    generator = random.Random(0)
    return [[generator.randrange(vocabulary) for _ in range(length)] for length in lengths]


class Driver:
    def __init__(self, config, **settings):
        free_memory()
        self.spec = read_spec(config, {}, {})
        options = {"model_path": "random", "load_format": "dummy", "kernels": "triton"} | settings
        start = Start(Settings(**options), self.spec, [], None)
        runner, started = build_runner(start, Place())
        self.core, self.staging = build_core(start, runner, started), runner.staging
        self._keys = itertools.count()

    def submit(self, prompts, new_tokens, **params):
        """A prompt's seed is its length, so that it is the same in any batch."""
        params = SamplingParams(**params)
        requests = [Request(next(self._keys), p, params, len(p), new_tokens) for p in prompts]
        self.core.submit(requests)
        return [request.key for request in requests]

    def generate(self, prompts, new_tokens, **params):
        keys = self.submit(prompts, new_tokens, **params)
        while self.core.can_step:
            self.core.step()
        outputs = {output.key: output.tokens for output in self.core.take_outputs()}
        return [outputs[key] for key in keys]

    def weights(self):
        """Copies, one at a time."""
        live = self.staging.live
        return ((name, live.read(name, 0, shape[0])) for name, shape in live.full_shapes.items())

    def update(self, weights):
        self.staging.open(1)
        for name, tensor in weights:
            self.staging.put(1, name, tensor)
        self.staging.check(partial=False)
        return self.core.switch(Switch(None, "recompute")).result()
