"""An engine's core in this process, stepped by hand."""

import itertools

from rollout import SamplingParams, Settings
from rollout.engine.process.rendezvous import Rendezvous
from rollout.engine.process.startup import build_core, build_runner
from rollout.frontend.builder import RequestBuilder
from rollout.frontend.model import resolve_model
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.generation import PromptCall
from rollout.protocol.messages import Logprobs, Placement


class LocalEngine:
    def __init__(self, path, placement=None, **settings):
        """With a `placement`, it is one rank of several, which must all make the same calls."""
        settings = {"skip_tokenizer_init": True, "max_total_tokens": 4096, "threads": 1} | settings
        model = resolve_model(Settings(model_path=str(path), **settings))
        start = model.start_command()
        rendezvous = placement and Rendezvous(placement)
        placement = placement or Placement(threads=settings.get("threads"))
        runner, started = build_runner(start, placement, rendezvous)
        self.numerics = started.numerics
        self.core, self.staging = build_core(start, runner, started, runner.rules), runner.staging
        self.core.clock = itertools.count().__next__  # so that no count depends on the machine
        self.builder = RequestBuilder(model, started.pages * PAGE_SIZE)
        self.tokens, self.scores, self.last = {}, {}, {}

    def submit(self, prompt, logprobs=None, resumed=0, stream_interval=0, **params):
        params = SamplingParams(**{"ignore_eos": True, "max_new_tokens": 24} | params)
        call = PromptCall(
            prompt,
            params,
            logprobs or Logprobs(),
            resumed_tokens=resumed,
            stream_interval=stream_interval,
        )
        (request,) = self.builder.requests(call)
        self.core.submit([request])
        return request.key

    def run(self, steps=10**9):
        while self.core.can_step and steps:
            self.core.step()
            steps -= 1
        for output in self.core.take_outputs():
            self.tokens.setdefault(output.key, []).extend(output.tokens)
            self.scores.setdefault(output.key, []).extend(output.prompt_scores)
            self.last[output.key] = output

    def generate(self, prompt, **params):
        key = self.submit(prompt, **params)
        self.run()
        return self.tokens[key]


def ids(tokens):
    return [token.id for token in tokens]


def values(tokens):
    return [token.logprob for token in tokens]
