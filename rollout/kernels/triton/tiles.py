"""How GEMMs and attention are cut into tiles.

`make gpu-tune` times the candidates on a GPU and stores the best in `tables/`, a file for each kind
of chip. Nothing is timed while serving, so the same request always adds in the same order. A shape
that a table lacks takes the entry nearest to it. A chip without a table gets cautious rules.
"""

import functools
import math
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from rollout.kernels.triton.launch import ceil_div, current_chip

TABLES = Path(__file__).with_name("tables")

Kind = Literal["linear", "gated", "logits", "experts"]


class GemmTiling(Struct, frozen=True, array_like=True):
    """A GEMM's tile sizes and launch options. None of them changes a bit."""

    tokens: int
    rows: int
    depth: int  # columns in one step of the loop
    warps: int
    stages: int
    folds: bool = False  # one program takes all spans of the columns
    ahead: int = 0  # columns to prefetch while the kernel before still runs


class TilingsUpTo(Struct, frozen=True, array_like=True):
    most_tokens: float  # for experts, on average for each
    tiling: GemmTiling
    prefers_cublas: bool = False  # where exactness was not asked for


class Gemm(Struct, frozen=True):
    kind: Kind
    rows: int
    columns: int
    splits: int  # of the columns; this decides the order of additions, so it is one for all batches
    entries: list[TilingsUpTo]  # ascending; the last also serves all larger batches

    def choose(self, tokens: float) -> TilingsUpTo:
        for entry in self.entries:
            if tokens <= entry.most_tokens:
                return entry
        return self.entries[-1]


class AttentionTiling(Struct, frozen=True, array_like=True):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int = 4  # a decode's programs for each multiprocessor
    swaps: bool = False  # a decode multiplies the transposes


class AttentionTilings(Struct, frozen=True):
    """`keys` decides the order of additions, so the first two must agree on it."""

    decode: AttentionTiling
    exact_prefill: AttentionTiling
    prefill: AttentionTiling


class Table(Struct, frozen=True):
    tuned_on: str
    attention: AttentionTilings  # for heads of up to 128 features of 16 bits
    gemms: list[Gemm]  # for weights of 16 bits


def table_path(capability: int) -> Path:
    return TABLES / f"sm_{capability}.json"


@functools.cache
def _table(capability: int) -> Table | None:
    path = table_path(capability)
    return msgspec.json.decode(path.read_bytes(), type=Table) if path.exists() else None


def _untuned_gemm(kind: Kind, rows: int, columns: int, item_size: int) -> Gemm:
    """Within 99 KB of shared memory, and with 64 rows or more, so with one matrix instruction."""
    splits = 1
    while kind == "linear" and splits < 8 and ceil_div(rows, 64) * splits <= 128:
        if columns < 1024 * splits:
            break
        splits *= 2
    depth = 128 // item_size
    small, medium = GemmTiling(16, 64, 2 * depth, 4, 4), GemmTiling(64, 64, depth, 4, 4)
    large = GemmTiling(128, 128, depth, 8, 3) if item_size == 2 else medium
    folding = msgspec.structs.replace(large, folds=True)
    is_dense = kind in ("linear", "gated")
    steps = [(16, small), (128, medium), (256, large), (math.inf, folding)]
    return Gemm(kind, rows, columns, splits, [TilingsUpTo(*step, is_dense) for step in steps])


@functools.cache
def _gemm(capability: int, kind: Kind, rows: int, columns: int, item_size: int) -> Gemm:
    if item_size > 2 or (table := _table(capability)) is None:
        return _untuned_gemm(kind, rows, columns, item_size)

    def distance(gemm: Gemm) -> float:
        return abs(math.log(gemm.rows / rows)) + abs(math.log(gemm.columns / columns))

    return min((gemm for gemm in table.gemms if gemm.kind == kind), key=distance)


def for_gemm(kind: Kind, rows: int, columns: int, item_size: int) -> Gemm:
    return _gemm(current_chip().capability, kind, rows, columns, item_size)


def for_attention(head_bytes: int) -> AttentionTilings:
    if head_bytes <= 256 and (table := _table(current_chip().capability)):
        return table.attention
    if head_bytes > 512:  # latents
        return AttentionTilings(*[AttentionTiling(16, 16, 8, 2, 2)] * 3)
    keys = 32 if head_bytes > 256 else 64  # more would spill registers
    # The exact tilings have fewer than 64 rows, so both use the same matrix instruction.
    narrow = AttentionTiling(16, keys, 4, 2)
    wide = AttentionTiling(32, 32, 8, 2) if head_bytes > 256 else AttentionTiling(64, 32, 4, 2)
    return AttentionTilings(narrow, narrow, wide)
