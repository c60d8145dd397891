"""Every kernel in plain float32 torch: slow, short, and the oracle for the others."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels import composed
from rollout.kernels.interface import (
    DeltaRule,
    DenseLayer,
    ExpertWeights,
    Filters,
    ForwardBatch,
    HeadNorm,
    LayerCache,
    Matrix,
    RouterWeights,
    Routing,
    StateCache,
    StateRuns,
)
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import SILU, Activation

QUERY_BLOCK = 256  # queries scored at once, which bounds the memory of a long prefill


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, rope_table: Tensor) -> Tensor:
    cos, sin = rope_table[:, None].chunk(2, -1)
    low, high = x[..., : rope_table.shape[1]].chunk(2, -1)
    return torch.cat(
        [low * cos - high * sin, high * cos + low * sin, x[..., rope_table.shape[1] :]], -1
    )


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


class ReferenceKernels:
    name = "reference"
    is_asynchronous = False
    is_exact = False
    activation_dtype = operand_dtype = cache_dtype = torch.float32

    gated_linear = composed.gated_linear
    add_terms = composed.add_terms
    add_lora = composed.add_lora
    linear_by_head = composed.linear_by_head
    sample = composed.sample
    cut = composed.cut

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
        return Matrix(torch.zeros(rows, columns, dtype=dtype, device=self.device), rows, columns)

    def write_rows(self, matrix: Matrix, start: int, rows: Tensor) -> None:
        matrix.data[start : start + len(rows)] = rows

    def take_rows(self, matrix: Matrix, indices: Tensor) -> Tensor:
        return matrix.data[indices.to(matrix.data.device)].float()

    def new_cache(self, pages: int, kv_heads: int, head_size: int) -> LayerCache:
        keys = torch.empty(pages * PAGE_SIZE, kv_heads, head_size, device=self.device)
        return LayerCache(keys, torch.empty_like(keys))

    def new_latent_cache(self, pages: int, rank: int, rope_dim: int) -> LayerCache:
        shapes = ((pages * PAGE_SIZE, 1, size) for size in (rope_dim, rank))
        return LayerCache(*(torch.empty(shape, device=self.device) for shape in shapes))

    def new_states(self, rows: int, rule: DeltaRule) -> StateCache:
        layout = rule.state_layout(torch.float32)
        return StateCache(*(torch.empty(rows, *shape, device=self.device) for shape, _ in layout))

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None = None, as_terms: bool = False
    ) -> Tensor:
        return F.linear(x, matrix.data.float(), bias)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix)

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor, rows: int) -> Tensor:
        groups = zip(
            x.split(starts.diff().tolist()), matrix.data.chunk(len(starts) - 1), strict=True
        )
        return torch.cat([F.linear(own, weight[:rows].float()) for own, weight in groups])

    def route(self, x: Tensor, router: RouterWeights) -> Routing:
        spec, logits = router.spec, self.linear(x, router.matrix, router.bias)
        merits = weights = logits.sigmoid() if spec.sigmoid else logits.softmax(-1)
        if spec.sigmoid and router.corrections is not None:
            groups = (weights + router.corrections).view(len(x), spec.sigmoid.n_group, -1)
            kept = _best(groups.topk(2).values.sum(-1), spec.sigmoid.topk_group)
            penalties = torch.full_like(groups[..., 0], -torch.inf).scatter(1, kept, 0)
            merits = (groups + penalties[..., None]).flatten(1)
        chosen = _best(merits, spec.per_token)
        gates = weights.gather(1, chosen)
        gates = gates / (gates.sum(-1, keepdim=True) + 1e-20) if spec.normalises else gates
        return Routing(
            chosen.int(), gates * (spec.sigmoid.routed_scaling_factor if spec.sigmoid else 1)
        )

    def mix_experts(
        self, x: Tensor, weights: ExpertWeights, routing: Routing, as_terms: bool = False
    ) -> Tensor:
        gate_up, down = (each.data.chunk(weights.count) for each in (weights.gate_up, weights.down))
        out = torch.zeros_like(x)
        for expert in routing.experts.unique().tolist():
            tokens, choices = (routing.experts == expert).nonzero().T
            first, second = (
                (each[expert] for each in weights.biases) if weights.biases else (None, None)
            )
            y = F.linear(x[tokens], gate_up[expert][: 2 * weights.inner].float(), first)
            y = F.linear(
                self.activate(y, weights.activation), down[expert][: x.shape[1]].float(), second
            )
            out[tokens] += y * routing.gates[tokens, choices, None]
        return out

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _rms_norm(residual.add_(x), weight, eps)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        rope_table: Tensor,
        norm: HeadNorm | None,
        cache: LayerCache,
        batch: ForwardBatch,
    ) -> Tensor:
        kv_heads = cache.keys.shape[1]
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        if norm is not None:
            queries = _rms_norm(queries, norm.query, norm.eps)
            keys = _rms_norm(keys, norm.key, norm.eps)
        cache.keys[batch.kv_indices] = _rotate(keys, rope_table[batch.rotary_positions])
        cache.values[batch.kv_indices] = values
        return _rotate(queries, rope_table[batch.rotary_positions])

    def attend(
        self,
        queries: Tensor,
        cache: LayerCache,
        batch: ForwardBatch,
        window: int,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        group = queries.shape[1] // cache.keys.shape[1]
        output = queries.new_empty(*queries.shape[:2], cache.values.shape[2])
        starts = batch.starts.tolist()
        for start, end in itertools.pairwise(starts):
            pages = batch.page_table[batch.slots[start]]
            seen = torch.arange(int(batch.positions[end - 1]) + 1, device=self.device)
            seen = seen[max(int(batch.positions[start]) + 1 - window, 0) :]
            kv_indices = pages[seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
            keys = cache.keys[kv_indices].repeat_interleave(group, 1)
            values = cache.values[kv_indices].repeat_interleave(group, 1)
            if keys.shape[2] < queries.shape[2]:  # a latent is also the first part of its key
                keys = torch.cat([values, keys], 2)
            for first in range(start, end, QUERY_BLOCK):
                rows = slice(first, min(first + QUERY_BLOCK, end))
                scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) / keys.shape[2] ** 0.5
                scores = (scores / softcap).tanh() * softcap if softcap else scores
                distance = batch.positions[rows, None] - seen
                scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
                if sinks is not None:
                    scores = torch.cat(
                        [scores, sinks[:, None, None].expand_as(scores[..., :1])], -1
                    )
                weights = scores.softmax(-1)[..., : len(seen)]
                output[rows] = torch.einsum("hqk,khd->qhd", weights, values)
        return output

    def attend_to_latents(
        self,
        queries: Tensor,
        latents: tuple[Tensor, Tensor],
        cache: LayerCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        cache.values[batch.kv_indices, 0], cache.keys[batch.kv_indices, 0] = latents
        return self.attend(queries * scale * queries.shape[2] ** 0.5, cache, batch, 2**31)

    def gated_delta(self, x: Tensor, rule: DeltaRule, cache: StateCache, runs: StateRuns) -> Tensor:
        """The plain recurrence, token by token. Its matrices are current, so no chunk is open."""
        heads, keys = rule.value_heads, rule.key_heads * rule.key_size
        strengths = x[:, -2 * heads : -heads].sigmoid()
        decays = (-rule.log_rates.exp() * F.softplus(x[:, -heads:] + rule.step_biases)).exp()
        out = x.new_zeros(len(x), heads, rule.value_size)
        stores = cache.inputs, cache.matrices.mT
        for piece, target in zip(runs.pieces.tolist(), runs.writes.tolist(), strict=True):
            first, count, _, earlier, row = piece
            if not earlier:
                inputs, state = (
                    each[row] if row >= 0 else torch.zeros_like(each[0]) for each in stores
                )
            for token in range(first, first + count):
                inputs = torch.cat([inputs[-3:], x[token, None, : inputs.shape[1]]])
                mixed = F.silu((inputs * rule.taps).sum(0))
                both = _unit_length(mixed[: 2 * keys].view(2, rule.key_heads, 1, -1))
                query, key = both.repeat_interleave(heads // rule.key_heads, 1)  # [heads, 1, size]
                state = state * decays[token, :, None, None]
                change = mixed[2 * keys :].view(heads, 1, -1) - key @ state
                state = state + key.mT * change * strengths[token, :, None, None]
                out[token] = (query @ state)[:, 0] / rule.key_size**0.5
            if target >= 0:
                cache.inputs[target], cache.matrices[target] = inputs[1:], state.mT
        return out

    def activate(self, gate_up: Tensor, activation: Activation = SILU) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        match activation.kind:
            case "clamped":
                gate, up = (
                    gate.clamp(max=activation.limit),
                    up.clamp(-activation.limit, activation.limit),
                )
                return gate * (gate * activation.alpha).sigmoid() * (up + 1)
            case "gelu":
                return F.gelu(gate, approximate="tanh") * up
            case "sigmoid":
                return gate.sigmoid() * up
        return F.silu(gate) * up

    def fuse(self, layers: Sequence[DenseLayer]) -> None:
        return None

    def log_softmax(self, logits: Tensor, temperatures: Tensor) -> Tensor:
        return (logits / temperatures[:, None]).log_softmax(-1)

    def draw(self, logprobs: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
        ranked = logprobs.sort(-1, descending=True).values
        thresholds = ranked.gather(1, filters.top_k[:, None] - 1)

        mass = (ranked.double().exp() * (ranked >= thresholds)).cumsum(-1)
        last = (mass < filters.top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
        nucleus = torch.maximum(thresholds, ranked.gather(1, last))
        thresholds = torch.where(filters.top_p[:, None] < 1, nucleus, thresholds)
        thresholds = torch.maximum(
            thresholds, (ranked[:, :1] + filters.min_p[:, None].log()).float()
        )

        mass = (logprobs.double().exp() * (logprobs >= thresholds)).cumsum(-1)
        drawn = (mass <= filters.uniform[:, None] * mass[:, -1:]).sum(-1)
        drawn = drawn.clamp(max=logprobs.shape[1] - 1)
        return torch.where(filters.top_k == 1, logprobs.argmax(-1), drawn), thresholds[:, 0]
