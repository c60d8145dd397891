"""What the model and the sampler ask of a device. Each implementation owns its memory layouts.

A GEMM that is asked for `as_terms` may come back as [terms, tokens, rows], whose sum is the
result. `add_norm` and `rotate_and_cache` take either form, which saves a GPU the launch that would
add the terms up. The bits are the same.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import SILU, Activation, ExpertsSpec

GROUP_ROWS = 32  # in a grouped matrix, each group begins at a multiple of this
LORA_RANK_UNIT = 16  # ranks are padded with zeros to a multiple of this
DELTA_CHUNK = PAGE_SIZE  # tokens; so a snapshot in the prefix cache lies between two chunks


@dataclass(slots=True)
class Matrix:
    """A weight of `rows` x `columns`, in the layout of the kernels that made it."""

    data: Tensor
    rows: int
    columns: int


@dataclass(slots=True)
class LayerCache:
    """One layer's pages of keys and values, in their kernels' layout. Each page is contiguous.

    With latent attention, `values` has the latents and `keys` only the RoPE features.
    """

    keys: Tensor
    values: Tensor


@dataclass(slots=True)
class StateCache:
    """One layer's recurrent states, in their kernels' layout. Each tensor has a row for each state.

    The matrices stand at the last chunk boundary. The tokens since then are the open chunk, in
    which each has a slot. Slots that no token has reached hold leftovers.
    """

    inputs: Tensor  # the convolution's last three
    matrices: Tensor  # for each value head
    keys: Tensor  # the open chunk's
    changes: Tensor  # what each of its tokens writes under its key
    gates: Tensor  # its decays and strengths


@dataclass(slots=True)
class StateRuns:
    """The tokens that each recurrent state goes through, as `pieces.py` cuts them. All are int64.

    No run reads a row that another run of the step writes. Every token belongs to a piece, and a
    graph also has empty runs and pieces.
    """

    starts: Tensor  # [runs + 1], where each run's pieces begin
    # [pieces, 5]: the first token, the count of tokens, the first token's slot in its chunk, the
    # count of the run's earlier tokens, and the row that the run starts from, or -1 for zeros.
    pieces: Tensor
    writes: Tensor  # [pieces], the row that gets the state after this piece, or -1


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
    angle_rows: Tensor | None = None  # [tokens], in place of `positions` for the RoPE table
    runs: StateRuns | None = None
    # Windowed layers may have a pool of their own: its page for each of the main pool's pages,
    # and its `kv_indices`.
    window_pages: Tensor | None = None
    window_indices: Tensor | None = None
    main_table: Tensor | None = None  # if `page_table` is the windowed layers'
    # What the attention kernels work out about the batch in its first layer, for the others.
    attention_tiles: dict[int, Any] = field(default_factory=dict, init=False)
    _windowed: "ForwardBatch | None" = field(default=None, init=False)

    @property
    def rotary_positions(self) -> Tensor:
        return self.positions if self.angle_rows is None else self.angle_rows

    @property
    def prefix_table(self) -> Tensor:
        """The table in which sequences that share a page also share all pages before it."""
        return self.page_table if self.main_table is None else self.main_table

    def windowed(self) -> "ForwardBatch":
        """The batch as windowed layers see it. Pages that lie before the window are leftovers."""
        if self.window_pages is None or self.window_indices is None:
            return self
        self._windowed = self._windowed or replace(
            self,
            page_table=self.window_pages[self.page_table],
            kv_indices=self.window_indices,
            main_table=self.page_table,
        )
        return self._windowed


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
class KeptTokens:
    """The result of `Kernels.cut`."""

    counts: Tensor  # [rows]
    ids: Tensor  # [rows, listed]: if a row's kept tokens all fit, they come first, in any order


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
    activation: Activation = SILU
    biases: tuple[Tensor, Tensor] | None = None  # float32 [experts, rows], for each matrix


@dataclass(slots=True)
class RouterWeights:
    spec: ExpertsSpec
    matrix: Matrix
    bias: Tensor | None = None  # of the GEMM
    corrections: Tensor | None = None  # float32, for sigmoid routing: added only for the choice


@dataclass(slots=True)
class DeltaRule:
    """A layer's gated delta rule. The tensors are float32."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: Tensor  # [CONVOLUTION_TAPS, channels], the oldest input's first
    log_rates: Tensor  # [value_heads], of the decay
    step_biases: Tensor  # [value_heads]

    def state_layout(self, activations: torch.dtype) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of a row in each tensor of `StateCache`."""
        return [
            ((len(self.taps) - 1, self.taps.shape[1]), activations),
            ((self.value_heads, self.value_size, self.key_size), torch.float32),
            ((self.key_heads, DELTA_CHUNK, self.key_size), activations),
            ((self.value_heads, DELTA_CHUNK, self.value_size), activations),
            ((self.value_heads, 2, DELTA_CHUNK), torch.float32),
        ]

    def state_bytes(self, activations: torch.dtype) -> int:
        return sum(math.prod(shape) * x.itemsize for shape, x in self.state_layout(activations))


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
    rope_table: Tensor
    window: int
    is_windowed: bool
    eps: float


# Adds the adapters' terms to a GEMM's result, in place.
Adapt = Callable[[Tensor], None]
# Runs all layers, and updates x and the residual in place.
FusedLayers = Callable[[Tensor, Tensor, list[LayerCache], ForwardBatch], None]


class Kernels(Protocol):
    name: str
    is_asynchronous: bool  # calls only queue work, so graphs and planning ahead pay
    is_exact: bool  # a row's result has the same bits in any batch
    device: torch.device
    activation_dtype: torch.dtype  # also that of biases and norm weights
    operand_dtype: torch.dtype  # to which a GEMM rounds activations, for weights of that dtype
    cache_dtype: torch.dtype

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix: ...

    def write_rows(self, matrix: Matrix, start: int, rows: Tensor) -> None:
        """Overwrite the rows from `start` on, in place. `rows` has the matrix's dtype."""

    def take_rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        """Look up rows as activations: [indices, columns]."""

    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> LayerCache: ...

    def new_latent_cache(self, pages: int, rank: int, rope_dim: int) -> LayerCache: ...

    def new_states(self, rows: int, rule: DeltaRule) -> StateCache: ...

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, as_terms: bool = False
    ) -> Tensor:
        """[tokens, columns] to [tokens, rows]."""

    def add_terms(self, terms: Tensor) -> Tensor:
        """[terms, tokens, width] to activations: added in their order, in float32."""

    def gated_linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, adapt: Adapt | None = None
    ) -> Tensor:
        """A GEMM and `activate` with SiLU. A row that `adapt` leaves alone keeps its bits."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """`linear` with a float32 result."""

    def linear_by_head(self, x: Tensor, matrix: Matrix, rows: int) -> Tensor:
        """[tokens, heads, columns] to [tokens, heads, rows], by a matrix with a group per head."""

    def add_lora(self, out: Tensor, x: Tensor, lora: LoraBatch, projection: int) -> None:
        """Add to each row of `out` what its adapter makes of that row of `x`."""

    def route(self, x: Tensor, router: RouterWeights) -> Routing:
        """Each token's best experts. In a tie, the one with the lower number is better."""

    def mix_experts(
        self, x: Tensor, weights: ExpertWeights, routing: Routing, as_terms: bool = False
    ) -> Tensor:
        """The sum of each token's experts, weighted by their gates: [tokens, hidden]."""

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place and return the sum's RMSNorm."""

    def rotate_and_cache(
        self,
        qkv: Tensor,
        rope_table: Tensor,
        norm: HeadNorm | None,
        cache: LayerCache,
        batch: ForwardBatch,
    ) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and return the queries.

        qkv: [tokens, heads + 2 * kv_heads, head_size]. rope_table: [context, rope_dim], a
        position's cosines and then its sines, for a head's first `rope_dim` features.
        Returns [tokens, heads, head_size].
        """

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: ForwardBatch,
        window: int,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over the last `window` cached tokens: [tokens, heads, head_size].

        With a `softcap`, each score s becomes `softcap * tanh(s / softcap)`. `sinks` has one
        more score for each head, in float32, which takes its share of the weight.
        """

    def attend_to_latents(
        self,
        queries: Tensor,
        latents: tuple[Tensor, Tensor],
        cache: LayerCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        """Store the latents, which are every head's keys, and attend: [tokens, heads, rank].

        queries: [tokens, heads, rank + rope_dim]. latents: [tokens, rank], which are also the
        values, and [tokens, rope_dim].
        """

    def gated_delta(self, x: Tensor, rule: DeltaRule, cache: StateCache, runs: StateRuns) -> Tensor:
        """The convolution with SiLU, and then the recurrence: [tokens, value_heads, value_size].

        A row of `x` begins with the channels: queries, keys and values. It ends with each value
        head's strength of writing, and then each one's time step, before their activations.
        """

    def activate(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        """[tokens, 2 * width] to [tokens, width]: the first half gates the second."""

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers | None:
        """Return a faster way to run these layers with the same bits, if there is one."""

    def log_softmax(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        """Float32 log-probabilities of [rows, vocabulary] logits, which it may overwrite."""

    def sample(
        self, logits: Tensor, temperatures: Tensor, filters: Filters, leaves_table: bool = False
    ) -> Sampled:
        """Draw a token per row by inverting the distribution function in vocabulary order.

        Top-k, top-p and min-p apply in that order, and each keeps every tie at its cut. The
        log-probabilities have the bits of `log_softmax`, and the logits may be overwritten.
        With `leaves_table` they are, by the result of `log_softmax`.
        """

    def cut(self, logprobs: Tensor, lowest: Tensor, tokens: Tensor, listed: int) -> KeptTokens:
        """Set what lies below each row's `lowest` to -inf, in place, except at the row's token."""
