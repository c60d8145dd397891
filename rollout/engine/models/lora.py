"""LoRA adapters in PEFT's format, added to the products of the rows that chose them."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from rollout.checksum import format_checksum, tensor_digest
from rollout.commands import LoadAdapter
from rollout.engine.weights.files import read_files
from rollout.engine.weights.live import Block, LiveWeights
from rollout.errors import InvalidInput
from rollout.kernels.interface import Kernels, Matrix

_NAME = re.compile(
    r"(?:base_model\.model\.)?(model\.layers\.\d+\.\w+\.\w+_proj)\.lora_([AB])\.weight"
)


@dataclass(frozen=True)
class _Pair:
    block: Block
    down: Tensor  # [rank, this rank's columns]
    up: Tensor  # [this rank's rows, rank], scaled


def _scale(module: str, rank: int, command: LoadAdapter) -> float:
    patterns = command.alpha_pattern.items()
    alpha = next(
        (v for key, v in patterns if f".{module}".endswith(f".{key}")), command.alpha or rank
    )
    return alpha / (rank**0.5 if command.is_rank_stabilised else rank)


def _read(command: LoadAdapter) -> dict[str, dict[str, Tensor]]:
    modules, digests = defaultdict[str, dict[str, Tensor]](dict), []
    for name, stored in read_files(command.files.paths):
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


class Adapter:
    def __init__(self, command: LoadAdapter, weights: LiveWeights, kernels: Kernels) -> None:
        """Reads and checks it. This may run off the step loop."""
        self._kernels, self._pairs = kernels, list[_Pair]()
        for module, halves in _read(command).items():
            if (block := weights.blocks.get(f"{module}.weight")) is None or len(halves) < 2:
                raise InvalidInput(
                    f"{module!r} is not in the model, or lacks one of its two matrices"
                )
            down, up = halves["A"], halves["B"]
            if (len(up), down.shape[1]) != block.full_shape or len(down) != up.shape[1]:
                raise InvalidInput(
                    f"{module!r}: the adapter's shapes do not fit {list(block.full_shape)}"
                )
            up, dtype = up * _scale(module, len(down), command), kernels.activation_dtype
            pair = _Pair(
                block, down[:, block.parts[1].slice].to(dtype), up[block.parts[0].slice].to(dtype)
            )
            if not (pair.down.isfinite().all() and pair.up.isfinite().all()):
                raise InvalidInput(f"{module!r} has values that are not finite")
            self._pairs.append(pair)

    @functools.cached_property
    def _packed(self) -> dict[int, list[tuple[int, Matrix, Matrix]]]:
        """By the matrix that they add to. Packing needs the step loop's threads."""

        def pack(weight: Tensor) -> Matrix:
            matrix = self._kernels.new_matrix(len(weight), weight.shape[1], weight.dtype)
            self._kernels.write_rows(matrix, 0, weight)
            return matrix

        packed = defaultdict(list)
        while self._pairs:
            pair = self._pairs.pop()
            packed[id(pair.block.storage)].append(
                (pair.block.start, pack(pair.down), pack(pair.up))
            )
        return dict(packed)

    def add_to(self, out: Tensor, x: Tensor, matrix: Matrix, rows: Tensor) -> None:
        if pairs := self._packed.get(id(matrix)):
            own, linear = x.index_select(0, rows), self._kernels.linear
            for start, down, up in pairs:
                out[:, start : start + up.rows].index_add_(0, rows, linear(linear(own, down), up))
