"""Triton kernels. Activations and KV have the weights' dtype; sums and logits are float32."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from rollout.errors import InvalidInput
from rollout.kernels.interface import (
    DenseLayer,
    ExpertWeights,
    ForwardBatch,
    LayerCache,
    Matrix,
    Routing,
)
from rollout.kernels.triton import (
    activation,
    attention,
    experts,
    lora,
    norm,
    rotary,
    sampling,
    tiles,
)
from rollout.kernels.triton.matmul import matmul
from rollout.kernels.triton.sums import add_terms
from rollout.protocol.constants import PAGE_SIZE

LARGEST_HEAD = 256


class TritonKernels:
    name = "triton"
    is_asynchronous = True

    add_norm = staticmethod(norm.add_norm)
    rotate_and_cache = staticmethod(rotary.rotate_and_cache)
    gated_silu = staticmethod(activation.gated_silu)
    log_softmax = staticmethod(sampling.log_softmax)
    add_lora = staticmethod(lora.add_lora)
    sample = staticmethod(sampling.sample)

    def __init__(self, device: torch.device, dtype: torch.dtype, is_exact: bool) -> None:
        is_interpreted = triton.knobs.runtime.interpret
        if device.type == "cpu" and not is_interpreted:
            raise InvalidInput("--kernels triton needs a GPU, or TRITON_INTERPRET=1 for tests")
        if device.type != "meta" and is_interpreted and dtype == torch.bfloat16:
            raise InvalidInput("Triton's interpreter gets bfloat16 wrong: use --dtype float16")
        self.device, self.activation_dtype, self.is_exact = device, dtype, is_exact
        self.cache_dtype = dtype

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

    def _multiply(
        self, kind: tiles.Kind, x: Tensor, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """The product or its terms, by the kernel that was fastest for this shape and batch."""
        product = tiles.for_product(kind, matrix.rows, matrix.columns, x.element_size())
        entry = product.choose(len(x))
        if self.is_exact or not entry.prefers_cublas or dtype != x.dtype:
            return matmul(
                x, matrix.data, bias, dtype, entry.tiling, product.splits, kind == "gated"
            )
        out = torch.nn.functional.linear(x, matrix.data, bias)
        return self.gated_silu(out) if kind == "gated" else out

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, as_terms: bool = False
    ) -> Tensor:
        out = self._multiply("linear", x, matrix, bias, x.dtype)
        return out if as_terms else add_terms(out, x.dtype)

    def gated_linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return self._multiply("gated", x, matrix, bias, x.dtype)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply("logits", x, matrix, None, torch.float32)

    def route(self, x: Tensor, router: Matrix, per_token: int, normalises: bool) -> Routing:
        logits = self._multiply("linear", x, router, None, torch.float32)
        return experts.route(logits, per_token, normalises)

    def mix_experts(
        self, x: Tensor, weights: ExpertWeights, routing: Routing, as_terms: bool = False
    ) -> Tensor:
        product = tiles.for_product("experts", 2 * weights.inner, x.shape[1], x.element_size())
        tiling = product.choose(routing.experts.numel() / weights.count).tiling
        terms = experts.mix(x, weights, routing, tiling)
        return terms if as_terms else add_terms(terms, x.dtype)

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: ForwardBatch,
        window: int,
        softcap: float = 0.0,
    ) -> Tensor:
        return attention.attend(queries, cache, batch, window, softcap, self.is_exact)

    def fuse(self, layers: Sequence[DenseLayer]) -> None:
        return None  # graphs do this job
