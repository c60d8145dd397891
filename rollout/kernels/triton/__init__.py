"""Triton kernels. Activations and KV have the weights' dtype; sums and logits are float32."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from rollout.constants import PAGE_SIZE
from rollout.errors import InvalidInput
from rollout.kernels.interface import Batch, DenseLayer, LayerCache, Matrix
from rollout.kernels.triton import activation, attention, matmul, norm, rotary, sampling

LARGEST_HEAD = 256


class TritonKernels:
    name = "triton"
    is_asynchronous = True

    add_norm = staticmethod(norm.add_norm)
    rotate_and_cache = staticmethod(rotary.rotate_and_cache)
    gated_silu = staticmethod(activation.gated_silu)
    log_softmax = staticmethod(sampling.log_softmax)
    grouped_linear = staticmethod(matmul.grouped_matmul)
    sample = staticmethod(sampling.sample)

    def __init__(self, device: torch.device, dtype: torch.dtype, is_exact: bool) -> None:
        is_interpreted = triton.knobs.runtime.interpret
        if device.type == "cpu" and not is_interpreted:
            raise InvalidInput("--kernels triton needs a GPU, or TRITON_INTERPRET=1 for tests")
        if device.type != "meta" and is_interpreted and dtype == torch.bfloat16:
            raise InvalidInput("Triton's interpreter gets bfloat16 wrong: use --dtype float16")
        self.device, self.activation_dtype, self.is_exact = device, dtype, is_exact

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
        return Matrix(torch.zeros(rows, columns, dtype=dtype, device=self.device), rows, columns)

    def write_rows(self, matrix: Matrix, start: int, rows: Tensor) -> None:
        matrix.data[start : start + len(rows)] = rows

    def take_rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        return matrix.data.index_select(0, indices.to(matrix.data.device))

    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> LayerCache:
        if head_size > LARGEST_HEAD:
            raise InvalidInput(f"head_dim {head_size} is above the Triton kernels' {LARGEST_HEAD}")
        shape = (pages * PAGE_SIZE, kv_heads, head_size)
        keys = torch.zeros(shape, dtype=self.activation_dtype, device=self.device)
        return LayerCache(keys, torch.zeros_like(keys))

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if self.is_exact:
            return matmul.matmul(x, matrix.data, bias, x.dtype)
        return torch.nn.functional.linear(x, matrix.data, bias)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matmul.matmul(x, matrix.data, None, torch.float32)

    def attend(
        self, queries: Tensor, cache: LayerCache, batch: Batch, window: int, softcap: float = 0.0
    ) -> Tensor:
        return attention.attend(queries, cache, batch, window, softcap, self.is_exact)

    def fuse(self, layers: Sequence[DenseLayer], angles: Tensor, eps: float) -> None:
        return None  # graphs do this job
