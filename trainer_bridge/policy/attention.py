"""Attention over a prefix tree, through transformers' attention interface.

A call that carries a tree as a keyword argument attends along it. Any other call goes on to the
model's own implementation, so the model stays an ordinary one.

Each segment attends causally to the keys on its path. Where no fused kernel takes that without a
mask, its queries go in blocks. No block keeps more for the backward pass than a multiple of its own
tokens, so memory is linear in the packed length.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from trainer_bridge.policy.tree import Segment

KEYWORD = "rollout_tree"  # its value is a `TreeCall`
_EAGER = "rollout_eager"
BLOCK = 512  # queries under one mask
MOST_KEYS_PER_QUERY = (
    8  # a block with more joins its keys and builds its mask again in the backward
)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a GEMM would take `x` here."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _has_flash(query: Tensor, key: Tensor) -> bool:
    return query.is_cuda and can_use_flash_attention(
        SDPAParams(query, key, key, None, 0, False, True)
    )


def _attend_to(query: Tensor, *pieces: Tensor, scale: float, window: int, has_sink: bool) -> Tensor:
    """`pieces` are the keys, and then as many of the values. The last key is the last query's."""
    keys, values = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
    key, value = (torch.cat(each, 2) if each[1:] else each[0] for each in (keys, values))
    queries, length = query.shape[2], key.shape[2]
    has_flash, is_windowed = _has_flash(query, key), length - has_sink > window
    if has_flash and queries < length and not is_windowed:
        # Unlike the public function, this aligns the causal triangle with the last key.
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        return flash(query, key, value, is_causal=True, scale=scale)[0]
    allowed = None
    if queries < length or is_windowed:
        allowed = torch.ones((queries, length), dtype=torch.bool, device=key.device)
        allowed.tril_(length - queries).triu_(length - queries + 1 - min(window, length))
        allowed[:, :has_sink] = True
    # Only a GPU's flash kernel gains from shared KV heads. A CPU's threads divide those, unevenly.
    if allowed is not None or not has_flash:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, allowed, is_causal=allowed is None, scale=scale, enable_gqa=True
    )


def _between(pieces: list[Tensor], path: list[Segment], first: int, end: int) -> list[Tensor]:
    """The parts of a path's keys or values at the positions from `first` to `end`."""
    return [
        piece
        if first <= own.position and own.position + own.length <= end
        else piece[:, :, max(first - own.position, 0) : end - own.position]
        for piece, own in zip(pieces, path, strict=True)
        if first - own.length < own.position < end
    ]


def _attend(
    segments: list[Segment], query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """The inputs are [1, heads, packed, size]. Returns [1, packed, heads, size]."""
    window, sinks = options.get("sliding_window") or sys.maxsize, options.get("s_aux")
    size, value_size, dtype = query.shape[3], value.shape[3], compute_dtype(query)
    scale, has_sink = options.get("scaling") or size**-0.5, sinks is not None
    if sinks is not None:  # one more feature, which only a sink's key has. Its value is zero.
        scores = (sinks / scale).to(query.dtype)[None, :, None, None]
        query = torch.cat([query, scores.expand(-1, -1, query.shape[2], -1)], 3)
    width = -(-max(query.shape[3], value_size) // 8) * 8  # fused kernels want one such size
    query, key, value = (
        (F.pad(x, (0, width - x.shape[3])) if x.shape[3] < width else x).to(dtype)
        for x in (query, key, value)
    )
    sink_keys = sink_values = list[Tensor]()
    if has_sink:
        sink = torch.zeros((2, 1, key.shape[1], 1, width), dtype=dtype, device=key.device)
        sink[0, ..., size] = 1
        sink_keys, sink_values = [sink[0]], [sink[1]]

    attend = functools.partial(_attend_to, scale=scale, window=window, has_sink=has_sink)
    queries, keys, values = (x.split([s.length for s in segments], 2) for x in (query, key, value))
    has_flash, results = _has_flash(query, key), []
    for segment, own in zip(segments, queries, strict=True):
        path, end = [segments[index] for index in segment.path], segment.position
        is_square = not segment.position and not has_sink
        needs_no_mask = end + segment.length <= window and (has_flash or is_square)
        for block in [own] if needs_no_mask or segment.length <= BLOCK else own.split(BLOCK, 2):
            first, end = max(end + 1 - window, 0), end + block.shape[2]
            seen = [
                *sink_keys,
                *_between([keys[index] for index in segment.path], path, first, end),
                *sink_values,
                *_between([values[index] for index in segment.path], path, first, end),
            ]
            if end - first > MOST_KEYS_PER_QUERY * block.shape[2]:
                result = checkpoint(
                    attend, block, *seen, use_reentrant=False, preserve_rng_state=False
                )
            else:
                result = attend(block, *seen)
            results.append(result.transpose(1, 2))
    joined = torch.cat(results, 1)
    return joined[..., :value_size] if value_size < width else joined, None


class _TreeOrDefault:
    def __init__(self, default: Callable[..., Any]) -> None:
        self._default = default

    def __call__(self, module: Any, *args: Any, **options: Any) -> Any:
        call = options.pop(KEYWORD, None)
        if call is None or options.get("is_causal") is False:  # a vision tower's is not causal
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
