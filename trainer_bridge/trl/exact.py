"""`Policy` in place of TRL's forward pass."""

from typing import Any

import torch
from torch import Tensor

from trainer_bridge.policy.policy import Policy
from trainer_bridge.stream.batch import Origin


def completion_values(
    policy: Policy, origin: Origin, ids: Tensor, mask: Tensor, columns: int, wants_entropy: bool
) -> list[Any]:
    """The log-probabilities and entropies of the last `columns` of TRL's rows, and 0 at padding.

    TRL pads prompts on the left and completions on the right. `Policy` wants padding only after.
    """
    is_token = mask.bool()
    is_scored = is_token.clone()
    is_scored[:, :-columns] = False
    order = (~is_token).argsort(dim=1, stable=True)
    moved = is_scored.gather(1, order)
    out = policy._score(ids.gather(1, order), moved, origin, origin.temperature, wants_entropy)
    zeros = torch.zeros(len(ids), columns, device=ids.device)
    return [
        None if values is None else zeros.masked_scatter(is_scored[:, -columns:], values[moved])
        for values in (out.logprobs, out.entropy)
    ]
