"""The same tree through the user's own model, which gives the exact values their gradients.

The model is called as in any forward pass, from its outermost wrapper, so DeepSpeed, DDP, FSDP2,
PEFT, autocast and activation checkpointing all do their work. The head makes no logits until the
backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import InvalidInput
from trainer_bridge.policy.attention import KEYWORD, compute_dtype
from trainer_bridge.policy.hooks import TreeCall
from trainer_bridge.policy.targets import Targets
from trainer_bridge.weights.sharding import is_dtensor


def _log_softmax(logits: Tensor, temperatures: Tensor) -> Tensor:
    return (logits / temperatures[:, None]).log_softmax(-1)


class _Head(torch.autograd.Function):
    """Returns [values, targets] zeros that have the log-probabilities' and entropies' gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Targets) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.targets, ctx.dtype = targets, compute_dtype(weight)
        return hidden.new_zeros((1 + bool(targets.entropy), len(hidden)), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Any, ...]:
        """Make the logits a chunk of rows at a time, so that they never all exist at once."""
        (hidden, weight), trains_head = ctx.saved_tensors, ctx.needs_input_grad[1]
        hidden_grad, cast = torch.empty_like(hidden), weight.to(ctx.dtype)
        weight_grad = weight.new_zeros(weight.shape if trains_head else 0, dtype=torch.float32)
        for chunk in ctx.targets.chunks(len(weight)):
            rows = hidden[chunk].to(ctx.dtype)
            logits = (rows @ cast.T).requires_grad_()
            with torch.enable_grad():
                values = ctx.targets.values(logits.float(), chunk, _log_softmax)
            (logits_grad,) = torch.autograd.grad(values, logits, gradients[:, chunk])
            hidden_grad[chunk] = logits_grad @ cast
            if trains_head and ctx.dtype == torch.float32:
                weight_grad.addmm_(logits_grad.T, rows)
            elif trains_head:
                weight_grad += logits_grad.T @ rows
        return hidden_grad, weight_grad.to(weight.dtype) if trains_head else None, None


def gradient_carrier(model: Any, head: nn.Linear, call: TreeCall, targets: Targets) -> Tensor:
    """[1 or 2, targets] zeros. Added to the exact values, they bring the gradients of `model`."""
    hidden: list[Tensor] = []

    def withhold_rows(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        if is_dtensor(head.weight):  # FSDP2 has unsharded it by now
            raise InvalidInput("Policy does not support tensor parallelism of lm_head")
        hidden.append(args[0][0])
        return args[0][:, :0]

    def defer_logits(*_: Any) -> Tensor:
        return _Head.apply(hidden.pop(), head.weight, targets)

    # Both run inside the hooks of ZeRO-3 and FSDP2, while the head's weight is gathered.
    with (
        head.register_forward_pre_hook(withhold_rows),
        head.register_forward_hook(defer_logits, prepend=True),
        torch.compiler.set_stance("force_eager"),  # every tree would be compiled anew
    ):
        return model(
            input_ids=call.tree.tokens[None],
            position_ids=call.tree.positions[None],
            # Given a mask of four dimensions, it builds none.
            attention_mask=torch.empty((1, 1, 0, 0), device=targets.ids.device),
            logits_to_keep=targets.predictors,
            use_cache=False,
            output_router_logits=False,
            **{KEYWORD: call},
        )[0]
