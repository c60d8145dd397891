"""Triton kernels. Activations and KV have the weights' dtype; sums and logits are float32."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from rollout.errors import InvalidInput
from rollout.kernels import composed
from rollout.kernels.interface import (
    Adapt,
    DeltaRule,
    DenseLayer,
    ExpertWeights,
    ForwardBatch,
    LayerCache,
    Matrix,
    RouterWeights,
    Routing,
    StateCache,
)
from rollout.kernels.triton import (
    activation,
    attention,
    delta,
    experts,
    lora,
    norm,
    rotary,
    sampling,
    tiles,
)
from rollout.kernels.triton.attention.softmax import Problem
from rollout.kernels.triton.matmul import linear_by_head, matmul
from rollout.kernels.triton.sums import add_terms
from rollout.protocol.constants import PAGE_SIZE

LARGEST_HEAD, LARGEST_LATENT = 256, 512


class TritonKernels:
    name = "triton"
    is_asynchronous = True

    add_norm = staticmethod(norm.add_norm)
    rotate_and_cache = staticmethod(rotary.rotate_and_cache)
    activate = staticmethod(activation.activate)
    gated_delta = staticmethod(delta.gated_delta)
    linear_by_head = staticmethod(linear_by_head)
    log_softmax = staticmethod(sampling.log_softmax)
    add_lora = staticmethod(lora.add_lora)
    sample = staticmethod(sampling.sample)
    cut = composed.cut

    def __init__(self, device: torch.device, dtype: torch.dtype, is_exact: bool) -> None:
        is_interpreted = triton.knobs.runtime.interpret
        if device.type == "cpu" and not is_interpreted:
            raise InvalidInput("--kernels triton needs a GPU, or TRITON_INTERPRET=1 for tests")
        if device.type != "meta" and is_interpreted and dtype == torch.bfloat16:
            raise InvalidInput("Triton's interpreter gets bfloat16 wrong: use --dtype float16")
        self.device, self.activation_dtype, self.is_exact = device, dtype, is_exact
        self.operand_dtype = self.cache_dtype = dtype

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

    def new_latent_cache(self, pages: int, rank: int, rope_dim: int) -> LayerCache:
        if rank > LARGEST_LATENT:
            raise InvalidInput(f"kv_lora_rank {rank} is above the Triton kernels' {LARGEST_LATENT}")
        shapes = ((pages * PAGE_SIZE, 1, size) for size in (rope_dim, rank))
        dtype, device = self.activation_dtype, self.device
        return LayerCache(*(torch.zeros(shape, dtype=dtype, device=device) for shape in shapes))

    def new_states(self, rows: int, rule: DeltaRule) -> StateCache:
        return delta.new_states(rows, rule, self.activation_dtype, self.device)

    def _multiply(
        self,
        kind: tiles.Kind,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None,
        dtype: torch.dtype,
        activates: bool = False,
    ) -> Tensor:
        """The GEMM or its terms, by the kernel that was fastest for this shape and batch."""
        gemm = tiles.for_gemm(kind, matrix.rows, matrix.columns, x.element_size())
        entry = gemm.choose(len(x))
        if self.is_exact or not entry.prefers_cublas or dtype != x.dtype:
            return matmul(x, matrix.data, bias, dtype, entry.tiling, gemm.splits, activates)
        out = torch.nn.functional.linear(x, matrix.data, bias)
        return self.activate(out) if activates else out

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, as_terms: bool = False
    ) -> Tensor:
        out = self._multiply("linear", x, matrix, bias, x.dtype)
        return out if as_terms else add_terms(out, x.dtype)

    def add_terms(self, terms: Tensor) -> Tensor:
        return add_terms(terms, self.activation_dtype)

    def gated_linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, adapt: Adapt | None = None
    ) -> Tensor:
        # Never `linear`, which may split the columns and so add in another order.
        out = self._multiply("gated", x, matrix, bias, x.dtype, activates=adapt is None)
        if adapt is None:
            return out
        adapt(out)
        return self.activate(out)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply("logits", x, matrix, None, torch.float32)

    def route(self, x: Tensor, router: RouterWeights) -> Routing:
        logits = self._multiply("linear", x, router.matrix, router.bias, torch.float32)
        return experts.route(logits, router)

    def mix_experts(
        self, x: Tensor, weights: ExpertWeights, routing: Routing, as_terms: bool = False
    ) -> Tensor:
        gemm = tiles.for_gemm("experts", 2 * weights.inner, x.shape[1], x.element_size())
        tiling = gemm.choose(routing.experts.numel() / weights.count).tiling
        terms = experts.mix(x, weights, routing, tiling)
        return terms if as_terms else add_terms(terms, x.dtype)

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: ForwardBatch,
        window: int,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        problem = Problem(queries, cache, batch, window, softcap, torch.empty_like(queries), sinks)
        return attention.attend(problem, self.is_exact)

    def attend_to_latents(
        self,
        queries: Tensor,
        latents: tuple[Tensor, Tensor],
        cache: LayerCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        for store, new in zip((cache.values, cache.keys), latents, strict=True):
            store.index_copy_(0, batch.kv_indices, new[:, None])
        out = queries.new_empty((*queries.shape[:2], cache.values.shape[2]))
        problem = Problem(queries, cache, batch, 2**30, 0.0, out, scale=scale)
        return attention.attend(problem, self.is_exact)

    def fuse(self, layers: Sequence[DenseLayer]) -> None:
        return None  # graphs do this job
