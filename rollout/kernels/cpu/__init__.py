"""Numba SIMD kernels. One thread owns each output and adds in a fixed order, so all are exact."""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.errors import InvalidInput
from rollout.kernels import composed
from rollout.kernels.cpu import attention, delta, experts, layer, linear, rowwise, sampling, sharing
from rollout.kernels.cpu.vector import LANES, MULTIPLIES_PAIRS, PANEL
from rollout.kernels.interface import (
    DELTA_CHUNK,
    DeltaRule,
    DenseLayer,
    ExpertWeights,
    Filters,
    ForwardBatch,
    FusedLayers,
    HeadNorm,
    KeptTokens,
    LayerCache,
    Matrix,
    Projection,
    RouterWeights,
    Routing,
    StateCache,
    StateRuns,
)
from rollout.kernels.memory import mapped_zeros
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import SILU, Activation
from rollout.runtime.system import usable_cores

_BIT_VIEWS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
_NO_NORM = HeadNorm(torch.empty(0), torch.empty(0), 0.0)
_NO_SINKS = _NO_BIAS = np.empty(0, np.float32)
_NO_BIASES = np.empty((0, 0), np.float32)
_WHOLE_CONTEXT = 2**31


def _bits(stored: Tensor, pairs: torch.dtype | None = None) -> np.ndarray:
    """Weights or KV, with the dtypes that `vector.py` lists."""
    return stored.view(pairs or _BIT_VIEWS.get(stored.dtype, stored.dtype)).numpy()


def _pages(cache: LayerCache) -> tuple[np.ndarray, np.ndarray]:
    """A cache of pairs has their two halves as its last axis."""
    if cache.keys.ndim == 4:
        return _bits(cache.keys), _bits(cache.values)
    return _bits(cache.keys.flatten(3), torch.uint32), _bits(cache.values.flatten(3), torch.uint32)


def _activation(activation: Activation) -> tuple[int, float, float]:
    return (
        rowwise.ACTIVATIONS.index(activation.kind),
        float(activation.alpha),
        float(activation.limit),
    )


