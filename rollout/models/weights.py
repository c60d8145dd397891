"""The weights that a model computes with, reachable by their Hugging Face names.

A model declares its weights here, fused and packed as its kernels like them. This rank's block of
each checkpoint tensor is a range of rows in one of them, and is overwritten in place.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rollout.errors import InvalidInput
from rollout.kernels.interface import GROUP_ROWS, Kernels, Matrix, Projection
from rollout.models.names import ROUTER_BIAS, canonical, expert_names
from rollout.models.shards import Shard, whole

if TYPE_CHECKING:  # importing it takes seconds
    from rollout.models.conversions import Conversions

# Old checkpoints of GPT-2 and GPT-NeoX hold their causal masks.
_MASKS = r"\.(attn|attention)\.(masked_)?bias$"


def held_dtype(name: str, serving: torch.dtype) -> torch.dtype:
    return torch.float32 if name.endswith(ROUTER_BIAS) else serving


@dataclass(frozen=True)
class Block:
    """The part of a checkpoint's tensor that this rank holds: a shard of each dimension."""

    shards: tuple[Shard, ...]
    is_owned: bool  # of all ranks that hold it, this one counts it in checksums
    storage: Matrix | Tensor
    start: int  # the first row in `storage`
    is_transposed: bool = False  # its columns are the rows of `storage`
    order: Tensor | None = None  # for each row of `storage`, the block's row that it holds
    derive: Callable[[Tensor], object] | None = None  # updates what the kernels read in its place

    @property
    def full_shape(self) -> tuple[int, ...]:
        return tuple(shard.total for shard in self.shards)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(shard.size for shard in self.shards)

    @property
    def first_column(self) -> int:
        return sum(shard.start for shard in self.shards[1:])

    def row_ranges(self, most: int) -> Iterator[tuple[slice, int]]:
        """Yield slices of at most `most` rows, each with its first row in the whole tensor."""
        own = 0
        for rows in self.shards[0].ranges:
            for first in range(rows.start, rows.stop, most):
                count = min(most, rows.stop - first)
                yield slice(own, own + count), first
                own += count

    def cut_from(self, tensor: Any) -> Tensor:
        columns = [shard.ranges[0] for shard in self.shards[1:]]
        pieces = [tensor[(rows, *columns)] for rows in self.shards[0].ranges]
        return torch.cat(pieces) if pieces[1:] else pieces[0]

    def as_stored(self, tensor: Tensor) -> Tensor:
        tensor = tensor.T if self.is_transposed else tensor
        return tensor if self.order is None else tensor[self.order.to(tensor.device)]


@dataclass(frozen=True)
class _TransposedExperts:
    """A fused tensor with each expert transposed. Nothing is read until it is sliced."""

    stored: Any

    @property
    def shape(self) -> tuple[int, ...]:
        experts, columns, rows = self.stored.shape
        return experts, rows, columns

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        experts, rows, columns = index
        return self.stored[experts, columns, rows].mT


