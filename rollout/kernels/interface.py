"""What the model and the sampler ask of a device. Each implementation owns its memory layouts.

A product that is asked for `as_terms` may come back as [terms, tokens, rows], whose sum is the
result. `add_norm` and `rotate_and_cache` take either form, which saves a GPU the launch that would
add the terms up. The bits are the same.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

GROUP_ROWS = 32  # in a grouped matrix, each group begins at a multiple of this
LORA_RANK_UNIT = 16  # ranks are padded with zeros to a multiple of this


@dataclass(slots=True)
class Matrix:
    """A weight of `rows` x `columns`, in the layout of the kernels that made it."""

    data: Tensor
    rows: int
    columns: int


@dataclass(slots=True)
class LayerCache:
    """One layer's pages of keys and values, in their kernels' layout. Each page is contiguous."""

    keys: Tensor
    values: Tensor


@dataclass(slots=True)
class ForwardBatch:
    """The new tokens of several sequences, laid end to end. All tensors are int64."""

    page_table: Tensor  # [slots, pages]; beyond a sequence's end, its row holds leftovers
    decodes: int  # so many of the first sequences have one token each
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], each token's place in its sequence
    slots: Tensor  # [tokens], its sequence's row in `page_table`
    kv_indices: Tensor  # [tokens], page * PAGE_SIZE + offset, where its key and value go
    starts: Tensor  # [sequences + 1], where each sequence's tokens begin
    # What the attention kernels work out about the batch in its first layer, for the others.
    attention_tiles: dict[int, Any] = field(default_factory=dict, init=False)


@dataclass(slots=True)
class HeadNorm:
    """RMSNorm weights, each [head_size], that apply to every query head and key head."""

    query: Tensor
    key: Tensor
    eps: float


@dataclass(slots=True)
class Filters:
    """Which tokens each row may draw, and its random number. All tensors are [rows]."""

    top_k: Tensor  # int64; 1 is greedy, the vocabulary's size is off
    top_p: Tensor  # float64
    min_p: Tensor  # float64
    uniform: Tensor  # float64 in [0, 1)


@dataclass(slots=True)
class Sampled:
    """The result of `Kernels.sample`. All tensors are [rows]."""

    tokens: Tensor
    logprobs: Tensor  # each token's, before the filters
    thresholds: Tensor  # the filters kept the tokens with at least this log-probability


@dataclass(slots=True)
class Projection:
    matrix: Matrix
    bias: Tensor | None
    index: int  # among the model's projections; adapters list their matrices by it


@dataclass(slots=True)
class ExpertWeights:
    """Each matrix has a group of rows for each expert."""

    count: int
    inner: int  # an expert's intermediate size
    gate_up: Matrix
    down: Matrix


@dataclass(slots=True)
class Routing:
    """Both are [tokens, experts per token], the best expert first."""

    experts: Tensor  # int32
    gates: Tensor  # float32: what each expert's result is multiplied by


class Lora:
    """An adapter on the device. For each projection it adds `x @ down.T @ up.T`, or nothing."""

    def __init__(self, pairs: list[tuple[Matrix, Matrix] | None], device: torch.device) -> None:
        self.pairs = pairs
        self.ranks = tuple(pair[0].rows if pair else 0 for pair in pairs)
        entries = [
            (pair[0].data.data_ptr(), pair[1].data.data_ptr(), pair[0].rows) if pair else (0, 0, 0)
            for pair in pairs
        ]
        self._directory = torch.tensor(entries, device=device)  # for kernels to find the pairs
        self.handle = self._directory.data_ptr()


@dataclass(slots=True)
class LoraBatch:
    handles: Tensor  # [tokens], that of each token's adapter, or 0
    ranks: tuple[int, ...]  # for each projection, the largest among those adapters
    loaded: Mapping[int, Lora]  # by handle


@dataclass(slots=True)
class DenseLayer:
    """Attention and a gated MLP, each behind an RMSNorm."""

    attention_norm: Tensor
    mlp_norm: Tensor
    head_norm: HeadNorm | None
    qkv: Projection
    output: Projection
    gate_up: Projection
    down: Projection
    angles: Tensor
    window: int
    eps: float


# Runs all layers, and updates x and the residual in place.
FusedLayers = Callable[[Tensor, Tensor, list[LayerCache], ForwardBatch], None]


class Kernels(Protocol):
    name: str
    is_asynchronous: bool  # calls only queue work, so graphs and planning ahead pay
    device: torch.device
    activation_dtype: torch.dtype  # also that of biases and norm weights
    cache_dtype: torch.dtype

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix: ...

    def write_rows(self, matrix: Matrix, start: int, rows: Tensor) -> None:
        """Overwrite the rows from `start` on, in place. `rows` has the matrix's dtype."""

    def take_rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        """Look up rows as activations: [indices, columns]."""

    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> LayerCache: ...

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, as_terms: bool = False
    ) -> Tensor:
        """[tokens, columns] to [tokens, rows]."""

    def gated_linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """`gated_silu` of `linear`."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`linear` with a float32 result."""

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraBatch, projection: int) -> None:
        """Add to each row of `out` what its adapter makes of that row of `x`."""

    def route(self, x: Tensor, router: Matrix, per_token: int, normalises: bool) -> Routing:
        """The likeliest experts by a softmax. If it `normalises`, their gates add up to 1."""

    def mix_experts(
        self, x: Tensor, weights: ExpertWeights, routing: Routing, as_terms: bool = False
    ) -> Tensor:
        """The sum of each token's experts, weighted by their gates: [tokens, hidden]."""

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place and return the sum's RMSNorm."""

    def rotate_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor,
        norm: HeadNorm | None,
        cache: LayerCache,
        batch: ForwardBatch,
    ) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and return the queries.

        qkv: [tokens, heads + 2 * kv_heads, head_size]. angles: [context, head_size], a
        position's cosines and then its sines. Returns [tokens, heads, head_size].
        """

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: ForwardBatch,
        window: int,
        softcap: float = 0.0,
    ) -> Tensor:
        """Causal attention over the last `window` cached tokens: [tokens, heads, head_size].

        With a `softcap`, each score s becomes `softcap * tanh(s / softcap)`.
        """

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """[tokens, 2 * width] to [tokens, width]: SiLU of the first half times the second."""

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers | None:
        """A faster way to run these layers, if there is one. It gives the same bits."""

    def log_softmax(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        """Float32 log-probabilities of [rows, vocabulary] logits, which it may overwrite."""

    def sample(self, logits: Tensor, temperatures: Tensor, filters: Filters) -> Sampled:
        """Draw a token per row by inverting the distribution function in vocabulary order.

        Top-k, top-p and min-p apply in that order, and each keeps every tie at its cut. The
        log-probabilities have the bits of `log_softmax`, and the logits may be overwritten.
        """
