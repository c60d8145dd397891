"""The same tree through the user's own model, which gives the exact values their gradients.

The model is called as in any forward pass, from its outermost wrapper, so DeepSpeed, DDP, FSDP2,
PEFT and activation checkpointing all do their work. The head makes no logits until the backward.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import InvalidInput
from trainer_bridge.policy.attention import KEYWORD
from trainer_bridge.policy.exact import Targets, rows_at_once
from trainer_bridge.policy.hooks import TreeCall
from trainer_bridge.weights.sharding import is_dtensor


class _Head(torch.autograd.Function):
    """Returns [values, targets] zeros that have the log-probabilities' and entropies' gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Targets, values: int) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.targets = targets
        return hidden.new_zeros((values, len(hidden)), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Any, ...]:
        """Make the logits a chunk of rows at a time, so that they never all exist at once."""
        (hidden, weight), ids, temperature = (
            ctx.saved_tensors,
            ctx.targets.ids,
            ctx.targets.temperature,
        )
        trains_head = ctx.needs_input_grad[1]
        hidden_grad = torch.empty_like(hidden)
        weight_grad = weight.new_zeros(weight.shape if trains_head else 0, dtype=torch.float32)
        size = rows_at_once(len(weight), weight.device)
        for rows in (slice(start, start + size) for start in range(0, len(ids), size)):
            chunk, factors = hidden[rows].to(weight.dtype), gradients[:, rows, None] / temperature
            logprobs = (chunk @ weight.T).float().div_(temperature).log_softmax(-1)
            logits_grad = logprobs.exp()
            if len(factors) > 1:
                logprobs -= (logits_grad * logprobs).sum(1, keepdim=True)
            logits_grad *= -factors[0] - (factors[1] * logprobs if len(factors) > 1 else 0)
            logits_grad.scatter_add_(1, ids[rows, None], factors[0])
            hidden_grad[rows] = logits_grad.to(weight.dtype) @ weight
            if trains_head:
                weight_grad.addmm_(logits_grad.T, chunk.float())
        return hidden_grad, weight_grad.to(weight.dtype) if trains_head else None, None, None


def with_gradients(
    values: Tensor, model: Any, head: nn.Linear, call: TreeCall, targets: Targets
) -> Tensor:
    """Give the exact `values`, [1 or 2, targets], the gradients of `model`."""
    hidden: list[Tensor] = []

    def withhold_rows(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        if is_dtensor(head.weight):  # FSDP2 has unsharded it by now
            raise InvalidInput("Policy does not support tensor parallelism of lm_head")
        hidden.append(args[0][0])
        return args[0][:, :0]

    def defer_logits(*_: Any) -> Tensor:
        return _Head.apply(hidden.pop(), head.weight, targets, len(values))

    # Both run inside the hooks of ZeRO-3 and FSDP2, while the head's weight is gathered.
    with (
        head.register_forward_pre_hook(withhold_rows),
        head.register_forward_hook(defer_logits, prepend=True),
        torch.compiler.set_stance("force_eager"),  # every tree would be compiled anew
    ):
        zeros = model(
            input_ids=call.tree.tokens[None],
            position_ids=call.tree.positions[None],
            attention_mask=values.new_empty((1, 1, 0, 0)),  # given four dimensions, it builds none
            logits_to_keep=targets.places,
            use_cache=False,
            output_router_logits=False,
            **{KEYWORD: call},
        )[0]
    return values + zeros