class LiveWeights:
    def __init__(self, kernels: Kernels, dtype: torch.dtype, rank: int = 0) -> None:
        self.dtype = dtype
        self.device = kernels.device
        self.blocks: dict[str, Block] = {}
        self.projections: list[Projection] = []
        self.tied: dict[str, str] = {}  # from a parameter's second name to the one in `blocks`
        # (regex, replacement) pairs that map a checkpoint's names to ours.
        self.renames: list[tuple[str, str]] = []
        self.ignored: list[str] = []  # regexes for what checkpoints hold besides parameters
        self.optional: set[str] = set()  # the vision tower's: an update has all of them or none
        self.keeps_experts_fused = False
        self._conversions: Conversions | None = None
        self._kernels = kernels
        self._rank = rank
        self.can_move = True  # false if blocks are views into larger parameters
        self.tensors: list[Tensor] = []

    @property
    def full_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: block.full_shape for name, block in self.blocks.items()}

    @property
    def own_bytes(self) -> int:
        return sum(math.prod(block.shape) for block in self.blocks.values()) * self.dtype.itemsize

    def dtype_of(self, name: str) -> torch.dtype:
        return held_dtype(name, self.dtype)

    def _has(self, name: str) -> bool:
        return name in self.blocks or name in self.tied

    def _respell(self, name: str) -> str:
        spellings = [name, *(re.sub(*rename, name, count=1) for rename in self.renames)]
        return next(filter(self._has, spellings), name)

    def resolve(self, name: str) -> str:
        """Our name for a checkpoint's tensor. An unknown name is returned as it is."""
        return self._respell(self._conversions.rename(name) if self._conversions else name)

    def translate(self, name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
        """A tensor of a checkpoint or a live model as the tensors that we hold, by our names."""
        converted = self._conversions.convert(name, tensor) if self._conversions else {name: tensor}
        for item in converted.items():
            for spelled, piece in canonical(*self._untransposed(*item), self.keeps_experts_fused):
                ours = self._respell(spelled)
                if self._has(ours) or not any(re.search(each, name) for each in self.ignored):
                    yield ours, piece

    def _untransposed(self, name: str, tensor: Any) -> tuple[str, Any]:
        """Qwen3-VL publishes its fused experts as [experts, inputs, outputs]."""
        if self.optional and len(tensor.shape) == 3 and (names := expert_names(name, 0)):
            block = self.blocks.get(self._respell(names[0]))
            shape = block and (block.full_shape[0] * len(names), block.full_shape[1])
            if tensor.shape[1:] != shape and tensor.shape[:0:-1] == shape:
                return name, _TransposedExperts(tensor)
        return name, tensor

    def adopt_tower(self, tower: Any, prefix: str) -> None:
        """Every rank holds all of a transformers module's parameters, as they are."""
        for name, parameter in tower.named_parameters(prefix.removesuffix(".")):
            first, *others = map(whole, parameter.shape)
            self._declare(parameter, {name: first}, *others)
            self.optional.add(name)

    def adopt(self, network: Any, conversions: "Conversions") -> None:
        """Take a transformers model's parameters as they are."""
        self._conversions = conversions
        firsts: dict[int, str] = {}
        for name, parameter in network.named_parameters(remove_duplicate=False):
            if (first := firsts.setdefault(id(parameter), name)) != name:
                self.tied[name] = first
                continue
            self.tensors.append(parameter)
            pieces = list(canonical(name, parameter))
            for piece_name, piece in pieces:
                self.blocks[piece_name] = Block(tuple(map(whole, piece.shape)), True, piece, 0)
            self.can_move &= pieces[0][1] is parameter
        buffers = {name for name, _ in network.named_buffers()}
        saved = network.state_dict().keys()
        if learned := sorted(buffers & saved):
            raise InvalidInput(
                f"{learned[0]!r} is a stored buffer, and updates hold only parameters"
            )
        self.ignored += [f"^{re.escape(name)}$" for name in buffers]
        self.ignored += [_MASKS, *(network._keys_to_ignore_on_load_unexpected or ())]
        self.renames.append(("^", f"{network.base_model_prefix}."))

    def _declare(
        self, storage: Matrix | Tensor, stack: dict[str, Shard], *columns: Shard, start: int = 0
    ) -> None:
        if not start:
            self.tensors.append(storage.data if isinstance(storage, Matrix) else storage)
        for name, rows in stack.items():
            shards = (rows, *columns)
            is_owned = self._rank == 0 or any(shard.is_first_copy for shard in shards)
            self.blocks[name] = Block(shards, is_owned, storage, start)
            start += rows.size

    def matrix(self, stack: dict[str, Shard], columns: Shard) -> Matrix:
        """One matrix of these rows of the named tensors, stacked."""
        rows = sum(shard.size for shard in stack.values())
        matrix = self._kernels.new_matrix(rows, columns.size, self.dtype)
        self._declare(matrix, stack, columns)
        return matrix

    def grouped(self, stacks: list[dict[str, Shard]], columns: Shard) -> Matrix:
        """One matrix with a stack for each expert, each padded to a multiple of GROUP_ROWS."""
        rows = sum(shard.size for shard in stacks[0].values())
        stride = rows + -rows % GROUP_ROWS
        matrix = self._kernels.new_matrix(stride * len(stacks), columns.size, self.dtype)
        for index, stack in enumerate(stacks):
            self._declare(matrix, stack, columns, start=index * stride)
        return matrix

    def _stacked_vector(self, stack: dict[str, Shard]) -> Tensor:
        size = sum(shard.size for shard in stack.values())
        vector = torch.zeros(size, dtype=self._kernels.activation_dtype, device=self.device)
        self._declare(vector, stack)
        return vector

    def vector(self, name: str, size: int) -> Tensor:
        return self._stacked_vector({name: whole(size)})

    def derived(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate a tensor that is computed from a weight, and moves with the weights."""
        self.tensors.append(torch.zeros(shape, dtype=dtype, device=self.device))
        return self.tensors[-1]

    def derived_matrix(self, rows: int, columns: int) -> Matrix:
        matrix = self._kernels.new_matrix(rows, columns, self.dtype)
        self.tensors.append(matrix.data)
        return matrix

    def source(self, name: str, *shards: Shard, derive: Callable[[Tensor], object]) -> None:
        """A weight that the kernels read in another form. It is also kept, for checksums."""
        shape = [shard.size for shard in shards]
        storage = torch.zeros(shape, dtype=self.dtype_of(name), device=self.device)
        self._declare(storage, {name: shards[0]}, *shards[1:])
        self.blocks[name] = replace(self.blocks[name], derive=derive)

    def floats(
        self, name: str, shard: Shard, change: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Declare a vector that the kernels read in float32, after `change` if one is given."""
        vector = self.derived(shard.size)
        change = change or (lambda values: values)
        self.source(name, shard, derive=lambda values: vector.copy_(change(values.float())))
        return vector

    def arrange(self, name: str, order: Tensor, is_transposed: bool = False) -> None:
        """Store this rank's rows of a declared tensor in another order, if the model has it."""
        if block := self.blocks.get(name):
            self.blocks[name] = replace(block, order=order, is_transposed=is_transposed)

    def transpose(self, name: str, order: Tensor) -> None:
        """A declared matrix is the transpose of the checkpoint's tensor."""
        self.blocks[name] = replace(self.blocks[name], shards=self.blocks[name].shards[::-1])
        self.arrange(name, order, is_transposed=True)

    def linear(
        self, prefix: str, stack: dict[str, Shard], columns: Shard, has_bias: bool
    ) -> Projection:
        """The fused weight and bias of several projections of one input."""

        def named(kind: str) -> dict[str, Shard]:
            return {f"{prefix}.{name}.{kind}": rows for name, rows in stack.items()}

        matrix = self.matrix(named("weight"), columns)
        bias = self._stacked_vector(named("bias")) if has_bias else None
        bias = None if columns.start else bias  # partial sums get their bias once
        self.projections.append(Projection(matrix, bias, len(self.projections)))
        return self.projections[-1]

    def write(self, name: str, tensor: Tensor) -> None:
        block = self.blocks[name]
        tensor = block.as_stored(tensor)
        if isinstance(block.storage, Matrix):
            self._kernels.write_rows(block.storage, block.start, tensor)
        else:
            block.storage[block.start : block.start + len(tensor)] = tensor
        if block.derive:
            block.derive(tensor)

    def read(self, name: str, rows: slice) -> Tensor:
        """Rows of this rank's block, as they were written."""
        block = self.blocks[name]
        places = torch.arange(block.shape[0]) if block.order is None else block.order.argsort()
        places = (places if block.is_transposed else places[rows]) + block.start
        if isinstance(block.storage, Matrix):
            stored = self._kernels.take_rows(block.storage, places)
        else:
            stored = block.storage[places]
        return (stored.T[rows] if block.is_transposed else stored).to(self.dtype_of(name))
