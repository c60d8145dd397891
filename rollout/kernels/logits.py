"""Operations on logits in plain torch, which the sampler and a trainer's `Policy` share.

Each is elementwise and rounds once, or only compares. So its result is the same in any batch.
"""

import math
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


def _best_places(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """[rows, count] places. The lower id wins a tie, which `topk` would decide by the batch."""
    bits = values.view(torch.int32)
    ordered = bits.where(bits >= 0, bits ^ 0x7FFFFFFF)  # as the floats are
    return ((ordered.long() << 32) - ids).topk(count).indices


def likeliest(table: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values and ids of each row's `count` best tokens, the best first.

    They lie in the `count` blocks with the highest peaks, so only one pass reads the whole table.
    """
    rows, vocabulary = table.shape
    side = 2 ** max(round(math.log2(vocabulary / count) / 2), 0)  # as many peaks as candidates
    blocks, device = vocabulary // side, table.device
    peaks = table[:, : blocks * side].unflatten(1, (blocks, side)).amax(2)
    best = _best_places(peaks, torch.arange(blocks, device=device), min(count, blocks))
    inside = (best[:, :, None] * side + torch.arange(side, device=device)).flatten(1)
    rest = torch.arange(blocks * side, vocabulary, device=device).expand(rows, -1)
    ids = torch.cat([inside, rest], 1)
    ids = ids.gather(1, _best_places(table.gather(1, ids), ids, count))
    return table.gather(1, ids), ids
