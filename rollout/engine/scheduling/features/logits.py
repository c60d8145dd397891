"""Changes to the logits that depend on the tokens so far: penalties, and a logit processor."""

from collections import Counter

from msgspec.structs import replace

from rollout.engine.scheduling.plan import Chunk, ProcessorCall
from rollout.engine.scheduling.sequence import Feature
from rollout.protocol.messages import Processor


class Penalties(Feature):
    can_draft = False
    can_plan_ahead = False

    def __init__(self, earlier: list[int]) -> None:
        self._counts = Counter(earlier)

    def add_to(self, chunk: Chunk) -> None:
        if chunk.sampling:
            chunk.sampling = replace(chunk.sampling, counts=self._counts)

    def on_token(self, token: int) -> None:
        self._counts[token] += 1


class LogitProcessor(Feature):
    can_draft = False
    can_plan_ahead = False

    def __init__(self, processor: Processor, prompt: list[int]) -> None:
        self._call = ProcessorCall(processor.name, processor.params, list(prompt))

    def add_to(self, chunk: Chunk) -> None:
        if chunk.sampling:
            chunk.sampling = replace(chunk.sampling, processor=self._call)

    def on_token(self, token: int) -> None:
        self._call.tokens.append(token)
