"""Numba SIMD kernels. One thread owns each output and adds in a fixed order, so all are exact."""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from rollout.errors import InvalidInput
from rollout.kernels import composed
from rollout.kernels.cpu import attention, layer, linear, rowwise, sampling, sharing
from rollout.kernels.cpu.vector import PANEL
from rollout.kernels.interface import (
    DenseLayer,
    Filters,
    ForwardBatch,
    FusedLayers,
    HeadNorm,
    LayerCache,
    Matrix,
    Projection,
)
from rollout.kernels.memory import mapped_zeros
from rollout.protocol.constants import PAGE_SIZE
from rollout.runtime.system import usable_cores

_BIT_VIEWS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
_NO_NORM = HeadNorm(torch.empty(0), torch.empty(0), 0.0)


def _bits(weight: Tensor) -> np.ndarray:
    """Weights or KV, as the kernels take them."""
    return weight.view(_BIT_VIEWS.get(weight.dtype, weight.dtype)).numpy()


def _is_paired(matrix: Matrix) -> bool:
    return matrix.data.dtype == torch.bfloat16


def _projection(projection: Projection) -> tuple[np.ndarray, int, np.ndarray]:
    matrix, bias = projection.matrix, projection.bias
    return _bits(matrix.data), matrix.rows, (torch.empty(0) if bias is None else bias).numpy()


def _layer_weights(source: DenseLayer) -> tuple[Any, ...]:
    """As `dense_layer` takes them. They are views, so they follow every update."""
    head = source.head_norm or _NO_NORM
    norms = (source.attention_norm, head.query, head.key, source.mlp_norm)
    projections = (source.qkv, source.output, source.gate_up, source.down)
    return (
        tuple(norm.numpy() for norm in norms),
        tuple(map(_projection, projections)),
        source.angles.numpy(),
        source.window,
        source.eps,
    )


class CpuKernels:
    name = "cpu"
    is_asynchronous = False
    device = torch.device("cpu")
    activation_dtype = torch.float32

    gated_linear = composed.gated_linear
    add_lora = composed.add_lora
    route = composed.route
    mix_experts = composed.mix_experts
    sample = composed.sample

    def __init__(
        self, threads: int | None = None, cache_dtype: torch.dtype = torch.float32
    ) -> None:
        self.cache_dtype = cache_dtype
        most = numba.config.NUMBA_NUM_THREADS
        self.threads = threads or min(most, usable_cores())
        if self.threads > most:
            raise InvalidInput(f"--threads {threads} is more than the {most} cores available")
        numba.set_num_threads(self.threads)

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
        shape = (math.ceil(rows / PANEL), columns, PANEL)
        return Matrix(mapped_zeros(shape, dtype), rows, columns)

    def write_rows(self, matrix: Matrix, start: int, rows: Tensor) -> None:
        source, packed, paired = _bits(rows.contiguous()), _bits(matrix.data), _is_paired(matrix)
        # Generation stands still while weights are packed, so the usual case has a faster kernel.
        whole = 0
        if source.itemsize == 2 and start % PANEL == 0 and matrix.columns % 2 == 0:
            whole = len(source) // PANEL * PANEL
            words = packed[start // PANEL : (start + whole) // PANEL].view(np.uint32)
            words = words.reshape(-1, matrix.columns // 2, 2, PANEL // 2)
            linear.pack_halves(source.view(np.uint32), paired, words)
        linear.pack(source[whole:], start + whole, paired, packed)

    def take_rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        out = torch.empty(len(indices), matrix.columns, dtype=matrix.data.dtype)
        linear.take_rows(_bits(matrix.data), indices.numpy(), _is_paired(matrix), _bits(out))
        return out.float()

    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> LayerCache:
        padded = head_size + -head_size % PANEL
        return LayerCache(
            mapped_zeros((pages, kv_heads, head_size, PAGE_SIZE), self.cache_dtype),
            mapped_zeros((pages, kv_heads, PAGE_SIZE, padded), self.cache_dtype),
        )

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, as_terms: bool = False
    ) -> Tensor:
        out = np.empty((x.shape[0], matrix.rows), np.float32)
        linear.linear(x.numpy(), _bits(matrix.data), self.threads, out)
        if bias is not None:
            out += bias.numpy()
        return torch.from_numpy(out)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix)

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor, rows: int) -> Tensor:
        out = np.empty((x.shape[0], rows), np.float32)
        linear.grouped_linear(x.numpy(), _bits(matrix.data), starts.numpy(), out)
        return torch.from_numpy(out)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        rowwise.add_norm(x.numpy(), residual.numpy(), weight.numpy(), eps, out)
        return torch.from_numpy(out)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor,
        norm: HeadNorm | None,
        cache: LayerCache,
        batch: ForwardBatch,
    ) -> Tensor:
        tokens, all_heads, head_size = qkv.shape
        queries = np.empty((tokens, all_heads - 2 * cache.keys.shape[1], head_size), np.float32)
        norm = norm or _NO_NORM
        rowwise.rotate_and_cache(
            qkv.numpy(),
            angles.numpy(),
            norm.query.numpy(),
            norm.key.numpy(),
            norm.eps,
            batch.positions.numpy(),
            batch.kv_indices.numpy(),
            _bits(cache.keys),
            _bits(cache.values),
            queries,
        )
        return torch.from_numpy(queries)

    def _reads(self, batch: ForwardBatch, window: int, heads: int, cache: LayerCache) -> Any:
        if window not in batch.attention_tiles:
            kv_heads = cache.keys.shape[1]
            reads = sharing.find_reads(batch, window, heads // kv_heads, kv_heads, self.threads)
            batch.attention_tiles[window] = tuple(reads)
        return batch.attention_tiles[window]

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: ForwardBatch,
        window: int,
        softcap: float = 0.0,
    ) -> Tensor:
        out = np.empty(queries.shape, np.float32)
        attention.attend(
            queries.numpy(),
            _bits(cache.keys),
            _bits(cache.values),
            self._reads(batch, window, queries.shape[1], cache),
            window,
            float(softcap),
            self.threads,
            out,
        )
        return torch.from_numpy(out)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        out = np.empty((gate_up.shape[0], gate_up.shape[1] // 2), np.float32)
        rowwise.gated_silu(gate_up.numpy(), out)
        return torch.from_numpy(out)

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers:
        weights = list(map(_layer_weights, layers))

        def run(x: Tensor, residual: Tensor, caches: list[LayerCache], batch: ForwardBatch) -> None:
            step = [each.numpy() for each in (x, residual, batch.kv_indices, batch.positions)]
            for source, own, cache in zip(layers, weights, caches, strict=True):
                heads = source.output.matrix.columns // cache.keys.shape[2]
                reads = self._reads(batch, source.window, heads, cache)
                layer.dense_layer(
                    *own, _bits(cache.keys), _bits(cache.values), *step, self.threads, reads
                )

        return run

    def log_softmax(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        sampling.log_softmax(logits.numpy(), temperatures.numpy())
        return logits

    def draw(self, logprobs: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
        tokens, thresholds = np.empty(len(logprobs), np.int64), np.empty(len(logprobs), np.float32)
        sampling.sample(
            logprobs.numpy(),
            filters.top_k.numpy(),
            filters.top_p.numpy(),
            filters.min_p.numpy(),
            filters.uniform.numpy(),
            tokens,
            thresholds,
        )
        return torch.from_numpy(tokens), torch.from_numpy(thresholds)
