"""Changes to the logits: penalties, a bias, and a logit processor."""

from msgspec.structs import replace

from rollout.engine.scheduling.plan import Chunk, ProcessorCall, SlotBias, SlotHistory
from rollout.engine.scheduling.sequence import Feature
from rollout.protocol.messages import Processor


class Penalties(Feature):
    """The runner appends each token that it samples, so planning need not wait for it."""

    can_draft = False

    def __init__(self, earlier: list[int], prompt_length: int) -> None:
        self._tokens = list(earlier)
        self._start = prompt_length - len(earlier)
        self._sent_end = 0  # the position after the last token that the runner has appended

    def add_to(self, chunk: Chunk) -> None:
        if chunk.is_admitted:
            self._sent_end = 0
        if chunk.sampling:
            # Tokens that a grammar forces are not sampled, so the runner lacks those.
            position = chunk.start + len(chunk.tokens)
            tokens = None if position == self._sent_end else self._tokens[:]
            history = SlotHistory(chunk.slot, self._start, tokens)
            chunk.sampling = replace(chunk.sampling, history=history)
            self._sent_end = position + 1

    def on_token(self, token: int) -> None:
        self._tokens.append(token)


class LogitBias(Feature):
    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self._is_sent = False

    def add_to(self, chunk: Chunk) -> None:
        if chunk.is_admitted:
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
