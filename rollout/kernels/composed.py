"""The interface's larger operations, made of smaller ones, for kernels that do not fuse them.

Each function is written as a method, and a class of kernels takes it by assignment.
"""

from typing import Protocol

import torch
from torch import Tensor

from rollout.kernels.interface import ExpertWeights, Filters, LoraBatch, Matrix, Routing, Sampled


class Parts(Protocol):
    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor: ...

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor, rows: int) -> Tensor:
        """`x[starts[g] : starts[g + 1]]` times the first `rows` rows of the matrix's group g."""

    def gated_silu(self, gate_up: Tensor) -> Tensor: ...

    def log_softmax(self, logits: Tensor, temperatures: Tensor) -> Tensor: ...

    def draw(self, logprobs: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
        """The tokens and the thresholds of `Sampled`."""


def gated_linear(self: Parts, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
    return self.gated_silu(self.linear(x, matrix, bias))


def route(self: Parts, x: Tensor, router: Matrix, per_token: int, normalises: bool) -> Routing:
    ones = x.new_ones(len(x))
    logprobs = self.log_softmax(self.linear(x, router), ones)
    ranked = logprobs.sort(dim=1, descending=True, stable=True)
    best, chosen = (each[:, :per_token].contiguous() for each in ranked)
    if normalises:
        best = self.log_softmax(best, ones)
    return Routing(chosen.int(), best.double().exp().float())


def mix_experts(
    self: Parts, x: Tensor, weights: ExpertWeights, routing: Routing, as_terms: bool = False
) -> Tensor:
    (tokens, hidden) = x.shape
    per_token = routing.experts.shape[1]
    experts, order = routing.experts.flatten().sort(stable=True)  # each expert's tokens together
    starts = torch.searchsorted(experts, torch.arange(weights.count + 1, device=x.device))
    y = x.index_select(0, order // per_token)
    y = self.gated_silu(self.grouped_linear(y, weights.gate_up, starts, 2 * weights.inner))
    y = self.grouped_linear(y, weights.down, starts, hidden)
    y = torch.empty_like(y).index_copy_(0, order, y).view(tokens, per_token, hidden)
    first, *rest = (y * routing.gates[..., None]).unbind(1)
    return sum(rest, first).contiguous()  # one by one, so that the order never varies


def add_lora(self: Parts, out: Tensor, x: Tensor, lora: LoraBatch, projection: int) -> None:
    for handle in set(lora.handles.tolist()) - {0}:
        if pair := lora.loaded[handle].pairs[projection]:
            rows = (lora.handles == handle).nonzero()[:, 0]
            down, up = pair
            out.index_add_(0, rows, self.linear(self.linear(x.index_select(0, rows), down), up))


def sample(self: Parts, logits: Tensor, temperatures: Tensor, filters: Filters) -> Sampled:
    logprobs = self.log_softmax(logits, temperatures)
    tokens, thresholds = self.draw(logprobs, filters)
    return Sampled(tokens, logprobs.gather(1, tokens[:, None])[:, 0], thresholds)
