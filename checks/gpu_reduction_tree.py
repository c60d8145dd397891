"""The least that one reduction tree for all tensor-parallel sizes would cost on one GPU.

python -m checks.gpu_reduction_tree

Such a tree needs the output and down projections in eight float32 terms. This times those GEMMs
with their norm, in the best tiling for the table's splits and for eight. The tree's further
accumulators, and its exchange of float32 between ranks, would come on top.
"""

import itertools

import torch
from msgspec.structs import replace

from checks.gpu_tune import Bench, fastest, gemm_tilings, gemm_trial
from checks.shapes import MEASURED, gemm_shapes
from rollout.kernels.triton import tiles

LEAVES = 8
TOKEN_TILES = {1: [16], 64: [32, 64], 256: [64, 128], 4096: [128, 256]}  # by batch


def added_microseconds(bench, shape, tokens):
    gemm = tiles.for_gemm(*shape, 2)
    tilings = gemm_tilings(TOKEN_TILES[tokens], (32, 64, 128) if tokens < 256 else (64, 128, 256))
    ways = [replace(x, folds=folds) for x in tilings for folds in {tokens > 256, tokens > 1}]
    tuned = gemm_trial(bench, *shape, tokens, gemm.splits, gemm.choose(tokens).tiling)
    leaves = bench.run([tuned, *(gemm_trial(bench, *shape, tokens, LEAVES, x) for x in ways)])[1:]
    return fastest(leaves).microseconds - tuned.microseconds


def main():
    bench = Bench(torch.device("cuda"))
    for name, tokens in itertools.product(("Qwen3-0.6B", "Llama-3.1-8B"), TOKEN_TILES):
        config = MEASURED[name]
        shapes = [x for x in gemm_shapes(config) if x[:2] == ("linear", config["hidden_size"])]
        layer = sum(added_microseconds(bench, shape, tokens) for shape in shapes)
        added = layer * config["num_hidden_layers"] / 1e3
        print(f"{name:14}a step of {tokens:4} tokens takes {added:.2f} ms more", flush=True)


if __name__ == "__main__":
    main()
