"""Where a batch came from: the servers' numerics, and the trainer's weights when it was taken."""

from dataclasses import dataclass, field
from typing import Self

import torch

from rollout.client.monitor import ServerInfo
from rollout.models.numerics import hardware_of, software_of
from rollout.protocol.replay import Numerics
from rollout.protocol.validation import convert
from rollout.text.source import TokenizerSource


def _default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@dataclass
class TrainerWeights:
    """This rank's weights when a batch was taken. Without a `WeightSync`, they are unknown."""

    device: torch.device | None = None
    digests: frozenset[int] | None = None
    are_pushed: bool | None = None  # they had not changed since the last push
    modules: frozenset[int] = frozenset()  # the ids of the modules in the sync's model
    is_trained_on: bool = False  # `Policy` has had a call with gradients for the batch


@dataclass(frozen=True)
class Origin:
    """What the trainer must match to get a batch's log-probabilities bit for bit."""

    numerics: list[Numerics]  # of all servers that sampled for any rank, each once
    temperature: float
    has_adapter: bool  # the servers apply a LoRA adapter that is not merged
    context_length: int
    processors: str  # the folder or hub name from which the servers load theirs
    tokenizer: TokenizerSource | None  # the same, if they have a tokenizer
    trainer: TrainerWeights = field(default_factory=TrainerWeights)

    @classmethod
    def of(cls, info: ServerInfo, temperature: float, has_adapter: bool) -> Self:
        """`info` is one server's. Its numerics stand in until the samples have named theirs."""
        return cls(
            numerics=[convert(info["numerics"], Numerics)],
            temperature=temperature,
            has_adapter=has_adapter,
            context_length=info["context_length"],
            processors=info["tokenizer_path"] or info["model_path"],
            tokenizer=TokenizerSource.of_server(info),
        )

    def obstacle_to(self, numerics: Numerics) -> str | None:
        """Why this rank cannot reproduce a server's bits, or None if it can."""
        if numerics.inexact_because:
            return f"a server is not exact, since {numerics.inexact_because}"
        hardware = hardware_of(self.trainer.device or _default_device())
        if numerics.hardware != hardware:
            return f"a server runs on {numerics.hardware}, and the trainer on {hardware}"
        if numerics.software != (software := software_of(numerics.kernels, numerics.has_tower)):
            return f"a server has {numerics.software}, and the trainer {software}"
        return None
