"""The policy-gradient losses. Each is a pure function from a micro-batch to a loss for each token.

Three policies meet in a step. The sampler's made the tokens, and may be some versions old. The
proximal one, as of the step's start, anchors the clipping. The current one learns. An algorithm
sees only the last two: `step_loss` corrects for the first, as in AReaL's decoupled loss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rollout.errors import InvalidInput
from trainer_bridge.stream.group import SPREAD_EPSILON


@dataclass(frozen=True)
class LossInputs:
    logprobs: Tensor  # [rows, width], of the current policy, with gradients
    proximal_logprobs: Tensor  # [rows, width]
    mask: Tensor  # [rows, width], true for sampled tokens
    centred_rewards: Tensor  # [rows, 1]: each row's reward less its group's mean
    spreads: Tensor  # [rows, 1]: the standard deviation of its group's rewards
    group_size: int
    clip_low: float
    clip_high: float

    @property
    def advantages(self) -> Tensor:
        return self.centred_rewards / (self.spreads + SPREAD_EPSILON)

    @property
    def log_ratios(self) -> Tensor:
        return (self.logprobs - self.proximal_logprobs) * self.mask

    def clipped(self, ratios: Tensor, advantages: Tensor) -> Tensor:
        """PPO's loss."""
        bounded = ratios.clamp(1 - self.clip_low, 1 + self.clip_high)
        return -torch.minimum(ratios * advantages, bounded * advantages)


def grpo(x: LossInputs) -> Tensor:
    return x.clipped(x.log_ratios.exp(), x.advantages)


def dr_grpo(x: LossInputs) -> Tensor:
    return x.clipped(x.log_ratios.exp(), x.centred_rewards)


def gspo(x: LossInputs) -> Tensor:
    """A sample has one ratio, the geometric mean of its tokens'."""
    lengths = x.mask.sum(1, keepdim=True).clamp(min=1)
    return x.clipped((x.log_ratios.sum(1, keepdim=True) / lengths).exp(), x.advantages)


def rloo(x: LossInputs) -> Tensor:
    """A sample is one action, and its baseline is the mean reward of the group's others."""
    leave_one_out = x.centred_rewards * x.group_size / max(x.group_size - 1, 1)
    return x.clipped(x.log_ratios.sum(1, keepdim=True).exp(), leave_one_out)


def cispo(x: LossInputs) -> Tensor:
    """The clipped ratio is a weight without a gradient, so every token keeps its own."""
    weights = x.log_ratios.detach().exp().clamp(1 - x.clip_low, 1 + x.clip_high)
    return -weights * x.advantages * x.logprobs


@dataclass(frozen=True)
class Algorithm:
    """A loss with its published settings."""

    loss: Callable[[LossInputs], Tensor]  # gives [rows, width], or [rows, 1] for all of a row
    # The mean is over all tokens, or over each row and then over rows, or over rows times the
    # length limit.
    average: Literal["tokens", "rows", "limit"] = "tokens"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dynamic_sampling: bool = False
    overlong_share: float = 0.0

    def __call__(self, x: LossInputs) -> Tensor:
        losses, (rows, width) = self.loss(x), x.mask.shape
        if (shape := tuple(getattr(losses, "shape", ()))) not in ((rows, width), (rows, 1)):
            raise InvalidInput(
                f"the algorithm's losses have the shape {shape}, not ({rows}, {width} or 1)"
            )
        return losses


ALGORITHMS = {
    "grpo": Algorithm(grpo, "rows"),
    "dr_grpo": Algorithm(dr_grpo, "limit"),
    "dapo": Algorithm(grpo, clip_high=0.28, dynamic_sampling=True, overlong_share=0.2),
    "gspo": Algorithm(gspo, "rows", clip_low=3e-4, clip_high=4e-4),
    "rloo": Algorithm(rloo, "rows"),
    "cispo": Algorithm(cispo, clip_low=1.0, clip_high=4.0),
}


@dataclass(frozen=True)
class Objective:
    algorithm: Algorithm
    max_weight: float  # the cap on a stale token's importance weight
    kl_coef: float
    teacher_coef: float
    length_limit: int


@dataclass(frozen=True)
class UpdateSize:
    """Counted over all ranks and micro-batches of one update."""

    rows: int
    tokens: int


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3, which is never negative."""
    return (reference - logprobs).expm1() - (reference - logprobs)


def step_loss(
    objective: Objective,
    x: LossInputs,
    size: UpdateSize,
    sampled: Tensor,
    reference: Tensor | None = None,
    teacher: Tensor | None = None,
) -> Tensor:
    """A micro-batch's share of the update's loss. The last three are log-probabilities."""
    losses = objective.algorithm(x)
    if teacher is not None:  # the advantage of each token is its reverse KL, negated
        advantages = objective.teacher_coef * (teacher - x.proximal_logprobs)
        losses = losses - x.log_ratios.exp() * advantages
    losses = losses * (x.proximal_logprobs - sampled).exp().clamp(max=objective.max_weight)
    if reference is not None:
        losses = losses + objective.kl_coef * kl_estimate(x.logprobs, reference)
    row_sums = torch.where(x.mask, losses, 0).sum(1)
    match objective.algorithm.average:
        case "tokens":
            return row_sums.sum() / size.tokens
        case "rows":
            return (row_sums / x.mask.sum(1).clamp(min=1)).sum() / size.rows
        case "limit":
            return row_sums.sum() / (size.rows * objective.length_limit)


def overlong_penalty(length: int, limit: int, share: float) -> float:
    """DAPO's: it falls from 0 to -1 over the last `share` of the limit."""
    return -min(max(length - limit * (1 - share), 0) / (limit * share), 1.0)
