"""Changes to logits that the sampler and a trainer's `Policy` must make with the same bits.

Each operation is elementwise and rounds once, so its result is the same in any batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.protocol.sampling import SamplingParams
from rollout.runtime.cuda import upload


def penalty_factors(params: Sequence[SamplingParams], device: torch.device) -> Tensor:
    """[rows, 3], for `penalised`. A GPU would divide by a plain number through its reciprocal."""
    rows = [(x.frequency_penalty, x.presence_penalty, x.repetition_penalty) for x in params]
    return upload(rows, np.float32, device)


def penalised(logits: Tensor, counts: Tensor, factors: Tensor) -> Tensor:
    """[rows, tokens]: the logits of tokens that the reply has had `counts` times."""
    frequency, presence, repetition = factors[:, :, None].unbind(1)
    values = logits - counts * frequency - presence
    return torch.where(values < 0, values * repetition, values / repetition).where(
        counts > 0, logits
    )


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
