"""Train on one batch: its updates, their micro-batches, and the guard against broken gradients."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout.errors import InvalidInput, RolloutError
from trainer_bridge import ranks
from trainer_bridge.stream.batch import Batch
from trainer_bridge.stream.group import Group, centred_rewards
from trainer_bridge.train import models
from trainer_bridge.train.algorithms import (
    ALGORITHMS,
    LossInputs,
    UpdateSize,
    kl_estimate,
    overlong_penalty,
    step_loss,
)
from trainer_bridge.train.plan import Plan

MOST_SKIPPED_IN_A_ROW = 10


@dataclass
class _Update:
    size: UpdateSize
    micro_batches: list[Batch]
    centred_rewards: Tensor  # [this rank's rows, 1]
    spreads: Tensor  # likewise
    proximal: list[Tensor] | None = None  # for each micro-batch, unless this update comes first


def _sampled_tokens(group: Group) -> list[int]:
    return [len(sample.versions) - sample.versions.count(None) for sample in group.samples]


class _FiniteGuard:
    """Makes the optimiser pass over an update if any rank had a gradient that is not finite.

    It watches each gradient as autograd makes it, since ZeRO then scatters them over the ranks.
    """

    def __init__(self, engine: Any, optimizer: torch.optim.Optimizer) -> None:
        self._sum = torch.zeros((), device=engine.device)
        self._is_finite = True
        for parameter in (each for each in engine.module.parameters() if each.requires_grad):
            parameter.register_hook(self._note)
        optimizer.register_step_pre_hook(self._drop_gradients)

    def _note(self, gradient: Tensor) -> None:
        self._sum += gradient.sum(dtype=torch.float32) * 0  # it stays 0, or becomes NaN

    def _drop_gradients(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in () if self._is_finite else optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def passes(self) -> bool:
        """Collective. Call it between an update's last backward pass and its step."""
        self._is_finite = all(ranks.all_gather(bool(self._sum.isfinite())))
        self._sum.zero_()
        return self._is_finite


class Learner:
    """Create it and call it on every rank."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.engine, optimizer = models.load_policy(plan)
        self._guard = _FiniteGuard(self.engine, optimizer)
        self._logprobs = models.logprobs_of(self.engine, plan)
        self._reference = models.load_reference(self.engine, plan) if plan.options.kl_coef else None
        self._skipped_in_a_row = 0

    def train(self, batch: Batch, step: int) -> dict[str, float]:
        """Returns the figures to log, which are the same on every rank."""
        if any(group.images_of(x) for group in batch.groups for x in group.samples):
            raise InvalidInput("rollout train does not support images")
        options = self._plan.options
        rate = self._plan.learning_rate * min((step + 1) / max(options.warmup_steps, 1), 1)
        for group in self.engine.optimizer.param_groups:
            group["lr"] = rate
        groups, count = list(map(self._penalised, batch.groups)), options.updates_per_batch
        updates = [self._prepare(batch, groups[k::count]) for k in range(count)]
        with torch.no_grad():
            for update in updates[1:]:
                update.proximal = list(map(self._logprobs, update.micro_batches))
        own = list(map(self._apply, updates))
        of_all = [each for theirs in ranks.all_gather(own) for each in theirs]
        figures = {"learning_rate": rate, "skipped_updates": sum(each["skipped"] for each in own)}
        for name in ("loss", "kl") if self._reference else ("loss",):
            figures[name] = sum(each[name] for each in of_all) / count
        if "grad_norm" in own[0]:
            figures["grad_norm"] = sum(each["grad_norm"] for each in own) / count
        return figures

    def _penalised(self, group: Group) -> Group:
        limit = self._plan.inputs[group.input or next(iter(self._plan.inputs))].length_limit
        if not (share := self._plan.objective.algorithm.overlong_share) or not limit:
            return group
        lengths = Counter[int]()
        for episode, sample in zip(group.episodes, group.samples, strict=True):
            lengths[episode] += len(sample.output_ids)
        penalties = (overlong_penalty(lengths[episode], limit, share) for episode in group.episodes)
        return dataclasses.replace(
            group, rewards=list(map(sum, zip(group.rewards, penalties, strict=True)))
        )

    def _with_gradient(self, groups: list[Group]) -> list[Group]:
        """Leave out groups of equal rewards if their gradient is 0, while ranks stay even."""
        options = self._plan.options
        if options.kl_coef or options.teacher or options.algorithm not in ALGORITHMS:
            return groups
        by_signal = sorted(groups, key=lambda group: not group.has_signal)
        needed = max(sum(group.has_signal for group in groups), 1)
        return by_signal[: needed + -needed % ranks.count()]

    def _prepare(self, batch: Batch, groups: list[Group]) -> _Update:
        lengths = [length for group in groups for length in _sampled_tokens(group)]
        own = batch.of_groups(self._with_gradient(groups)).to(self.engine.device)
        by_id = {group.id: centred_rewards(group) for group in groups}
        of_own = [by_id[number] for number in dict.fromkeys(own.group_ids.tolist())]
        rows = own.rewards.new_tensor([(x, spread) for centred, spread in of_own for x in centred])
        longest = max(len(x.prompt_ids) + len(x.output_ids) for g in groups for x in g.samples)
        tokens = max(self._plan.options.micro_batch_tokens, longest)
        if self._plan.spec.uses_transformers:  # which computes the padding, and shares no prompt
            micro_batches = own.micro_batches(tokens // longest)
        else:
            micro_batches = own.micro_batches(tokens=tokens)
        return _Update(UpdateSize(len(lengths), sum(lengths)), micro_batches, *rows.split(1, 1))

    def _apply(self, update: _Update) -> dict[str, float]:
        engine, figures = self.engine, {"loss": 0.0, "kl": 0.0, "skipped": 0.0}
        for number in range(len(update.micro_batches)):
            is_last = number == len(update.micro_batches) - 1
            engine.set_gradient_accumulation_boundary(is_last)
            loss, kl = self._loss(update, number)
            engine.backward(loss * ranks.count())  # DeepSpeed takes the mean over ranks
            if is_last and not self._guard.passes():
                figures["skipped"] = 1
            engine.step()
            figures["loss"] += loss.item()
            figures["kl"] += kl
        if (norm := engine.get_global_grad_norm()) is not None:
            figures["grad_norm"] = torch.nan if figures["skipped"] else float(norm)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if figures["skipped"] else 0
        if self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise RolloutError(
                f"the gradient was not finite in {MOST_SKIPPED_IN_A_ROW} updates in a row"
            )
        return figures

    def _loss(self, update: _Update, number: int) -> tuple[Tensor, float]:
        """A micro-batch's share of the loss, and of the mean KL to the starting weights."""
        batch, objective = update.micro_batches[number], self._plan.objective
        with torch.no_grad():
            reference = self._reference(batch) if self._reference else None
        logprobs = self._logprobs(batch)
        proximal = update.proximal[number] if update.proximal else logprobs.detach()
        batch.compare(proximal)
        inputs = LossInputs(
            logprobs=logprobs,
            proximal_logprobs=proximal,
            mask=batch.loss_mask,
            centred_rewards=update.centred_rewards[batch.rows],
            spreads=update.spreads[batch.rows],
            group_size=self._plan.options.n,
            clip_low=objective.algorithm.clip_low,
            clip_high=objective.algorithm.clip_high,
        )
        teacher = batch.teacher_logprobs if self._plan.options.teacher else None
        loss = step_loss(objective, inputs, update.size, batch.logprobs, reference, teacher)
        kl = 0.0 if reference is None else kl_estimate(proximal, reference).sum().item()
        return loss, kl / update.size.tokens
