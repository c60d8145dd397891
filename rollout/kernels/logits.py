"""Changes to logits that the sampler and a trainer's `Policy` must make with the same bits.

Each operation is elementwise and rounds once, so its result is the same in any batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.protocol.sampling import SamplingParams


def penalised(logits: Tensor, counts: Tensor, params: SamplingParams) -> Tensor:
    """The logits of tokens that the reply has had `counts` times, at least once each."""
    values = logits - counts * params.frequency_penalty - params.presence_penalty
    factor = params.repetition_penalty
    return torch.where(values < 0, values * factor, values / factor)


def banned_by(mask: bytes, vocabulary: int) -> np.ndarray:
    """[vocabulary] booleans, from a mask that has a bit for each allowed token."""
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=vocabulary, bitorder="little") == 0


def ban_placeholders(logits: Tensor, ids: Sequence[int], targets: Tensor | None = None) -> None:
    """Give the placeholders of images no probability, in place. A sampled one would have no image.

    A row that scores a placeholder as its target keeps that one, so that its result is finite.
    """
    for token in ids:
        if targets is None:
            logits[:, token].fill_(-torch.inf)
        else:
            logits[:, token].masked_fill_(targets != token, -torch.inf)
