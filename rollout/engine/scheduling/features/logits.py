"""Changes to the logits: penalties, a bias, and a logit processor."""

from collections import Counter

from msgspec.structs import replace

from rollout.engine.scheduling.plan import Chunk, ProcessorCall, SlotBias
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


class LogitBias(Feature):
    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self._is_sent = False

    def add_to(self, chunk: Chunk) -> None:
        if chunk.first_page == 0:  # so begins each admission, which may bring another slot
            self._is_sent = False
        if chunk.sampling:
            bias = SlotBias(chunk.slot, b"" if self._is_sent else self._packed)
            chunk.sampling = replace(chunk.sampling, bias=bias)
            self._is_sent = True


class LogitProcessor(Feature):
    can_draft = False
    can_plan_ahead = False

    def __init__(self, processor: Processor, prompt: list[int]) -> None:
        self._call = ProcessorCall(processor.name, processor.params, prompt, [])

    def add_to(self, chunk: Chunk) -> None:
        if chunk.sampling:
            chunk.sampling = replace(chunk.sampling, processor=self._call)

    def on_token(self, token: int) -> None:
        self._call.output.append(token)
