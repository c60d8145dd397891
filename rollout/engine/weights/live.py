"""The weights that a model computes with, reachable by their Hugging Face names.

A model declares its weights here, fused and packed as its kernels like them. Each checkpoint
tensor is a range of rows in one of them, and is overwritten in place.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.kernels.interface import Kernels, Matrix


@dataclass(frozen=True)
class _Place:
    storage: Matrix | Tensor
    start: int


class LiveWeights:
    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.device = kernels.device
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.tied: dict[str, str] = {}  # another name for a parameter, to the one in `shapes`
        self._kernels = kernels
        self._places: dict[str, _Place] = {}
        self._tensors: list[Tensor] = []

    def _declare(self, storage: Matrix | Tensor, parts: dict[str, int], *columns: int) -> None:
        self._tensors.append(storage.data if isinstance(storage, Matrix) else storage)
        start = 0
        for name, rows in parts.items():
            self.shapes[name] = (rows, *columns)
            self._places[name] = _Place(storage, start)
            start += rows

    def matrix(self, parts: dict[str, int], columns: int) -> Matrix:
        """One matrix of the named tensors, stacked, each with so many rows."""
        matrix = self._kernels.new_matrix(sum(parts.values()), columns, self.dtype)
        self._declare(matrix, parts, columns)
        return matrix

    def _stacked_vector(self, parts: dict[str, int]) -> Tensor:
        dtype = self._kernels.activation_dtype
        vector = torch.zeros(sum(parts.values()), dtype=dtype, device=self.device)
        self._declare(vector, parts)
        return vector

    def vector(self, name: str, size: int) -> Tensor:
        return self._stacked_vector({name: size})

    def linear(
        self, prefix: str, parts: dict[str, int], columns: int, bias: bool
    ) -> tuple[Matrix, Tensor | None]:
        """The fused weight and bias of several projections of one input."""

        def named(kind: str) -> dict[str, int]:
            return {f"{prefix}.{part}.{kind}": rows for part, rows in parts.items()}

        matrix = self.matrix(named("weight"), columns)
        return matrix, self._stacked_vector(named("bias")) if bias else None

    def write(self, name: str, tensor: Tensor) -> None:
        place = self._places[name]
        if isinstance(place.storage, Matrix):
            self._kernels.write_rows(place.storage, place.start, tensor)
        else:
            place.storage[place.start : place.start + len(tensor)] = tensor

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Rows of a parameter, in the serving dtype."""
        place = self._places[name]
        rows = torch.arange(start, min(stop, self.shapes[name][0])) + place.start
        if isinstance(place.storage, Matrix):
            return self._kernels.take_rows(place.storage, rows).to(self.dtype)
        return place.storage[rows].to(self.dtype)

    def move(self, device: torch.device) -> None:
        for tensor in self._tensors:
            tensor.data = tensor.data.to(device)
