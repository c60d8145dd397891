"""The rows of one call of `Policy`: their tree, their targets, and how those were sampled."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from rollout.errors import InvalidInput
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.replay import Numerics
from trainer_bridge.policy.targets import Entropy, Place, Reply, Targets, places_in_replies
from trainer_bridge.policy.tree import pack
from trainer_bridge.stream.batch import Batch


def _checked(input_ids: Any, loss_mask: Any, attention_mask: Any) -> tuple[Tensor, ...]:
    """The ids, whether each is scored, and whether each is a token and no padding."""
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not input_ids.numel():
        raise InvalidInput("give a batch, or input_ids of [rows, width] and a loss_mask")
    if input_ids.is_floating_point():
        raise InvalidInput(f"input_ids must be integers, not {input_ids.dtype}")
    attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    for name, mask in (("loss_mask", loss_mask), ("attention_mask", attention_mask)):
        if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
            raise InvalidInput(f"{name} must be a tensor of the shape of input_ids")
    return input_ids.long(), loss_mask.bool(), attention_mask.bool()


class ScoredRows:
    """The targets are the tokens of the loss mask, row by row.

    If a server has scored one of the rows again, those tokens follow once more, under the model's
    own distribution, which is the one that the server used.
    """

    def __init__(
        self,
        batch: Batch | None,
        plain: tuple[Any, Any, Any],
        temperature: float | None,
        spec: ModelSpec,
        device: torch.device,
    ) -> None:
        """`plain` has the ids, the loss mask and the attention mask, if there is no batch."""
        if temperature is not None and not 0 <= temperature <= 1e9:
            raise InvalidInput(f"temperature must be from 0 to 1e9, not {temperature}")
        self._batch = batch
        self.origin = origin = None if batch is None else batch._origin
        self._samples = batch._samples() if batch is not None and origin else []
        self._temperature = origin.temperature if origin else 1.0
        # Another temperature asks for another distribution than the sampler's.
        self._is_as_sampled = temperature in (None, self._temperature)
        self._temperature = self._temperature if temperature is None else temperature
        self._rescored = None
        if batch is not None and origin and self._is_as_sampled:
            self._rescored = batch._rescored_row()
        given = plain if batch is None else (batch.input_ids, batch.loss_mask, None)
        ids, self._mask, is_token = (x.to(device) for x in _checked(*given))
        self._pack(ids, is_token, spec)
        self._cells: list[list[int]] = self._mask.nonzero().tolist()  # each target's row and column
        self._count = len(self._cells)
        if self._rescored:
            row, values = self._rescored
            self._cells += [[row, column] for (column,) in (~values.isnan()).nonzero().tolist()]

    def _pack(self, ids: Tensor, is_token: Tensor, spec: ModelSpec) -> None:
        if (self._mask & ~is_token).any():
            raise InvalidInput("loss_mask is true where attention_mask marks padding")
        order = (~is_token).argsort(dim=1, stable=True)  # moves the padding to the right
        moved, mask = ids.gather(1, order), self._mask.gather(1, order)
        if mask[:, 0].any():
            raise InvalidInput("a row's first token cannot be trained: nothing predicts it")
        # A row is needed up to the token before its last scored one.
        columns = torch.arange(mask.shape[1], device=ids.device)
        lengths = (mask * columns).amax(1).clamp(min=1).tolist()
        context = max(spec.context_length, self.origin.context_length if self.origin else 0)
        if max(lengths) > context:
            raise InvalidInput(f"a row is longer than the model's {context} tokens")
        self.tree = pack(moved, lengths, [tuple(group.images_of(x)) for x, group in self._samples])
        used = torch.cat([self.tree.tokens, moved[mask]])
        if used.min() < 0 or used.max() >= spec.vocab_size:
            raise InvalidInput(f"input_ids must be from 0 to {spec.vocab_size - 1}")
        self._ids = ids
        self._predictors = torch.empty_like(ids).scatter_(1, order, self.tree.places.roll(1, 1))

    @property
    def servers(self) -> list[Numerics | None]:
        """The numerics of all that sampled or scored for any rank, so ranks make as many passes."""
        if self._batch is None or self.origin is None:
            return []
        rescored = self._batch._rescored
        return [*self.origin.numerics, *([rescored.numerics] if rescored else [])]

    @property
    def numerics(self) -> list[Numerics | None]:
        """Each target's server's."""
        by_row = [dict(enumerate(x.numerics, len(x.prompt_ids))) for x, _ in self._samples]
        found = [by_row[row].get(column) for row, column in self._cells[: self._count]]
        return found + self.servers[-1:] * (len(self._cells) - self._count)

    @property
    def any_image(self) -> str | None:
        """One of the whole batch's images, which may be another rank's."""
        groups = [] if self._batch is None else self._batch.groups
        return next((file for g in groups for x in g.samples for file in g.images_of(x)), None)

    @property
    def prompts_and_images(self) -> list[tuple[list[int], list[str]]]:
        """Each row up to its last reply, since an agent may send images with any turn."""
        return [
            (
                x.prompt_ids + x.output_ids[: x.draws[-1].start if x.images else 0],
                group.images_of(x),
            )
            for x, group in self._samples
        ]

    def _places(self) -> list[Place]:
        plain = Reply.plain(self._temperature), 0
        if not self._samples:
            return [plain] * len(self._cells)
        samples = [sample for sample, _ in self._samples]
        if not self._is_as_sampled:
            for row, sample in enumerate(samples):
                draws = [
                    replace(x, params=replace(x.params, temperature=self._temperature))
                    for x in sample.draws
                ]
                samples[row] = replace(sample, draws=draws)
        by_row = list(map(places_in_replies, samples))
        found = [by_row[row].get(column, plain) for row, column in self._cells[: self._count]]
        return found + [plain] * (len(self._cells) - self._count)

    def _at_targets(self, table: Tensor) -> Tensor:
        rows, columns = torch.tensor(self._cells, dtype=torch.int64).view(-1, 2).T
        return table[rows, columns].to(self._mask.device)

    def targets(self, entropy: Entropy, placeholder_ids: Sequence[int]) -> Targets:
        if entropy not in (False, True, "unmasked"):
            raise InvalidInput(f'entropy must be True, False or "unmasked", not {entropy!r}')
        ids, predictors = self._at_targets(self._ids), self._at_targets(self._predictors)
        return Targets(ids, predictors, self._places(), entropy, placeholder_ids)

    def owed(self) -> Tensor:
        """[targets]: the values that must be reproduced, and NaN for the other targets."""
        batch, origin = self._batch, self.origin
        assert batch is not None and origin is not None
        is_owed = batch.exact & self._is_as_sampled
        owed = self._at_targets(batch.logprobs.where(is_owed, torch.nan))
        if self._rescored and batch._rescored and not origin.obstacle_to(batch._rescored.numerics):
            owed[self._count :] = self._rescored[1][~self._rescored[1].isnan()]
        return owed

    def laid_out(self, values: Tensor) -> list[Tensor]:
        """From [kinds, targets] to a [rows, width] for each kind."""
        zeros = values.new_zeros(self._mask.shape)
        tables = [zeros.masked_scatter(self._mask, each[: self._count]) for each in values]
        if self._rescored and self._batch is not None and self._batch._rescored:
            row, scored = self._rescored
            returned, again = tables[0][row].detach().cpu(), values[0, self._count :].detach().cpu()
            plain = returned.masked_scatter(~scored.isnan().cpu(), again)
            self._batch._rescored.of_policy.append((returned.clone(), plain))
        return tables
