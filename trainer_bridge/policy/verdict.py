"""Raise if `Policy` has not reproduced a token that it had to, and name the cause.

It has to while its model holds the weights that the trainer had when the batch was taken. A
reference model does not, and nor does the policy after an optimiser step on the same batch.
Two kinds of training are wrong whatever the weights are: on a batch that was taken after a step
without a push, and of a model that the `WeightSync` does not hold and that starts out different.
"""

import torch
from torch import Tensor, nn

from rollout.errors import RolloutError
from rollout.models.numerics import hardware_of
from trainer_bridge import ranks
from trainer_bridge.origin import Origin
from trainer_bridge.weights.digests import weight_digests
from trainer_bridge.weights.sharding import is_sharded
from trainer_bridge.weights.source import Weight


def _cause(
    origin: Origin, version: int, are_pushed: list[bool | None], device: torch.device
) -> str:
    if False in are_pushed:
        return (
            f"the weights have changed since version {version} was pushed. Call push() after "
            "the optimiser's step, and before the next batch"
        )
    if (hardware := hardware_of(device)) not in [each.hardware for each in origin.numerics]:
        return f"the model is on {hardware}, and the servers on {origin.numerics[0].hardware}"
    if None in are_pushed:
        return (
            "no WeightSync is open on the stream's client, so the servers hold other weights or "
            "another config. Create one for this model, and push() after every step"
        )
    return (
        "the weights are the pushed ones, so the batch's tensors have been edited, or else the "
        f"hardware or the kernels are at fault ({origin.numerics[0]})"
    )


def _is_apart(model: nn.Module, synced: frozenset[int]) -> bool:
    """A sync of a state dict has no modules to compare."""
    return bool(synced) and synced.isdisjoint(map(id, model.modules()))


def require_reproduced(
    found: Tensor,
    expected: Tensor,
    origin: Origin,
    version: int,
    weights: list[Weight],
    trained: nn.Module | None,
) -> None:
    """`expected` is NaN where nothing is owed. Collective for a sharded model.

    `trained` is the model, in a call with gradients. Without a `WeightSync`, a batch's first such
    call says what the weights were.
    """
    trainer, is_owed = origin.trainer, ~expected.isnan()
    is_first = trained is not None and not trainer.is_trained_on
    trainer.is_trained_on |= is_first
    if trainer.digests is None and is_first:
        trainer.digests = weight_digests(weights)
    # No rank can tell from its own shards that the weights are unchanged.
    gather = ranks.all_gather if any(is_sharded(x.base) for x in weights) else lambda own: [own]
    gaps = (found - expected)[is_owed & (found != expected)].abs()
    of_ranks = gather((len(gaps), int(is_owed.sum()), float(gaps.max()) if len(gaps) else 0.0))
    differing, owed, largest = zip(*of_ranks, strict=True)
    if not any(differing) or trainer.digests is None:
        return
    # One may have more weights: a tower that is not pushed, or a value head beside the policy.
    ours = weight_digests(weights)
    is_same = ours <= trainer.digests or ours >= trainer.digests
    are_same, are_pushed = zip(*gather((is_same, trainer.are_pushed)), strict=True)
    if all(are_same) or (trained is not None and False in are_pushed):
        cause = _cause(origin, version, list(are_pushed), found.device)
    elif trained and is_first and _is_apart(trained, trainer.modules):
        cause = (
            "the WeightSync holds another model than this one. Give it the model that trains, "
            "and call a reference model under torch.no_grad()"
        )
    else:
        return
    raise RolloutError(
        f"Policy differs from the sampler at {sum(differing)} of {sum(owed)} exact tokens, by up "
        f"to {max(largest):.3g}: {cause}. To train off-policy on purpose, give "
        "Policy(check_exact=False)"
    )
