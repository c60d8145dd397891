"""Run plans on a device. Owns the model, the KV pool and the staging copy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.engine import sampler
from rollout.engine.batch import build_batch
from rollout.engine.models.decoder import Decoder
from rollout.engine.plan import Chunk, Result
from rollout.engine.weights.staging import Staging
from rollout.messages import MemoryTag

SCORING_ROWS = 48  # prompt positions whose logits exist at once


@dataclass(slots=True)
class Launched:
    plan: list[Chunk]
    scores: list[list[sampler.Picks]]  # per chunk
    drawn: sampler.Picks | None  # a row for each chunk that draws


class Runner:
    def __init__(self, model: Decoder, staging: Staging, pages: int) -> None:
        self.model = model
        self.staging = staging
        self.pages = pages
        self._caches = model.new_caches(pages + 1)  # the last page takes writes that nobody reads

    def launch(self, plan: list[Chunk]) -> Launched:
        kernels = self.model.kernels
        hidden = self.model.forward(build_batch(plan, self.pages, kernels.device), self._caches)
        scores, rows, draws, wanted, start = [], [], [], [], 0
        for chunk in plan:
            scores.append(self._score(chunk, hidden, start))
            start += len(chunk.tokens)
            if chunk.draw:
                rows.append(start - 1)
                draws.append(chunk.draw)
                wanted.append(chunk.logprobs)
        if not draws:
            return Launched(plan, scores, None)
        logits = self.model.logits(hidden[rows])
        return Launched(plan, scores, sampler.sample(kernels, logits, draws, wanted))

    def _score(self, chunk: Chunk, hidden: Tensor, start: int) -> list[sampler.Picks]:
        if chunk.scoring is None:
            return []
        blocks, first = [], start + chunk.scoring.first
        for offset in range(0, len(chunk.scoring.targets), SCORING_ROWS):
            targets = chunk.scoring.targets[offset : offset + SCORING_ROWS]
            logits = self.model.logits(hidden[first + offset : first + offset + len(targets)])
            blocks.append(sampler.score(self.model.kernels, logits, targets, chunk.logprobs))
        return blocks

    def collect(self, launched: Launched) -> list[Result]:
        """Wait for the device and read the results, one per chunk."""
        drawn = iter(launched.drawn.tokens() if launched.drawn else ())
        return [
            Result(
                scores=[token for block in blocks for token in block.tokens()],
                token=next(drawn) if chunk.draw else None,
            )
            for chunk, blocks in zip(launched.plan, launched.scores, strict=True)
        ]

    def switch_weights(self) -> None:
        self.staging.apply()

    def set_released(self, tags: set[MemoryTag]) -> None:
        """Give back the memory of `tags`, and take all other memory again."""
        device = self.model.kernels.device
        if "kv_cache" in tags:
            self._caches = []
        self.model.weights.move(torch.device("cpu") if "weights" in tags else device)
        self.staging.reserve("weights" not in tags)
        if "kv_cache" not in tags and not self._caches:
            self._caches = self.model.new_caches(self.pages + 1)
        if device.type == "cuda":
            torch.cuda.empty_cache()
