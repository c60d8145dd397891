"""LoRA adapters in PEFT's format, added to the GEMMs of the rows that chose them."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.checkpoint.checksum import format_checksum, tensor_digest
from rollout.checkpoint.tensors import NamedTensors
from rollout.engine.scheduling.plan import Chunk
from rollout.errors import InvalidInput
from rollout.kernels.interface import LORA_RANK_UNIT, Kernels, Lora, LoraBatch, Matrix
from rollout.models.weights import Block, LiveWeights
from rollout.protocol.commands import AdapterChanges
from rollout.protocol.weight_commands import LoadAdapter
from rollout.runtime import cuda

_NAME = re.compile(r"(?:base_model\.model\.)?(model\.[\w.]+)\.lora_([AB])\.weight")


@dataclass(frozen=True)
class _Pair:
    """One module's LoRA matrices: A (down) and B (up)."""

    block: Block
    down: Tensor  # [rank, this rank's columns]
    up: Tensor  # [this rank's rows, rank], scaled


def _scale(module: str, rank: int, command: LoadAdapter) -> float:
    alpha = command.module_alphas.get(module, rank if command.alpha is None else command.alpha)
    return alpha / (rank**0.5 if command.is_rank_stabilised else rank)


def _read(command: LoadAdapter, tensors: NamedTensors) -> dict[str, dict[str, Tensor]]:
    modules = defaultdict[str, dict[str, Tensor]](dict)
    digests = []
    for name, stored in tensors:
        if not (found := _NAME.fullmatch(name)) or len(stored.shape) != 2 or 0 in stored.shape:
            raise InvalidInput(f"{name!r} is not a LoRA matrix of an attention or MLP projection")
        tensor = modules[found[1]][found[2]] = stored[
            slice(0, stored.shape[0]), slice(0, stored.shape[1])
        ].float()
        digests.append(tensor_digest(name, tensor) if command.checksum else 0)
    if not modules:
        raise InvalidInput("the adapter holds no tensors")
    if command.checksum not in (None, format_checksum(digests)):
        raise InvalidInput(
            f"the adapter has checksum {format_checksum(digests)}, not {command.checksum!r}"
        )
    return modules


def _checked_pairs(
    command: LoadAdapter, tensors: NamedTensors, weights: LiveWeights, dtype: torch.dtype
) -> list[_Pair]:
    pairs = []
    projections = {id(each.matrix) for each in weights.projections}
    for module, halves in _read(command, tensors).items():
        block = weights.blocks.get(weights.resolve(f"{module}.weight"))
        is_experts = ".experts." in f"{module}."  # PEFT's names for fused ones are no weight's
        if not is_experts and (block is None or len(halves) < 2):
            raise InvalidInput(f"{module!r} is not in the model, or lacks one of its two matrices")
        if block is None or is_experts or id(block.storage) not in projections:
            raise InvalidInput(
                f"{module!r} takes no adapter, as only the attention and MLP projections do, "
                "without kv_b_proj and routed experts: merge it into the weights"
            )
        down, up = halves["A"], halves["B"]
        if (len(up), down.shape[1]) != block.full_shape or len(down) != up.shape[1]:
            raise InvalidInput(
                f"{module!r}: the adapter's shapes do not fit {list(block.full_shape)}"
            )
        up = up * _scale(module, len(down), command)
        up = block.as_stored(torch.cat([up[rows] for rows in block.shards[0].ranges]))
        pair = _Pair(block, down[:, block.shards[1].ranges[0]].to(dtype), up.to(dtype))
        if not (pair.down.isfinite().all() and pair.up.isfinite().all()):
            raise InvalidInput(f"{module!r} has values that are not finite")
        pairs.append(pair)
    return pairs


def _stack(pairs: list[_Pair], base: Matrix) -> tuple[Tensor, Tensor]:
    """Combine the pairs of q, k and v (or gate and up) into one for their fused projection.

    The down matrices are stacked, and the up matrices form a block diagonal.
    """
    rank = sum(len(pair.down) for pair in pairs)
    rank += -rank % LORA_RANK_UNIT
    down = pairs[0].down.new_zeros(rank, base.columns)
    up = down.new_zeros(base.rows, rank)
    first = 0
    for pair in pairs:
        ranks = slice(first, first + len(pair.down))
        down[ranks] = pair.down
        up[pair.block.start : pair.block.start + len(pair.up), ranks] = pair.up
        first = ranks.stop
    return down, up


class LoraPool:
    """The loaded adapters, by their keys."""

    def __init__(self, weights: LiveWeights, kernels: Kernels) -> None:
        self._default = 0  # the key for chunks that name no adapter
        self._weights = weights
        self._kernels = kernels
        self._unpacked: dict[int, list[tuple[Tensor, Tensor] | None]] = {}  # by projection
        self._packed: dict[int, Lora] = {}
        self._by_handle: dict[int, Lora] = {}

    def load(self, command: LoadAdapter, tensors: NamedTensors) -> None:
        """Read and check an adapter. This may run off the step loop."""
        by_matrix = defaultdict(list)
        for pair in _checked_pairs(command, tensors, self._weights, self._kernels.activation_dtype):
            by_matrix[id(pair.block.storage)].append(pair)
        self._unpacked[command.key] = [
            _stack(pairs, projection.matrix)
            if (pairs := by_matrix[id(projection.matrix)])
            else None
            for projection in self._weights.projections
        ]

    def apply(self, changes: AdapterChanges) -> None:
        self._default = changes.default
        for key, successor in changes.replaced.items():
            self.drop(key)
            self._unpacked[key] = self._unpacked.pop(successor)  # no request has used it yet

    def drop(self, key: int) -> None:
        self._unpacked.pop(key, None)
        if lora := self._packed.pop(key, None):
            del self._by_handle[lora.handle]

    def _matrix(self, weight: Tensor) -> Matrix:
        matrix = self._kernels.new_matrix(len(weight), weight.shape[1], weight.dtype)
        self._kernels.write_rows(matrix, 0, weight)
        return matrix

    def _on_device(self, key: int) -> Lora:
        """An adapter is packed at its first use, since that needs the step loop's threads."""
        if key not in self._packed:
            pairs = [
                (self._matrix(pair[0]), self._matrix(pair[1])) if pair else None
                for pair in self._unpacked.pop(key)
            ]
            lora = self._packed[key] = Lora(pairs, self._kernels.device)
            self._by_handle[lora.handle] = lora
        return self._packed[key]

    def for_step(self, plan: list[Chunk], size: int) -> LoraBatch | None:
        """Which adapter each of the step's tokens has, padded to `size` tokens."""
        keys = [chunk.adapter or self._default for chunk in plan]
        if not (used := {key: self._on_device(key) for key in set(keys) - {0}}):
            return None
        by_chunk = [used[key].handle if key else 0 for key in keys]
        handles = np.repeat(by_chunk, [len(chunk.tokens) for chunk in plan])
        handles = np.pad(handles, (0, size - len(handles)))
        ranks = tuple(map(max, zip(*(lora.ranks for lora in used.values()), strict=True)))
        return LoraBatch(
            cuda.upload(handles, np.int64, self._kernels.device), ranks, self._by_handle
        )
