"""Attention over a prefix tree, through transformers' attention interface.

A call that carries a tree as a keyword argument attends along it. Any other call goes on to the
model's own implementation, so the model stays an ordinary one.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from trainer_bridge.policy.tree import Segment

KEYWORD = "rollout_tree"  # its value is a `TreeCall`
_EAGER = "rollout_eager"


def _attend(
    segments: list[Segment], query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The inputs are [1, heads, packed, size]. Returns [1, packed, heads, size]."""
    window, sinks = options.get("sliding_window"), options.get("s_aux")
    queries, keys, values = (x.split([s.length for s in segments], 2) for x in (query, key, value))
    results = []
    for segment, own in zip(segments, queries, strict=True):
        seen = [torch.cat([each[index] for index in segment.path], 2) for each in (keys, values)]
        allowed = None
        if segment.position or window or sinks is not None:
            places = torch.arange(segment.position + segment.length, device=query.device)
            distance = places[segment.position :, None] - places
            allowed = (distance >= 0) & (distance < (window or len(places)))
        if sinks is not None and allowed is not None:  # one more key, with a value of zero
            scores = torch.where(allowed, 0, -torch.inf).to(own).expand(len(sinks), -1, -1)
            allowed = torch.cat([scores, sinks[:, None, None].expand(-1, segment.length, 1)], 2)
            seen = [F.pad(each, (0, 0, 0, 1)) for each in seen]
        results.append(
            F.scaled_dot_product_attention(
                own, seen[0], seen[1], allowed, is_causal=allowed is None,
                scale=options.get("scaling"), enable_gqa=True,
            )
        )  # fmt: skip
    return torch.cat(results, 2).transpose(1, 2), None


class _TreeOrDefault:
    def __init__(self, default: Callable[..., Any]) -> None:
        self._default = default

    def __call__(self, module: Any, *args: Any, **options: Any) -> Any:
        if (call := options.get(KEYWORD)) is None:
            return self._default(module, *args, **options)
        return _attend(call.tree.segments, *args[:3], **options)


def _eager(module: Any, *args: Any, **options: Any) -> Any:
    return sys.modules[module.forward.__module__].eager_attention_forward(module, *args, **options)


AttentionInterface.register(_EAGER, _TreeOrDefault(_eager))
AttentionMaskInterface.register(_EAGER, eager_mask)


def accept_trees(config: Any) -> None:
    """Register the config's attention again under its own name, which flash attention reads.

    Eager attention has no entry to replace, since each model file has its own function.
    """
    if config._attn_implementation in (None, "eager"):
        config._attn_implementation = _EAGER
    default = AttentionInterface()[config._attn_implementation]
    if not isinstance(default, _TreeOrDefault):
        AttentionInterface.register(config._attn_implementation, _TreeOrDefault(default))
