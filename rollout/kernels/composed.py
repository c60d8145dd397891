"""The interface's larger operations, made of smaller ones, for kernels that do not fuse them.

Each function is written as a method, and a class of kernels takes it by assignment.
"""

from typing import Protocol

import torch
from torch import Tensor

from rollout.kernels.interface import Adapt, Filters, KeptTokens, LoraBatch, Matrix, Sampled
from rollout.kernels.logits import likeliest


class Primitives(Protocol):
    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor: ...

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor, rows: int) -> Tensor:
        """`x[starts[g] : starts[g + 1]]` times the first `rows` rows of the matrix's group g."""

    def activate(self, gate_up: Tensor) -> Tensor: ...

    def log_softmax(self, logits: Tensor, temperatures: Tensor) -> Tensor: ...

    def draw(self, logprobs: Tensor, filters: Filters) -> tuple[Tensor, Tensor]:
        """The tokens and the thresholds of `Sampled`."""


def gated_linear(
    self: Primitives,
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None = None,
    adapt: Adapt | None = None,
) -> Tensor:
    out = self.linear(x, matrix, bias)
    if adapt:
        adapt(out)
    return self.activate(out)


def add_terms(self: Primitives, terms: Tensor) -> Tensor:
    return sum(terms[1:], terms[0])


def linear_by_head(self: Primitives, x: Tensor, matrix: Matrix, rows: int) -> Tensor:
    tokens, heads, _ = x.shape
    starts = torch.arange(heads + 1, device=x.device) * tokens
    out = self.grouped_linear(x.transpose(0, 1).flatten(0, 1).contiguous(), matrix, starts, rows)
    return out.view(heads, tokens, rows).transpose(0, 1).contiguous()


def add_lora(self: Primitives, out: Tensor, x: Tensor, lora: LoraBatch, projection: int) -> None:
    for handle in set(lora.handles.tolist()) - {0}:
        if pair := lora.loaded[handle].pairs[projection]:
            rows = (lora.handles == handle).nonzero()[:, 0]
            down, up = pair
            out.index_add_(0, rows, self.linear(self.linear(x.index_select(0, rows), down), up))


def sample(
    self: Primitives,
    logits: Tensor,
    temperatures: Tensor,
    filters: Filters,
    leaves_table: bool = False,
) -> Sampled:
    logprobs = self.log_softmax(logits, temperatures)
    if leaves_table and logprobs is not logits:
        logits.copy_(logprobs)
    tokens, thresholds = self.draw(logprobs, filters)
    return Sampled(tokens, logprobs.gather(1, tokens[:, None])[:, 0], thresholds)


def cut(self: object, logprobs: Tensor, lowest: Tensor, tokens: Tensor, listed: int) -> KeptTokens:
    is_cut = (logprobs < lowest[:, None]).scatter_(1, tokens[:, None], False)
    logprobs.masked_fill_(is_cut, -torch.inf)
    return KeptTokens(logprobs.shape[1] - is_cut.count_nonzero(1), likeliest(logprobs, listed)[1])
