"""LoRA matrices as the kernels take them: sharded, and fused as the projections are."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.errors import InvalidInput
from rollout.kernels.interface import LORA_RANK_UNIT, Kernels, Lora, Matrix
from rollout.models.weights import Block, LiveWeights


@dataclass(frozen=True)
class _Pair:
    """One module's LoRA matrices: A (down) and B (up)."""

    block: Block
    down: Tensor  # [rank, this rank's columns]
    up: Tensor  # [this rank's rows, rank]


def _sharded(module: str, down: Tensor, up: Tensor, weights: LiveWeights) -> _Pair:
    block = weights.blocks.get(weights.resolve(f"{module}.weight"))
    is_experts = ".experts." in f"{module}."  # PEFT's names for fused ones are no weight's
    if block is None and not is_experts:
        raise InvalidInput(f"{module!r} is not in the model")
    if block is None or not any(block.storage is each.matrix for each in weights.projections):
        raise InvalidInput(
            f"{module!r} takes no adapter, as only the attention and MLP projections do, "
            "without kv_b_proj and routed experts: merge it into the weights"
        )
    if (len(up), down.shape[1]) != block.full_shape or len(down) != up.shape[1]:
        raise InvalidInput(f"{module!r}: the adapter's shapes do not fit {list(block.full_shape)}")
    up = block.as_stored(torch.cat([up[rows] for rows in block.shards[0].ranges]))
    return _Pair(block, down[:, block.shards[1].ranges[0]], up)


def _stack(pairs: list[_Pair], base: Matrix, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Combine the pairs of q, k and v (or gate and up) into one for their fused projection.

    The down matrices are stacked, and the up matrices form a block diagonal. Their order is the
    projection's and not the file's, since it can change a sum's bits.
    """
    rank = sum(len(pair.down) for pair in pairs)
    rank += -rank % LORA_RANK_UNIT
    down = pairs[0].down.new_zeros(rank, base.columns, dtype=dtype)
    up = down.new_zeros(base.rows, rank)
    first = 0
    for pair in sorted(pairs, key=lambda pair: pair.block.start):
        ranks = slice(first, first + len(pair.down))
        down[ranks] = pair.down
        up[pair.block.start : pair.block.start + len(pair.up), ranks] = pair.up
        first = ranks.stop
    return down, up


def by_projection(
    modules: Iterable[tuple[str, Tensor, Tensor]], weights: LiveWeights, dtype: torch.dtype
) -> list[tuple[Tensor, Tensor] | None]:
    """From each module's name, A and scaled B, to this rank's pair for each projection."""
    by_matrix = defaultdict(list)
    for module in modules:
        pair = _sharded(*module, weights)
        by_matrix[id(pair.block.storage)].append(pair)
    return [
        _stack(pairs, each.matrix, dtype) if (pairs := by_matrix[id(each.matrix)]) else None
        for each in weights.projections
    ]


def on_device(pairs: list[tuple[Tensor, Tensor] | None], kernels: Kernels) -> Lora:
    def packed(weight: Tensor) -> Matrix:
        matrix = kernels.new_matrix(len(weight), weight.shape[1], weight.dtype)
        kernels.write_rows(matrix, 0, weight)
        return matrix

    return Lora([pair and (packed(pair[0]), packed(pair[1])) for pair in pairs], kernels.device)