class CpuKernels:
    name = "cpu"
    is_asynchronous = False
    is_exact = True
    device = torch.device("cpu")
    activation_dtype = torch.float32

    gated_linear = composed.gated_linear
    add_terms = composed.add_terms
    add_lora = composed.add_lora
    linear_by_head = composed.linear_by_head
    sample = composed.sample

    def __init__(
        self,
        threads: int | None = None,
        cache_dtype: torch.dtype | None = None,
        prefers_bfloat16: bool = False,
    ) -> None:
        self._multiplies_pairs = prefers_bfloat16 and MULTIPLIES_PAIRS
        self.operand_dtype = torch.bfloat16 if self._multiplies_pairs else torch.float32
        self.cache_dtype = cache_dtype or self.operand_dtype
        most = numba.config.NUMBA_NUM_THREADS
        self.threads = threads or min(most, usable_cores())
        if self.threads > most:
            raise InvalidInput(f"--threads {threads} is more than the {most} cores available")
        numba.set_num_threads(self.threads)

    def _elements(self, weights: Tensor) -> np.ndarray:
        pairs = torch.uint32 if self._multiplies_pairs else torch.int32
        return _bits(weights, pairs if weights.dtype == torch.bfloat16 else None)

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
        count = 2 if dtype == torch.bfloat16 else 1  # numbers in an element
        shape = (math.ceil(rows / PANEL), (columns + -columns % LANES) // count, PANEL * count)
        return Matrix(mapped_zeros(shape, dtype), rows, columns)

    def write_rows(self, matrix: Matrix, start: int, rows: Tensor) -> None:
        padding, packed = -matrix.columns % LANES, self._elements(matrix.data)
        flat = (F.pad(rows, (0, padding)) if padding else rows).contiguous().view(-1)
        flat = flat.clone() if flat.storage_offset() % 2 else flat  # or it has no view as pairs
        linear.pack(self._elements(flat).reshape(-1, packed.shape[1]), start, packed)

    def take_rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        out = matrix.data.new_empty(len(indices), matrix.columns + -matrix.columns % LANES)
        linear.take_rows(self._elements(matrix.data), indices.numpy(), self._elements(out))
        return out[:, : matrix.columns].float().contiguous()

    def _new_pages(self, pages: int, heads: int, *shapes: tuple[int, ...]) -> LayerCache:
        return LayerCache(*(mapped_zeros((pages, heads, *x), self.cache_dtype) for x in shapes))

    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> LayerCache:
        padded = head_size + -head_size % PANEL
        if self._multiplies_pairs and self.cache_dtype == torch.bfloat16 and head_size % 2 == 0:
            shapes = (head_size // 2, PAGE_SIZE, 2), (PAGE_SIZE // 2, padded, 2)
            return self._new_pages(pages, kv_heads, *shapes)
        return self._new_pages(pages, kv_heads, (head_size, PAGE_SIZE), (PAGE_SIZE, padded))

    def new_latent_cache(self, pages: int, rank: int, rope_dim: int) -> LayerCache:
        panels = math.ceil(rank / PANEL)
        return self._new_pages(pages, 1, (rope_dim, PAGE_SIZE), (panels * PAGE_SIZE, PANEL))

    def new_states(self, rows: int, rule: DeltaRule) -> StateCache:
        """The numbers of `DeltaRule.state_layout`, by key head and in whole panels."""
        group, panels = rule.value_heads // rule.key_heads, math.ceil(rule.value_size / PANEL)
        shapes = (
            (len(rule.taps) - 1, rule.taps.shape[1] // rule.key_heads),
            (group, panels, rule.key_size, PANEL),
            (rule.key_size, DELTA_CHUNK),
            (group, DELTA_CHUNK, panels * PANEL),
            (group, 2, DELTA_CHUNK),
        )
        return StateCache(
            *(mapped_zeros((rows, rule.key_heads, *x), torch.float32) for x in shapes)
        )

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, as_terms: bool = False
    ) -> Tensor:
        out = np.empty((x.shape[0], matrix.rows), np.float32)
        linear.linear(x.numpy(), self._elements(matrix.data), self.threads, out)
        if bias is not None:
            out += bias.numpy()
        return torch.from_numpy(out)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix)

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor, rows: int) -> Tensor:
        out = np.empty((x.shape[0], rows), np.float32)
        linear.grouped_linear(
            x.numpy(), self._elements(matrix.data), starts.numpy(), self.threads, out
        )
        return torch.from_numpy(out)

    def route(self, x: Tensor, router: RouterWeights) -> Routing:
        spec, logits = router.spec, self.linear(x, router.matrix, router.bias).numpy()
        chosen, gates = (
            np.empty((len(x), spec.per_token), kind) for kind in (np.int32, np.float32)
        )
        if (own := spec.sigmoid) and router.corrections is not None:
            rule = spec.normalises, own.n_group, own.topk_group, float(own.routed_scaling_factor)
            experts.route_by_sigmoid(logits, router.corrections.numpy(), rule, chosen, gates)
        else:
            experts.route_by_softmax(logits, spec.normalises, chosen, gates)
        return Routing(torch.from_numpy(chosen), torch.from_numpy(gates))

    def mix_experts(
        self, x: Tensor, weights: ExpertWeights, routing: Routing, as_terms: bool = False
    ) -> Tensor:
        out = np.empty(x.shape, np.float32)
        biases = [each.numpy() for each in weights.biases] if weights.biases else [_NO_BIASES] * 2
        experts.mix(
            x.numpy(),
            (self._elements(weights.gate_up.data), 2 * weights.inner, biases[0]),
            (self._elements(weights.down.data), x.shape[1], biases[1]),
            weights.count,
            _activation(weights.activation),
            routing.experts.numpy(),
            routing.gates.numpy(),
            self.threads,
            out,
        )
        return torch.from_numpy(out)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        rowwise.add_norm(x.numpy(), residual.numpy(), weight.numpy(), eps, out)
        return torch.from_numpy(out)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        rope_table: Tensor,
        norm: HeadNorm | None,
        cache: LayerCache,
        batch: ForwardBatch,
    ) -> Tensor:
        tokens, all_heads, head_size = qkv.shape
        queries = np.empty((tokens, all_heads - 2 * cache.keys.shape[1], head_size), np.float32)
        norm = norm or _NO_NORM
        rowwise.rotate_and_cache(
            qkv.numpy(),
            rope_table.numpy(),
            norm.query.numpy(),
            norm.key.numpy(),
            norm.eps,
            batch.rotary_positions.numpy(),
            batch.kv_indices.numpy(),
            *_pages(cache),
            queries,
        )
        return torch.from_numpy(queries)

    def _reads(self, batch: ForwardBatch, window: int, heads: int, cache: LayerCache) -> Any:
        if window not in batch.attention_tiles:
            kv_heads = cache.keys.shape[1]
            reads = sharing.find_reads(batch, window, heads // kv_heads, kv_heads, self.threads)
            batch.attention_tiles[window] = tuple(reads)
        return batch.attention_tiles[window]

    def _attend(
        self, queries: Tensor, cache: LayerCache, batch: ForwardBatch, scoring: Any, size: int
    ) -> Tensor:
        out = np.empty((*queries.shape[:2], size), np.float32)
        reads = self._reads(batch, scoring[0], queries.shape[1], cache)
        attention.attend(queries.numpy(), *_pages(cache), reads, scoring, self.threads, out)
        return torch.from_numpy(out)

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: ForwardBatch,
        window: int,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        size = queries.shape[2]
        scoring = window, float(softcap), size**-0.5, _NO_SINKS if sinks is None else sinks.numpy()
        return self._attend(queries, cache, batch, scoring, size)

    def attend_to_latents(
        self,
        queries: Tensor,
        latents: tuple[Tensor, Tensor],
        cache: LayerCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        pages, places = batch.kv_indices // PAGE_SIZE, batch.kv_indices % PAGE_SIZE
        rank = latents[0].shape[1]
        panels = F.pad(latents[0].to(self.cache_dtype), (0, -rank % PANEL)).unflatten(
            1, (-1, PANEL)
        )
        cache.values.view(len(cache.values), -1, PAGE_SIZE, PANEL)[pages, :, places] = panels
        cache.keys[pages, 0, :, places] = latents[1].to(self.cache_dtype)
        return self._attend(queries, cache, batch, (_WHOLE_CONTEXT, 0.0, scale, _NO_SINKS), rank)

    def gated_delta(self, x: Tensor, rule: DeltaRule, cache: StateCache, runs: StateRuns) -> Tensor:
        weights, states, indices = (
            tuple(tensor.numpy() for tensor in tensors)
            for tensors in (
                (rule.taps, rule.log_rates, rule.step_biases),
                (cache.inputs, cache.matrices, cache.keys, cache.changes, cache.gates),
                (runs.starts, runs.pieces, runs.writes),
            )
        )
        out = np.empty((len(x), rule.value_heads, rule.value_size), np.float32)
        delta.gated_delta(x.numpy(), weights, states, indices, self.threads, out)
        return torch.from_numpy(out)

    def activate(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        out = np.empty((gate_up.shape[0], gate_up.shape[1] // 2), np.float32)
        rowwise.activate(gate_up.numpy(), _activation(activation), out)
        return torch.from_numpy(out)

    def _projection(self, projection: Projection) -> tuple[np.ndarray, int, np.ndarray]:
        matrix, bias = projection.matrix, projection.bias
        biases = _NO_BIAS if bias is None else bias.numpy()
        return self._elements(matrix.data), matrix.rows, biases

    def _layer_weights(self, source: DenseLayer) -> tuple[Any, ...]:
        """Return a layer's weights for `dense_layer`, as views that follow every update."""
        head = source.head_norm or _NO_NORM
        norms = (source.attention_norm, head.query, head.key, source.mlp_norm)
        projections = (source.qkv, source.output, source.gate_up, source.down)
        return (
            tuple(norm.numpy() for norm in norms),
            tuple(map(self._projection, projections)),
            source.rope_table.numpy(),
            source.window,
            source.eps,
        )

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers:
        weights = list(map(self._layer_weights, layers))

        def run(x: Tensor, residual: Tensor, caches: list[LayerCache], batch: ForwardBatch) -> None:
            rows, positions = (x.numpy(), residual.numpy()), batch.rotary_positions.numpy()
            for source, own, cache in zip(layers, weights, caches, strict=True):
                seen = batch.windowed() if source.is_windowed else batch
                head_size = cache.keys.stride(1) // PAGE_SIZE
                heads = source.output.matrix.columns // head_size
                reads = self._reads(seen, source.window, heads, cache)
                step = *rows, seen.kv_indices.numpy(), positions, self.threads, reads
                layer.dense_layer(*own, *_pages(cache), *step)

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

    def cut(self, logprobs: Tensor, lowest: Tensor, tokens: Tensor, listed: int) -> KeptTokens:
        counts, ids = np.empty(len(tokens), np.int64), np.zeros((len(tokens), listed), np.int64)
        sampling.cut(logprobs.numpy(), lowest.numpy(), tokens.numpy(), counts, ids)
        return KeptTokens(torch.from_numpy(counts), torch.from_numpy(ids))
